"""A selector picks exactly what it says, and nothing but another choice undoes a freeze."""

import copy
import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import changed, mlp_spec, values, vectors
from support.natives import FLAVOURS, PLAIN, on

WITH_LAYERS = [name for name in FLAVOURS if name != "mxnet-symbol"]


def frozen(block):
    return {p.path for p in block.parameters() if p.frozen}


@on()
def test_one_typo_among_selectors_names_the_nearest_paths_and_changes_nothing(flavour):
    block = flavour.wrap()
    with pytest.raises(uf.SelectionError, match=r'"layre1.*Nearest: layer1'):
        block.freeze(*flavour.at("bn", "layre1", "head"))
    assert not frozen(block)


@on(WITH_LAYERS)
def test_layer1_is_not_layer10_and_wrappers_add_no_prefix(flavour):
    block = flavour.wrap().freeze("layer1")
    assert sorted(block.children()) == ["bn", "head", "layer1", "layer10"]
    assert [path.split(".")[0] for path in frozen(block)] == ["layer1", "layer1"]


# Gluon cannot copy a block that holds a compiled graph, frozen or not.
@on([name for name in FLAVOURS if name not in ("mxnet-hybrid", "mxnet-symbol")])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_keeps_the_freeze_and_is_independent(flavour, duplicate):
    block = flavour.wrap(was_loaded=True, new="head").unfreeze("layer10")
    if flavour.sort == "nnx" and duplicate is not copy.deepcopy:
        # NNX's layers may hold local functions, so its users pickle with this.
        duplicate = lambda x: pickle.loads(pytest.importorskip("cloudpickle").dumps(x))  # noqa: E731
    twin, before = duplicate(block), values(block)
    assert [p.reason for p in twin.parameters()] == [p.reason for p in block.parameters()]
    flavour.stepper(twin, "built")(2)
    assert changed(twin, before) == flavour.paths(block, "layer10", "head")
    twin.unfreeze()
    assert not frozen(twin)
    assert frozen(block) == flavour.paths(block, "layer1", "bn")
    assert not changed(block, before)


@on([*PLAIN, "mxnet-symbol"])
def test_wrapping_again_erases_no_choice(flavour):
    block = flavour.wrap().freeze(flavour.at("bn")).unfreeze(flavour.at("head"))
    assert frozen(uf.wrap(block.native)) == flavour.paths(block, "bn")
    again = uf.wrap(block.native, was_loaded=True)
    assert frozen(again) == flavour.paths(block, "layer1", "bn", "layer10")


@on([*PLAIN, "jax-equinox"])
def test_an_explicit_freeze_stands_through_lora_and_a_trainer(flavour):
    block = flavour.wrap(was_loaded=True, new="head")
    block["head.bias"].freeze()
    block.freeze("layer10")
    output = block.predict(vectors()[0])
    uf.recipes.lora(block, "layer10", rank=2)
    np.testing.assert_allclose(block.predict(vectors()[0]), output, atol=1e-6)
    before, new = values(block), {p.path for p in block.parameters() if not p.was_loaded}
    flavour.stepper(block, "trainer")(3)
    assert len(new) == 4
    assert changed(block, before) == new - {"head.bias"}


@on()
def test_reloading_the_best_weights_keeps_the_freeze_and_the_head_training(flavour, tmp_path):
    block = flavour.wrap().freeze(flavour.at("layer1", "bn", "layer10"))
    step = flavour.stepper(block, "trainer")
    step()
    block.save(tmp_path / "best.safetensors")
    best = values(block)
    step()
    block.load_weights(tmp_path / "best.safetensors")
    assert not changed(block, best)
    step()
    assert changed(block, best) == flavour.paths(block, "head")


def test_lifting_the_default_on_load_leaves_an_explicit_freeze(uf_engine, tmp_path):
    uf.build(mlp_spec(), engine=uf_engine, seed=1).save(tmp_path / "other.safetensors")
    block = uf.build(mlp_spec(), engine=uf_engine).freeze("a")
    block.load_weights(tmp_path / "other.safetensors", trainable=True)
    assert frozen(block) == {"a.weight", "a.bias"}


@on(PLAIN)
def test_a_freeze_stands_through_a_change_of_type_and_device(flavour):
    block = flavour.wrap().freeze("layer1", "bn")
    model = block.native
    if flavour.engine == "torch":
        model.double().to("cpu")
    elif flavour.engine == "mxnet":
        import mxnet as mx

        model.cast("float64")
        model.collect_params().reset_ctx(mx.cpu(1))
    else:
        import jax
        from flax import nnx

        halved = jax.tree.map(lambda a: a.astype("float16"), nnx.state(model, nnx.Param))
        nnx.update(model, jax.device_put(halved, jax.devices()[0]))
    assert block["head.bias"].dtype != np.float32
    before = values(block)
    flavour.stepper(block, "trainer")(2)
    assert changed(block, before) == flavour.paths(block, "layer10", "head")
