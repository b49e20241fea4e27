"""`unwrap`, and a plain `wrap`: a model whose pickle opens without unifreeze."""

import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import cast, changed, mlp_spec, values, vectors
from support.methods import need_mxnet, need_torch

X, Y = vectors()


def stock(engine):
    """Linear, norm, linear, and what the paths of those layers begin with."""
    if engine == "torch":
        nn = need_torch().nn
        return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)), ""
    if engine == "jax":
        nnx = pytest.importorskip("flax.nnx")
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(5, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Linear(4, 3, rngs=rngs)), "layers."
    nn = need_mxnet().gluon.nn
    net = nn.HybridSequential()
    net.add(nn.Dense(4, in_units=5), nn.BatchNorm(in_channels=4), nn.Dense(3, in_units=4))
    net.initialize()
    return net, ""


def names_us(model):
    if not hasattr(model, "layers"):
        return b"unifreeze" in pickle.dumps(model)
    # NNX's stock layers may hold initialisers that do not pickle.
    parts = model, model.layers, *model.layers
    ours = (type(part).__mro__[1] for part in parts if "_unpinned" in vars(type(part)))
    return any(ours) or any("unifreeze" in str(name) for part in parts for name in vars(part))


def test_a_plain_wrap_leaves_nothing_on_the_model_and_a_freeze_does(uf_engine):
    model, at = stock(uf_engine)
    block = uf.wrap(model)
    block.predict(X)
    assert not names_us(model)
    block.freeze(f"{at}0")
    assert names_us(model)


def test_a_plain_wrap_still_sees_what_other_code_does_later():
    model, _ = stock("torch")
    block = uf.wrap(model)
    model[0].requires_grad_(False)
    assert "other code" in block["0.weight"].reason


def test_a_plain_wrap_leaves_nothing_on_a_symbol_block():
    mx, (net, _) = need_mxnet(), stock("mxnet")
    data = mx.sym.var("data", dtype="float32")
    model = mx.gluon.SymbolBlock(net(data), data, net.collect_params())
    block = uf.wrap(model)
    assert not names_us(model) and names_us(block.freeze().native)
    assert not names_us(uf.unwrap(block))


def test_unwrap_takes_off_notes_pins_and_guards_and_keeps_the_numbers(uf_engine):
    model, at = stock(uf_engine)
    block = uf.wrap(model, was_loaded=True).unfreeze(f"{at}0.bias")
    block.unfreeze(f"{at}2", rows=[1], axis="out")
    uf.Trainer(block).step(X, Y)
    before, outputs = values(block), block.predict(X)
    assert uf.unwrap(block) is model and not names_us(model)
    again = uf.wrap(model)
    assert not changed(again, before) and not again.was_loaded
    np.testing.assert_allclose(again.predict(X), outputs, atol=1e-6)
    flags = again.get_trainable()
    assert flags[f"{at}0.bias"] is True and flags[f"{at}2.bias"] is True
    assert uf_engine == "jax" or flags["0.weight"] is False


def test_an_unwrapped_torch_model_is_plain_torch_again():
    torch, (model, _) = need_torch(), stock("torch")
    model.append(torch.nn.Embedding(3, 2, max_norm=1.0))
    uf.unwrap(uf.wrap(model).freeze().unfreeze("2", rows=[1]))
    assert not model[1].training and not names_us(model)
    old = model[2].bias.clone()
    model.train()[:3](torch.tensor(X)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert (model[2].bias != old).all() and model[1].running_mean.any()


def test_an_unwrapped_tree_is_the_present_one():
    jnp = pytest.importorskip("jax.numpy")
    block = uf.wrap({"a": jnp.ones(1), "b": jnp.ones(1)}).freeze("a")
    block["b"].assign(np.zeros(1, "float32"))
    assert uf.unwrap(block) == {"a": 1, "b": 0} and block["a"].trainable


def test_adapters_are_refused_until_they_are_merged(uf_engine):
    model, at = stock(uf_engine)
    block = uf.recipes.lora(uf.wrap(model), f"{at}0", rank=2)
    with pytest.raises(uf.EngineError, match=f'"{at}0" has an adapter.*merge'):
        uf.unwrap(block)
    assert block[f"{at}2.bias"].frozen
    assert not names_us(uf.unwrap(uf.recipes.merge(block)))


def test_what_cannot_run_without_the_library_is_refused(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine).freeze("a")
    for wrong, why in [(block, "own layers"), (block[:2], "slice"), (block.native, "a Block")]:
        with pytest.raises(uf.EngineError, match=why):
            uf.unwrap(wrong)
    assert block["a.weight"].frozen


@pytest.mark.parametrize("engine", ["torch", "mxnet"])
def test_a_head_of_another_type_is_refused_until_the_model_is_cast(engine):
    block = cast(uf.wrap(stock(engine)[0]), "float16").replace("2", uf.nn.Linear(4, 3))
    with pytest.raises(uf.EngineError, match='"2" has another floating-point type'):
        uf.unwrap(block)
    assert not names_us(uf.unwrap(cast(block, "float32")))
