"""What `torch.save` writes opens as torch opens it, whatever lies beside the weights."""

import argparse
import collections
import fractions
import zipfile
from functools import partial

import numpy as np
import pytest

import unifreeze as uf
from unifreeze._checkpoint._formats import _stored
from unifreeze._checkpoint._weights import Weights

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on its rarer tensors
MATRIX = torch.tensor([[0.0, 1, 0], [2, 0, 3]])


def read(path):
    weights = Weights(path)
    return {name: weights.read(name) for name in weights.arrays}


@pytest.mark.parametrize("zipped", [True, False])
def test_every_kind_of_tensor_that_holds_plain_numbers(tmp_path, zipped):
    noted = MATRIX.clone()
    noted.note = "an attribute"
    tensors = {
        "noted": noted,
        "buffer": torch.nn.Buffer(MATRIX.clone()),
        "parameter": torch.nn.Parameter(MATRIX.clone()),
        "coo": MATRIX.to_sparse(),
        "csr": MATRIX.to_sparse_csr(),
        "csc": MATRIX.to_sparse_csc(),
        "conjugate": (MATRIX * 1j).conj(),
        "negative": MATRIX.clone()._neg_view(),
    }
    others = {
        "n": 1j,
        "b": bytearray(b"a"),
        "s": {1},
        "c": collections.Counter("a"),
        "t": torch.int8,
    }
    torch.save(tensors | others, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    theirs = torch.load(tmp_path / "w.pt", weights_only=True)
    expected = {name: theirs[name].to_dense().numpy(force=True) for name in tensors}
    np.testing.assert_equal(read(tmp_path / "w.pt"), expected)


def test_a_tensor_without_plain_numbers_is_refused_only_if_it_is_wanted(tmp_path):
    odd = {
        "quantised": torch.quantize_per_tensor(MATRIX, 0.1, 0, torch.qint8),
        "no data": MATRIX.to("meta"),
        "nested": torch.nested.nested_tensor([MATRIX[0], MATRIX[1, :2]]),
    }
    torch.save(odd | {"weight": MATRIX}, tmp_path / "w.pt")
    weights = Weights(tmp_path / "w.pt")
    assert weights.read("weight").tolist() == MATRIX.tolist()
    for name in odd:
        with pytest.raises(uf.CheckpointError, match=name):
            weights.read(name)


@pytest.mark.parametrize(("protocol", "zipped"), [(2, True), (4, True), (2, False)])
def test_objects_beside_the_weights_are_passed_over(tmp_path, protocol, zipped):
    save = partial(torch.save, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    model, loop = torch.nn.Linear(3, 2), []
    loop.append((loop,))
    beside = {
        "hyper_parameters": argparse.Namespace(act=torch.nn.ReLU, share=fractions.Fraction(1, 3)),
        "history": collections.deque([loop[0], np.arange(3)]),
    }
    expected = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for saved in ({"state_dict": model.state_dict(), "ema": model}, model.state_dict()):
        save(saved | beside, tmp_path / "w.ckpt")
        np.testing.assert_equal(read(tmp_path / "w.ckpt"), expected)
    for saved in (model, {"model": model, "best": MATRIX}):
        save(saved, tmp_path / "w.ckpt")
        with pytest.raises(uf.CheckpointError, match=r"run code \(torch.nn.modules.linear.Linear"):
            read(tmp_path / "w.ckpt")


def test_a_choice_between_two_sets_of_weights_is_told(tmp_path):
    torch.save({"model": {"w": -MATRIX}, "state_dict": {"w": MATRIX}}, tmp_path / "w.pt")
    with pytest.warns(UserWarning, match='both "state_dict" and "model"'):
        np.testing.assert_equal(read(tmp_path / "w.pt"), {"w": MATRIX.numpy()})


def test_settings_under_one_of_those_names_are_not_taken_for_the_weights(tmp_path):
    torch.save({"model": {"depth": 3}, "net": {"w": MATRIX}}, tmp_path / "w.pt")
    np.testing.assert_equal(read(tmp_path / "w.pt"), {"w": MATRIX.numpy()})


def test_a_file_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"all": MATRIX, "row": MATRIX[1]}, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    np.testing.assert_equal(read(tmp_path / "w.pt"), {"all": MATRIX.numpy(), "row": [2, 0, 3]})


def rezipped(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: edit(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in members.items():
            new.writestr(name, data)


def test_a_file_from_a_big_endian_machine(tmp_path):
    torch.save({"w": MATRIX}, tmp_path / "w.pt")
    swapped = {"w/byteorder": b"big", "w/data/0": MATRIX.numpy().byteswap().tobytes()}
    rezipped(tmp_path / "w.pt", swapped.get)
    assert read(tmp_path / "w.pt")["w"].tolist() == torch.load(tmp_path / "w.pt")["w"].tolist()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("axis", [0, 1])
def test_tensors_that_share_a_storage_read_it_about_twice(tmp_path, monkeypatch, axis, compression):
    whole, count = torch.randn(100, 5000), [0]
    parts = {str(at): part for at, part in enumerate(whole.chunk(100, axis))}
    torch.save(parts, tmp_path / "w.pt")
    rezipped(tmp_path / "w.pt", compression=compression)
    start = _stored.Disk.__init__

    def counting(disk, path):
        start(disk, path)
        plain = disk.file.read
        disk.file.read = lambda n=-1: (data := plain(n), count.append(len(data)))[0]

    monkeypatch.setattr(_stored.Disk, "__init__", counting)
    np.testing.assert_equal(read(tmp_path / "w.pt"), {n: t.numpy() for n, t in parts.items()})
    assert whole.nbytes / 2 < sum(count) < 2.5 * whole.nbytes
