import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unifreeze as uf

# What timm 1.0.32 gives for timm/resnet18.a1_in1k on the input below.
LOGITS = np.load(Path(__file__).parents[1] / "fixtures" / "resnet18_logits.npy")
INDEX = np.arange(2 * 3 * 128 * 128, dtype=np.float64)
IMAGES = (np.sin(INDEX * 0.37) + np.cos(INDEX * 0.0011)).astype("float32").reshape(2, 3, 128, 128)


def test_resnet18_gives_timms_logits_and_starts_frozen(uf_engine):
    net = uf.load("timm/resnet18.a1_in1k", engine=uf_engine)
    np.testing.assert_allclose(net.predict(IMAGES), LOGITS, rtol=0, atol=1e-3)
    assert net.was_loaded
    assert all(p.frozen for p in net.parameters())
    assert net["layer2.0.downsample.0.weight"].shape == (128, 64, 1, 1)
    np.testing.assert_allclose(net["fc"].predict(net[:-1].predict(IMAGES)), LOGITS, atol=1e-3)


def stock_resnet(folder, **config):
    transformers = pytest.importorskip("transformers")
    import torch

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 2, 1, 1]}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **config))
    with torch.no_grad():
        model(torch.from_numpy(IMAGES))  # gives the norms statistics of their own
        model.eval().save_pretrained(folder)
        return model(torch.from_numpy(IMAGES)).logits.numpy()


@pytest.mark.parametrize(
    "config",
    [
        {"layer_type": "basic", "downsample_in_first_stage": True},
        {"layer_type": "bottleneck", "downsample_in_bottleneck": True},
    ],
)
def test_a_folder_in_transformers_naming_gives_its_logits(uf_engine, tmp_path, config):
    expected = stock_resnet(tmp_path, **config)
    np.testing.assert_allclose(
        uf.load(tmp_path, engine=uf_engine).predict(IMAGES), expected, atol=1e-4
    )


def test_bottlenecks_in_timms_naming_give_the_same_logits(tmp_path):
    expected = stock_resnet(tmp_path, layer_type="bottleneck")
    renamed = {}
    for name, array in load_file(tmp_path / "model.safetensors").items():
        *parts, layer, value = name.split(".")
        conv = layer == "convolution"
        if parts == ["classifier"]:
            path = "fc"
        elif parts[1] == "embedder":
            path = "conv1" if conv else "bn1"
        elif parts[6] == "shortcut":
            path = f"layer{int(parts[3]) + 1}.{parts[5]}.downsample.{0 if conv else 1}"
        else:
            path = (
                f"layer{int(parts[3]) + 1}.{parts[5]}.{'conv' if conv else 'bn'}{int(parts[7]) + 1}"
            )
        renamed[f"{path}.{value}"] = array
    save_file(renamed, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet17"}))
    np.testing.assert_allclose(
        uf.load(tmp_path, engine="torch").predict(IMAGES), expected, atol=1e-4
    )


def test_an_unknown_architecture_points_to_wrap(uf_engine, tmp_path):
    config = {"architecture": "resnetblur18"}
    weights = {name: np.zeros((1, 1, 1, 1)) for name in ("conv1.weight", "layer1.0.conv1.weight")}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(uf.CheckpointError, match=r"uf\.wrap"):
        uf.load(tmp_path, engine=uf_engine)
