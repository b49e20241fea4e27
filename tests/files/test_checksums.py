"""A flipped bit in a file of ours is found before anything changes."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from support import mlp_spec, pretrained, vectors
from support.files import bits, mlp, some_engine, state
from unifreeze._checkpoint._weights import Weights


def flip(path, at, bit=0):
    data = bytearray(path.read_bytes())
    data[at] ^= 1 << bit
    path.write_bytes(data)


def first_data_byte(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


def test_no_flipped_bit_gives_other_arrays_or_another_state(tmp_path):
    def contents():
        weights = Weights(path)
        arrays = {name: weights.read(name) for name in weights.arrays}
        return weights.manifest, {n: (a.dtype, a.shape, a.tobytes()) for n, a in arrays.items()}

    path = tmp_path / "net.safetensors"
    uf.build(uf.nn.Linear(3, 2), engine=some_engine()).save(path)
    saved, whole, harmless = contents(), path.read_bytes(), 0
    for at in range(len(whole)):
        path.write_bytes(whole)
        flip(path, at, bit=at % 3)
        try:
            assert contents() == saved
            harmless += 1
        except uf.CheckpointError:
            pass
    assert harmless <= len("unifreeze_checksum" + "format" + "pt")


@pytest.mark.parametrize("delta", [False, True])
def test_a_damaged_checkpoint_changes_nothing(uf_engine, tmp_path, delta):
    path = tmp_path / "net.safetensors"
    tuned = pretrained(mlp_spec(), uf_engine, tmp_path).unfreeze("b", "fc")
    tuned["b.bias"].assign(np.ones(8))
    tuned.save(path, delta=delta)
    flip(path, -1)
    net = mlp(uf_engine)
    before = bits(net), state(net)
    with pytest.raises(uf.CheckpointError, match=r"net\.safetensors.*checksum"):
        net.load_weights(path)
    assert (bits(net), state(net)) == before
    with pytest.raises(uf.CheckpointError, match="checksum"):
        uf.load(path, engine=uf_engine)


def test_damage_to_the_optimizers_state_is_found(tmp_path):
    trainer = uf.Trainer(mlp(some_engine()))
    trainer.step(*vectors())
    trainer.save(tmp_path)
    path = tmp_path / "trainer.safetensors"
    flip(path, first_data_byte(path))  # the optimizer's arrays sort first
    with pytest.raises(uf.CheckpointError, match="checksum"):
        uf.Trainer(mlp(some_engine())).restore(tmp_path)


def test_a_file_that_was_edited_on_purpose_opens_as_the_error_says(tmp_path):
    path = tmp_path / "net.safetensors"
    mlp(some_engine()).save(path)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    arrays = load_file(path) | {"fc.bias": np.full(3, 7, "float32")}
    save_file(arrays, tmp_path / "edited", metadata)
    with pytest.raises(uf.CheckpointError, match='remove "unifreeze_checksum"'):
        uf.load(tmp_path / "edited", engine=some_engine())
    del metadata["unifreeze_checksum"]
    save_file(arrays, tmp_path / "edited", metadata)
    assert uf.load(tmp_path / "edited", engine=some_engine())["fc.bias"].numpy().tolist() == [7] * 3
