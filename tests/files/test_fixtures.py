"""Files that earlier releases and other libraries wrote. Every release must open them."""

import json
import os
import re
import shutil

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, cast, changed, images, mlp_spec, values, vectors
from support.files import COLOURS, FIXTURES, cli, output_of, photo, photo_folder, tiny_resnet
from unifreeze import nn
from unifreeze.backend import Kernels, _kernels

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


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("colour", COLOURS)
def test_a_classifier_of_images(uf_engine, tmp_path, colour, version):
    photo(colour, seed=99).save(tmp_path / "new.png")
    arguments = FIXTURES / f"finetune-v{version}", tmp_path / "new.png", "--engine", uf_engine
    assert json.loads(cli("predict", *arguments, "--json").stdout)[0]["class"] == colour


def test_a_text_classifier_of_version_2():
    arguments = "--text", "Good", "--text", "BAD", "--json"
    answers = json.loads(cli("predict", FIXTURES / "texts-v2.safetensors", *arguments).stdout)
    assert [answer["class"] for answer in answers] == ["glad", "sad"]


def test_a_regression_on_pairs_of_version_3():
    pairs = "--text=a day", "--text-pair=a", "--text=a day", "--text-pair=a good bad"
    answers = json.loads(cli("predict", FIXTURES / "pairs-v3.safetensors", *pairs, "--json").stdout)
    # What transformers' pipeline gave for its export.
    assert [answer["prediction"] for answer in answers] == pytest.approx([5063.2, 5630.6], abs=0.1)


@pytest.mark.parametrize("version", [1, 2, 3])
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


def test_a_run_that_was_interrupted_inside_an_epoch(uf_engine):
    net = uf.build(uf.nn.Linear(1, 1, bias=False), engine=uf_engine)
    trainer = uf.Trainer(net, loss="mse", optimizer=uf.optim.SGD(0.25))
    trainer.restore(FIXTURES / "run-v4")
    [epoch] = trainer.fit((np.ones((2, 1)), np.ones((2, 1))), batch_size=1)
    # From 0, the saved step has halved the distance to 1, and the second does so again.
    assert (epoch["loss"], net["weight"].numpy().item()) == ((1 + 0.25) / 2, 0.75)


def test_a_delta_of_a_run_of_version_3_that_was_interrupted_inside_an_update():
    torch = pytest.importorskip("torch")

    def trained(saved=None):
        net = uf.load(FIXTURES / "full-v2.safetensors", engine="torch").unfreeze("*lora_B*")
        loss = torch.nn.functional.cross_entropy
        trainer = uf.Trainer(net, loss=loss, accumulate=2, optimizer=uf.optim.AdamW(0.1))
        if saved:
            trainer.restore(saved)
        data = np.arange(24, dtype="float32").reshape(8, 3) / 24, np.arange(8) % 2
        trainer.fit(data, batch_size=2)
        return values(net)

    assert_close(trained(FIXTURES / "delta-run-v3"), trained(), 1e-6)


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


def test_a_delta_of_version_2(uf_engine):
    net = uf.load(FIXTURES / "delta-v2.safetensors", engine=uf_engine, trainable="saved")
    assert net["a.base_layer.weight"].numpy().tolist() == [[1, 1, 1], [9, 9, 9]]
    assert net.get_trainable()["a.base_layer.weight"] == [1]
    # A row's sum, the bias of 1, and 9 from the adapter.
    x = np.ones((1, 3), "float32")
    assert net.predict(x).tolist() == [[13, 37]]
    before = values(net)
    uf.Trainer(net, loss=lambda out, y: out.sum(), optimizer=uf.optim.SGD(1.0)).step(x, None)
    assert changed(net, before) == {"a.base_layer.weight"}
    assert net["a.base_layer.weight"].numpy().tolist() == [[1, 1, 1], [8, 8, 8]]


def test_a_policy_of_version_2_in_json():
    expected = uf.Policy().freeze().unfreeze(uf.last_blocks(1)).unfreeze("a", rows=[2], axis="in")
    assert uf.Policy.load(FIXTURES / "policy-v2.json") == expected


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_baseline_judges_all_its_counts(uf_engine, version):
    def run(*trainable):
        return uf.bench.compare(
            lambda: uf.build(mlp_spec(), engine=uf_engine).freeze().unfreeze(*trainable),
            vectors(),
            {"head": uf.Policy()},
            timing=False,
            baseline=FIXTURES / f"bench-v{version}-{uf_engine}.json",
            tolerance=0.2,  # JAX's FLOPs vary with its version
        )

    same = run("fc")
    assert same.verdict == "pass"
    lacks = re.findall(r"The baseline has no ([^.]*)", str(same))
    assert lacks == ["retained bytes, policy or counts by layer"] * (version == 2)
    worse = run("b", "fc")
    assert worse.verdict == "regression"
    assert ('the policy of "b"' in worse.rows[0].faults[0]) == (version == 3)


def test_a_cache_folder_of_version_1_changes_no_result(uf_engine, tmp_path, caplog):
    """It holds this very run's features. They may miss, since their keys name versions."""

    def trained(cache):
        net = uf.load(FIXTURES / "full-v2.safetensors", engine=uf_engine).unfreeze("*lora_B*")
        data = np.arange(24, dtype="float32").reshape(8, 3) / 24, np.arange(8) % 2
        uf.Trainer(net, cache=cache).fit(data, epochs=2, batch_size=4)
        return values(net)

    cache = uf.Cache(shutil.copytree(FIXTURES / "cache-v1", tmp_path / "cache"))
    assert_close(trained(cache), trained("off"), 1e-6)
    assert not caplog.records


@pytest.mark.real_choice
def test_a_timing_of_version_1_is_read():
    names = ["plain", "folded", "channels-last", "packed"]
    assert Kernels().choice("task", 4, names).settled is None
    # A timing's name depends on the machine, so the fixture takes the place of the one under way.
    [file] = [file for file in _kernels._contests if os.environ["UNIFREEZE_HOME"] in str(file)]
    file.parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "kernels-v1.json", file)
    del _kernels._contests[file]
    # None of its other kernels is a tenth faster.
    assert Kernels().choice("task", 4, names).settled == "plain"


def restored_convolution(name):
    pytest.importorskip("torch")
    spec = nn.Sequential(
        conv=nn.Conv2d(3, 4, 3, padding=1, bias=False),
        bn=nn.BatchNorm2d(4),
        act=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(2),
        flat=nn.Flatten(),
        fc=nn.Linear(16, 3),
    )
    net = uf.build(spec, engine="torch", seed=1)
    trainer = uf.Trainer(net, optimizer=uf.optim.AdamW(0.01))
    trainer.restore(FIXTURES / name)
    assert [path for path, trains in net.get_trainable().items() if trains] == [
        "fc.weight",
        "fc.bias",
    ]
    return net, trainer


def test_a_run_of_version_2_with_a_choice_of_kernels():
    net, trainer = restored_convolution("run-v2")
    [epoch] = trainer.fit(images(64), batch_size=4)
    # What the code that saved it gave without a break.
    assert epoch == pytest.approx({"epoch": 3, "loss": 1.0743093}, abs=1e-5)
    bias = [-0.1109242, -0.0617000, 0.0555222]
    np.testing.assert_allclose(net["fc.bias"].numpy(), bias, atol=1e-6)


def test_a_run_of_version_3_with_a_best_epoch_and_a_choice_of_kernels():
    net, trainer = restored_convolution("kernels-run-v3")
    trainer.fit(images(64), batch_size=4, validation=images(8, seed=1), keep_best=True)
    # What release 0.2 gave without a break. The first epoch stays the best.
    losses = [epoch["val_loss"] for epoch in trainer.history]
    assert losses == pytest.approx([1.0961117, 1.1541462, 1.1426170], abs=1e-5)
    best = [0.1364598, 0.1438508, -0.1636977]
    np.testing.assert_allclose(net["fc.bias"].numpy(), best, atol=1e-6)


# A pickle puts a string's length before it, so no delimiter tells where a path begins.
ROOTS = "home|Users|root|work|workspace|tmp|private|var|opt|usr|mnt|srv"
PATH = re.compile(rf"/(?:{ROOTS})/[\w.-]+|site-packages|[A-Z]:\\+Users".encode())


def test_no_fixture_holds_a_path_of_a_machine():
    files = [file for file in FIXTURES.rglob("*") if file.is_file()]
    found = {(file.name, path) for file in files for path in PATH.findall(file.read_bytes())}
    # `finetune` recorded its model's folder in these two, and a fixture is never rewritten.
    assert found == {
        ("trainer.safetensors", b"/tmp/fixture"),
        ("texts-v2.safetensors", b"/tmp/fixture"),
    }
