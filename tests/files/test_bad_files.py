"""A bad file gets an error that names the cause, runs no code and changes nothing."""

import io
import pickle
import shutil
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unifreeze as uf
from support.files import FIXTURES, bits, edit_header, some_engine, state
from unifreeze._checkpoint._formats._pickles import unpickle
from unifreeze._checkpoint._weights import Weights

FULL = "full-v1.safetensors"
FILES = [
    FULL,
    "delta-v1.safetensors",
    "linear.pt",
    "linear-legacy.pt",
    "linear.params",
    "linear.npz",
]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def refused(path, words):
    net = uf.build(uf.nn.Linear(3, 2), engine=some_engine())
    before = bits(net), state(net)
    tracemalloc.start()
    try:
        with pytest.raises(uf.CheckpointError, match=words) as caught:
            net.load_weights(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    assert path.name in str(caught.value)
    assert (bits(net), state(net)) == before


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def npy(shape):
    data = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(data, header)
    return data.getvalue()


def with_header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("share", [0.5, 0.99])
def test_a_truncated_file(tmp_path, name, share):
    data = (FIXTURES / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * share)])
    refused(tmp_path / name, r'" is (a )?truncated')


DEEP = b"}\x8c\x01a" * 5000 + b"}" + b"s" * 5000
CONTENTS = {
    "is empty": b"",
    "no format of weights": b"<!DOCTYPE html><title>Not found</title>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "header of .* over the limit": struct.pack("<Q", 2**40) + b"{}",
    "too deeply": with_header(b'{"a":' + b"[" * 200_000),
    "absurd shape": with_header(b'{"a":{"dtype":"F32","shape":[1e3],"data_offsets":[0,4]}}'),
    "claims a size": zipped({"a.npy": npy((2**30, 2**30))}),
    "arrays, over the limit": struct.pack("<QQQ", 0x112, 0, 2**50),
    "deeper than the limit": zipped({"a/data.pkl": b"\x80\x04" + DEEP + b"."}),
    "no named arrays": zipped({"a/data.pkl": b"\x80\x02}r\xff\xff\xff\x7f."}),  # a huge memo
}


@pytest.mark.parametrize("words", CONTENTS)
def test_wrong_and_absurd_files(tmp_path, words):
    (tmp_path / "w.bin").write_bytes(CONTENTS[words])
    refused(tmp_path / "w.bin", words)


@pytest.mark.parametrize("form", ["bare", "zip", "npz"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_would_run_code(tmp_path, form, protocol):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (str(FIXTURES / FULL), str(tmp_path / "ran"))

    path, data = tmp_path / "w.npz", pickle.dumps({"weight": Trap()}, protocol)
    if form == "npz":
        np.savez(path, weight=np.array([Trap()]))
    else:
        path.write_bytes(data if form == "bare" else zipped({"a/data.pkl": data}))
    refused(path, "run code")
    assert not (tmp_path / "ran").exists()


def test_damage_found_late_undoes_the_values_already_loaded(tmp_path):
    data = (FIXTURES / "linear.pt").read_bytes()
    (tmp_path / "w.pt").write_bytes(data.replace(np.float32([-1, 1]).tobytes(), bytes(8)))
    refused(tmp_path / "w.pt", "CRC")


def test_a_shard_that_is_absent_or_elsewhere(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"weight": "../w.safetensors"}}')
    refused(index, "outside its folder")
    index.write_text('{"weight_map": {"weight": "part-2.safetensors"}}')
    with pytest.raises(uf.CheckpointError, match=r"part-2\.safetensors.*No such file"):
        Weights(index)


def nest(header, manifest):
    for _ in range(100):
        manifest["spec"] = {"type": "Sequential", "layers": [["a", manifest["spec"]]]}


EDITS = {
    "version 3.*upgrade": lambda h, m: m.update(version=3),
    "deeper than the limit": nest,
    "Wrong shape": lambda h, m: m["spec"]["layers"][0][1].update(in_features=2**30),
    "other values": lambda h, m: m["ties"].update(x="y"),
    "disagree on x": lambda h, m: m["ties"].update(x="a.bias"),
    "out of order": lambda h, m: m["state"]["a.weight"].update(rows_off=[-1]),
    "in place of a bool": lambda h, m: m["state"]["a.weight"].update(choice="no"),
    "claims a size": lambda h, m: h["a.bias"].update(shape=[2**30]),
}


@pytest.mark.parametrize("words", EDITS)
def test_newer_or_false_metadata(tmp_path, words):
    shutil.copy(FIXTURES / FULL, tmp_path / FULL)
    edit_header(tmp_path / FULL, EDITS[words])
    with pytest.raises(uf.CheckpointError, match=words):
        uf.load(tmp_path / FULL, engine=some_engine())


@pytest.mark.parametrize("name", [*FILES, "pickle in zip"])
@seeded
@given(
    edits=st.lists(st.tuples(st.integers(0, 4000), st.binary(max_size=4)), min_size=1, max_size=3)
)
def test_any_damage_gives_an_error_or_arrays_as_announced(tmp_path_factory, name, edits):
    with zipfile.ZipFile(FIXTURES / "linear.pt") as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    data = bytearray(
        (FIXTURES / name).read_bytes() if name in FILES else members["linear/data.pkl"]
    )
    for at, patch in edits:
        at %= len(data)
        data[at : at + max(len(patch), 1)] = patch
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(data if name in FILES else zipped(members | {"linear/data.pkl": bytes(data)}))
    try:
        weights = Weights(path)
        assert {key: weights.read(key).shape for key in weights.shapes} == weights.shapes
    except uf.CheckpointError as error:
        assert str(path) in str(error)


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    ),
    st.integers(2, 5),
)
def test_plain_data_unpickles_as_python_pickled_it(data, protocol):
    assert unpickle(io.BytesIO(pickle.dumps(data, protocol)), {}, repr) == data
