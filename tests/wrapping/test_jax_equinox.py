"""Equinox models: their state, and new layers in them."""

import copy

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values, vectors
from unifreeze import nn

ufj = pytest.importorskip("unifreeze_jax", exc_type=ImportError)
eqx = pytest.importorskip("equinox")
import jax  # noqa: E402
import optax  # noqa: E402

from support.natives.on_equinox import Net, make_pair  # noqa: E402
from support.natives.on_jax import cross_entropy  # noqa: E402

X, Y = vectors()
KEY = jax.random.key(0)


def mlp():
    return eqx.nn.MLP(5, 3, 6, 1, key=KEY)


def test_mask_and_masked_suit_equinoxs_own_filters():
    model = mlp()
    block = uf.wrap(model, was_loaded=True, new="layers.1")
    assert len(jax.tree.leaves(eqx.filter(model, ufj.mask(block)))) == 2
    tx, before = ufj.masked(optax.adamw(0.1), block), values(block)

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: cross_entropy(jax.vmap(m)(X), Y))(model)
        return eqx.apply_updates(model, tx.update(grads, state, model)[0])

    block.set_native(step(model, tx.init(model)))
    assert changed(block, before) == {"layers.1.weight", "layers.1.bias"}


def test_a_freeze_at_the_root_of_a_copy_reaches_that_copy_alone():
    block = uf.wrap(eqx.nn.BatchNorm(5, "batch", mode="batch"))
    assert copy.deepcopy(block).freeze().native.inference and not block.native.inference


def test_a_model_without_its_state_is_refused_with_the_fix():
    with pytest.raises(uf.EngineError, match=r"\(model, state\)"):
        uf.wrap(make_pair()[0])


@pytest.mark.parametrize("make", [make_pair, Net])
def test_statistics_that_a_trainer_moved_reach_the_users_state(make):
    block = uf.wrap(make())
    uf.Trainer(block).step(X, Y)
    model, state = block.native if make is make_pair else (block.native, eqx.nn.State(block.native))
    assert state.get(model.bn.batch_counter) == 1
    logits = jax.vmap(eqx.nn.inference_mode(model), (0, None), (0, None))(X, state)[0]
    np.testing.assert_allclose(block.predict(X), logits, atol=1e-6)


@pytest.mark.parametrize("native", [True, False], ids=["native", "spec"])
def test_a_new_head_trains_and_other_views_stay_live(native):
    block = uf.wrap(make_pair(), was_loaded=True)
    norm, old, trainer = block["bn"], block["head"], uf.Trainer(block)
    block.replace("head", eqx.nn.Linear(6, 4, key=KEY) if native else nn.Linear(6, 4))
    before = values(block)
    trainer.step(X, Y)
    assert changed(block, before) == {"head.weight", "head.bias"}
    assert block["head.weight"].role == "weight" and not block.was_loaded
    with pytest.raises(uf.SelectionError, match="was replaced"):
        old.freeze()
    assert norm.native.inference and not norm.unfreeze().native.inference
    model, state = block.native
    assert eqx.filter_jit(eqx.nn.inference_mode(model))(X[0], state)[0].shape == (4,)


def test_an_adapter_around_the_old_layer_computes_what_its_spec_says():
    block = uf.wrap(mlp(), was_loaded=True)
    adapter = nn.Residual(nn.Sequential(nn.Linear(6, 2), nn.Tanh(), nn.Linear(2, 6)))
    block.replace("layers.0", nn.Sequential(base=block["layers.0"], adapter=adapter))
    before = values(block)

    def linear(path, x):
        return x @ before[f"layers.{path}.weight"].T + before[f"layers.{path}.bias"]

    hidden = linear("0.base", X)
    hidden += linear("0.adapter.layer.2", np.tanh(linear("0.adapter.layer.0", hidden)))
    np.testing.assert_allclose(jax.vmap(block.native)(X), linear("1", hidden.clip(0)), atol=1e-6)
    uf.Trainer(block).step(X, Y)
    assert changed(block, before) == {path for path in before if "adapter" in path}


def test_convolutions_and_dropout_from_specs_take_equinoxs_layout_and_keys():
    spec = nn.Sequential(nn.Conv2d(3, 2, (3, 2)), nn.Dropout(0.5), nn.Flatten())
    block = uf.wrap(eqx.nn.Sequential([eqx.nn.Identity()])).replace("layers.0", spec)
    plain, images = eqx.nn.Conv2d(3, 2, (3, 2), key=KEY), jax.random.normal(KEY, (2, 3, 4, 4))
    block["layers.0.0.weight"].assign(plain.weight)
    block["layers.0.0.bias"].assign(plain.bias.ravel())
    expected = jax.vmap(plain)(images).reshape(2, -1)
    np.testing.assert_allclose(block.predict(images), expected, atol=1e-5)
    assert (block.native(images[0], key=KEY) == 0).any()


def test_lora_trains_and_merges_back_into_plain_layers():
    block = uf.wrap(mlp())
    before = values(block)
    uf.recipes.lora(block, uf.kind("linear"), rank=2)
    assert all(("lora" in path) == on for path, on in block.get_trainable().items())
    uf.Trainer(block, optimizer=uf.optim.Adam(lr=0.05)).fit((X, Y), epochs=3)
    tuned = block.predict(X)
    uf.recipes.merge(block)
    assert jax.tree.structure(block.native) == jax.tree.structure(mlp())
    assert changed(block, before) == {"layers.0.weight", "layers.1.weight"}
    np.testing.assert_allclose(jax.vmap(block.native)(X), tuned, atol=1e-5)


def test_a_layer_with_statistics_is_refused_where_no_state_passes():
    block = uf.wrap(mlp())
    for layer in (nn.BatchNorm1d(5), eqx.nn.BatchNorm(5, "batch", mode="batch")):
        with pytest.raises(uf.EngineError, match="statistics"):
            block.replace("layers.0", layer)
    assert jax.tree.structure(block.native) == jax.tree.structure(mlp())
