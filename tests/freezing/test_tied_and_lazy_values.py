"""Tied, unused, integer and lazy values, which tools tend to get wrong."""

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values, vectors
from support.natives import PLAIN, on

IDS = np.array([0, 1, 2, 3, 4, 5, 6, 0])
TARGETS = np.array([1, 2, 3, 4, 5, 6, 0, 3])
TIED = [*PLAIN, "jax-pytree", "jax-equinox", "mxnet-block"]


def tied(flavour):
    """`out(mid(embed(ids)))`, in which `out` is the table of `embed`."""
    native, forward = flavour.home.make_tied(flavour.sort)
    return uf.wrap(native, forward=forward)


@on(TIED)
@pytest.mark.parametrize("path", ["embed", "out"])
def test_freezing_either_path_of_a_tie_freezes_both_and_counts_it_once(flavour, path):
    block = tied(flavour).freeze(path)
    (table,) = [p for p in block.parameters() if p.shape == (7, 4)]
    assert sum(p.size for p in block.parameters()) == 7 * 4 + 4 * 4 + 4
    assert {alias.split(".")[0] for alias in (table.path, *table.aliases)} == {"embed", "out"}
    assert block["embed"].parameters()[0].frozen and block["out"].parameters()[0].frozen
    assert f'through "{path}.' in table.reason
    before = values(block)
    uf.Trainer(block).step(IDS, TARGETS)
    assert changed(block, before) == flavour.paths(block, "mid")


@on(TIED)
@pytest.mark.parametrize("how", ["trainer", "built"])
def test_a_tie_gets_both_gradients_and_survives_saving(flavour, how, tmp_path):
    block = tied(flavour)
    table, mid = block["embed"].parameters()[0], block["mid"].parameters(uf.role("weight"))[0]
    mid.assign(np.eye(4))
    block["mid"].parameters(uf.role("bias"))[0].assign(np.zeros(4))
    old = table.numpy().astype("float64")
    scores = np.exp(old[IDS] @ old.T)
    errors = (scores / scores.sum(1, keepdims=True) - np.eye(7)[TARGETS]) / len(IDS)
    gradient = errors.T @ old[IDS]
    np.add.at(gradient, IDS, errors @ old)

    flavour.step(block, how, uf.optim.SGD(lr=1.0))(IDS, TARGETS)
    np.testing.assert_allclose(old - table.numpy(), gradient, atol=1e-5)

    block.save(tmp_path / "tied.safetensors")
    other = tied(flavour)
    other.load_weights(tmp_path / "tied.safetensors")
    assert other["out"].parameters() == other["embed"].parameters()
    assert other["out"].parameters()[0].numpy().tobytes() == table.numpy().tobytes()


@on()
def test_norms_and_clipping_cover_the_trainable_values_only(flavour):
    def moves(**options):
        block = flavour.wrap().freeze(flavour.at("layer1", "bn"))
        trainer, before = (
            uf.Trainer(block, optimizer=uf.optim.SGD(lr=1.0), **options),
            values(block),
        )
        trainer.step(*vectors())
        sizes = {p: np.linalg.norm(now - before[p]) for p, now in values(block).items()}
        return {p: sizes[p] for p in flavour.paths(block, "layer10", "head")}, trainer.grad_norms()

    sizes, norms = moves()
    expected = {f"grad/{path.replace('.', '/')}": size for path, size in sizes.items()}
    expected["grad/total"] = np.linalg.norm(list(sizes.values()))
    assert norms == pytest.approx(expected, rel=1e-4)
    sizes, norms = moves(clip_norm=0.05)
    assert norms == pytest.approx(expected, rel=1e-4)
    assert np.linalg.norm(list(sizes.values())) == pytest.approx(0.05, rel=1e-3)


@on([*PLAIN, "jax-pytree"])
def test_an_integer_is_passed_over_and_an_unused_value_stands_still(flavour):
    native, forward = flavour.home.make_odd(flavour.sort)
    block = uf.wrap(native, forward=forward).freeze().unfreeze()
    assert (block["count"].role, block["count"].trainable) == ("buffer", False)
    assert "count" not in block.get_trainable() and block["spare"].trainable
    before, trainer = values(block), uf.Trainer(block, clip_norm=1.0)
    trainer.step(*vectors())
    assert changed(block, before) == before.keys() - {"count", "spare"}
    assert "grad/spare" not in trainer.grad_norms()


@on(["torch-module", "mxnet-block", "mxnet-hybrid"])
@pytest.mark.parametrize("how", ["trainer", "built", "native"])
def test_a_lazy_layer_is_frozen_once_it_exists(flavour, how):
    block = uf.wrap(flavour.home.make_lazy(flavour.sort)).freeze("0", "1", "2.weight")
    assert (block["0.weight"].shape, block["0.weight"].size) == (None, 0)
    with pytest.raises(uf.DataError, match="until its layer has run"):
        block["0.weight"].numpy()
    step = flavour.stepper(block, how)
    step()
    before = values(block)
    assert not before["1.running_mean"].any()
    step(2)
    assert changed(block, before) == {"2.bias"}


@on(["torch-module", "mxnet-block", "mxnet-hybrid"])
def test_loading_gives_a_lazy_layer_its_shape_and_freezes_it(flavour, tmp_path):
    source, block = (uf.wrap(flavour.home.make_lazy(flavour.sort)) for _ in range(2))
    flavour.stepper(source, "trainer")()
    source.save(tmp_path / "lazy.safetensors")
    block.load_weights(tmp_path / "lazy.safetensors")
    flavour.stepper(block.unfreeze("2"), "trainer")()
    assert changed(block, values(source)) == {"2.weight", "2.bias"}
