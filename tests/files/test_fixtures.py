"""Files that earlier releases and other libraries wrote. Every release must open them."""

import json
import shutil

import numpy as np
import pytest

import unifreeze as uf
from support import cast, values
from support.files import COLOURS, FIXTURES, cli, output_of, photo, photo_folder, tiny_resnet

WEIGHT, BIAS = [[0, 1, 2], [3, 4, 5]], [-1, 1]
FOREIGN = ["linear.pt", "linear-legacy.pt", "linear.params", "linear.npz"]

READ_ALONE = """
import json, sys
from pathlib import Path
sys.modules.update(torch=None, jax=None, mxnet=None)
from unifreeze._checkpoint._weights import Weights
files = [Weights(Path(path)) for path in sys.argv[1:]]
print(json.dumps([[file.read(name).tolist() for name in file.shapes] for file in files]))
"""


def test_other_libraries_files_are_read_with_no_engine():
    read = json.loads(output_of(READ_ALONE, *(FIXTURES / name for name in FOREIGN)))
    assert read == [[WEIGHT, BIAS]] * len(FOREIGN)


def test_a_full_checkpoint_of_version_1(uf_engine):
    net = uf.load(FIXTURES / "full-v1.safetensors", engine=uf_engine, trainable="saved")
    expected = {"a.weight": WEIGHT, "a.bias": BIAS, "up.weight": np.ones((3, 2))}
    np.testing.assert_equal(values(net), expected)
    assert net.get_trainable() == {"a.weight": [1], "a.bias": True, "up.weight": False}
    assert net["a.bias"].aliases == ("b.bias",)
    assert net.predict(np.zeros((1, 3), "float32")).tolist() == [[2, 13]]


def test_a_delta_of_version_1(uf_engine):
    net = uf.load(FIXTURES / "delta-v1.safetensors", engine=uf_engine, trainable="saved")
    assert net["a.weight"].numpy().tolist() == [[0, 1, 2], [9, 9, 9]]
    assert net.get_trainable() == {"a.weight": False, "a.bias": True, "up.weight": False}


def test_a_run_of_version_1(uf_engine):
    net = uf.build(uf.nn.Linear(3, 2), engine=uf_engine)
    trainer = uf.Trainer(net, loss="mse", optimizer=uf.optim.SGD(lr=0.5, momentum=0.5))
    trainer.restore(FIXTURES / "run-v1")
    zeros = np.zeros((1, 3), "float32"), np.zeros((1, 2), "float32")
    assert trainer.fit(zeros) == [{"epoch": 2, "loss": 0.25}]
    # The gradient is the bias. Without the saved momentum, this step would leave a quarter.
    assert net["bias"].numpy().tolist() == [0, 0]


@pytest.mark.parametrize("colour", COLOURS)
def test_a_classifier_of_version_1(uf_engine, tmp_path, colour):
    photo(colour, seed=99).save(tmp_path / "new.png")
    arguments = FIXTURES / "finetune-v1", tmp_path / "new.png", "--engine", uf_engine
    assert json.loads(cli("predict", *arguments, "--json").stdout)[0]["class"] == colour


def test_a_text_classifier_of_version_2():
    arguments = "--text", "Good", "--text", "BAD", "--json"
    answers = json.loads(cli("predict", FIXTURES / "texts-v2.safetensors", *arguments).stdout)
    assert [answer["class"] for answer in answers] == ["glad", "sad"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_finetune_run(tmp_path, version):
    pytest.importorskip("torch")
    out = shutil.copytree(FIXTURES / f"finetune-v{version}", tmp_path / "out")
    inputs = "--model", tiny_resnet(tmp_path / "model"), "--data", photo_folder(tmp_path / "data")
    result = cli("finetune", *inputs, "--epochs", 21, "--lr", 0.1, "--out", out, "--resume")
    assert result.exit_code == 0 and "resuming after 20 steps" in result.stderr


def test_adapters_of_version_1_are_checked_against_its_spec():
    block = uf.build(uf.nn.Sequential(a=uf.nn.Linear(3, 2)), engine=uf.engines()[0])
    uf.recipes.lora(block, "a", rank=1, alpha=2)
    with pytest.raises(uf.CheckpointError, match="alpha=3"):
        block.load_weights(FIXTURES / "lora-v1.safetensors")


def test_attention_with_the_one_adapter_of_version_1():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.MultiheadAttention(2, 1))
    block = uf.recipes.lora(uf.wrap(model), uf.kind("attention"), rank=1, alpha=1)
    with pytest.warns(UserWarning, match=r"version 1, which could not hold 0.q_proj"):
        block.load_weights(FIXTURES / "attention-lora-v1.safetensors")
    # Every value is 1, so each projection adds 1 to a sum, and the adapter adds that sum again.
    assert model[0](*[torch.ones(1, 2)] * 3)[0].tolist() == [[13, 13]]


@pytest.mark.parametrize(
    "name, rows", [("half-run-v1", [[0, 0], [0, 0]]), ("run-v3", [[1, 0], [1, 0]])]
)
def test_a_run_in_16_bits(uf_engine, name, rows):
    net = cast(uf.build(uf.nn.Embedding(2, 2), engine=uf_engine), "float16")
    optimizer = uf.optim.SGD(lr=0.4, momentum=0.5)
    trainer = uf.Trainer(net, loss=lambda out, y: out.sum(), optimizer=optimizer)
    trainer.restore(FIXTURES / name)
    trainer.step(np.arange(2), None)
    # From 1, one step of 0.4 and then one of 0.6. Only a master copy knows the first exactly.
    np.testing.assert_allclose(net["weight"].numpy(), rows, atol=1e-6 if name == "run-v3" else 2e-4)


def test_a_checkpoint_and_a_policy_of_version_2(uf_engine):
    net = uf.load(FIXTURES / "full-v2.safetensors", engine=uf_engine, trainable="saved")
    flags = net.get_trainable()
    assert flags["a.base_layer.weight"] == {"rows": [2], "axis": 1}
    assert net.predict(np.ones((1, 3), "float32")).tolist() == [[13, 13]]
    policy = uf.Policy.load(FIXTURES / "policy-v2.toml")
    assert policy == uf.Policy().unfreeze("a.base_layer", rows=[2], axis="in")


def test_other_state_of_version_2():
    torch = pytest.importorskip("torch")
    methods = {
        "get_extra_state": lambda m: m.held,
        "set_extra_state": lambda m, x: setattr(m, "held", x),
    }
    model = type("Holder", (torch.nn.Module,), {"held": None, **methods})()
    uf.wrap(model).load_weights(FIXTURES / "other-state-v2.safetensors")
    assert repr(model.held) == repr({"n": (3, torch.tensor([1.0, 2.0]), torch.int8)})


def test_a_callbacks_state_of_version_1():
    pytest.importorskip("lightning")
    from unifreeze_torch.lightning import FreezeCallback

    net = uf.build(uf.nn.Linear(3, 2), engine="torch")
    saved = json.loads((FIXTURES / "callback-v1.json").read_text())
    (callback := FreezeCallback(net)).load_state_dict(saved)
    assert net.get_trainable() == {"weight": [1], "bias": False}
    with pytest.raises(uf.CheckpointError, match=r"version 2.*upgrade"):
        callback.load_state_dict(saved | {"version": 2})


def test_a_language_model_with_an_origin_of_version_1(uf_engine, tmp_path):
    net = uf.load(FIXTURES / "origin-v1.safetensors", engine=uf_engine)
    # Every value is 1, so the last norm gives its bias, which each of three words sums up.
    assert net.predict(np.zeros((1, 1), int)).tolist() == [[[2, 2, 2]]]
    net.export(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        "GPT2LMHeadModel"
    ]
