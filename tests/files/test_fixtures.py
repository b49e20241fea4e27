"""Files that earlier releases and other libraries wrote. Every release must open them."""

import json
import shutil

import numpy as np
import pytest

import unifreeze as uf
from support import values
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


def test_a_finetune_run_of_version_1(tmp_path):
    pytest.importorskip("torch")
    out = shutil.copytree(FIXTURES / "finetune-v1", tmp_path / "out")
    inputs = "--model", tiny_resnet(tmp_path / "model"), "--data", photo_folder(tmp_path / "data")
    result = cli("finetune", *inputs, "--epochs", 21, "--lr", 0.1, "--out", out, "--resume")
    assert result.exit_code == 0 and "resuming after 20 steps" in result.stderr
