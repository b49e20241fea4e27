"""LoRA on each engine's own layers."""

import numpy as np
import pytest

import unifreeze as uf
from support import values
from support.methods import need_mxnet, need_nnx, need_torch, trainable
from unifreeze import recipes

X = np.random.default_rng(0).normal(size=(4, 3, 6)).astype("float32")


def assert_adapts_and_merges(block, targets, x, output=lambda result: result):
    """LoRA starts as the identity, trains, and merges to the old paths with its own outputs."""
    paths, start = list(values(block)), output(block.predict(x))
    recipes.lora(block, targets, rank=2)
    np.testing.assert_allclose(output(block.predict(x)), start, atol=1e-6)
    assert all(".lora_" in path for path in trainable(block))
    trainer = uf.Trainer(block, loss="mse", optimizer=uf.optim.Adam(0.02))
    with uf.audit(block, fail_on=("moved", "stuck")):
        for _ in range(3):
            trainer.step(x, np.ones_like(start))
    tuned = output(block.predict(x))
    assert abs(tuned - start).max() > 1e-3
    np.testing.assert_allclose(output(recipes.merge(block).predict(x)), tuned, atol=1e-5)
    assert list(values(block)) == paths


def test_torch_code_that_computes_with_a_layers_weight_sees_the_update():
    layers = need_torch().nn
    model = layers.TransformerEncoderLayer(6, 2, 5, dropout=0, batch_first=True)
    assert_adapts_and_merges(uf.wrap(model, was_loaded=True), uf.kind("linear"), X)


def test_a_layer_at_two_paths_gets_one_adapter():
    layers = need_torch().nn
    shared = layers.Linear(6, 6)
    block = uf.wrap(layers.Sequential(shared, layers.Tanh(), shared))
    assert_adapts_and_merges(block, "0", X)
    assert block.native[0] is block.native[2] is shared


def tiny_gpt2():
    need_torch()
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=10, use_cache=False, **sizes)
    return uf.wrap(transformers.GPT2LMHeadModel(config), was_loaded=True)


def test_gpt2s_conv1d_is_a_linear_layer():
    ids = np.array([[1, 2, 3]])
    assert_adapts_and_merges(tiny_gpt2(), ["*.c_attn", "*.c_proj"], ids, lambda out: out.logits)


def test_merging_into_a_tied_weight_is_refused_and_changes_nothing():
    block = recipes.lora(tiny_gpt2(), ["*.c_attn", "lm_head"])
    model, paths = block.native, list(values(block))
    assert model.lm_head.weight.shape == (10, 8) and model.lm_head.out_features == 10
    with pytest.raises(uf.PolicyError, match=r"tied to transformer\.wte\.weight"):
        recipes.merge(block)
    assert list(values(block)) == paths
    model.tie_weights()
    assert model.lm_head.base_layer.weight is model.transformer.wte.weight


def test_a_lazy_layer_is_refused():
    layers = need_torch().nn
    with pytest.raises(uf.EngineError, match="Run the model once"):
        recipes.lora(uf.wrap(layers.Sequential(layers.LazyLinear(2))), "0")


def test_jax_nnx_linear_and_attention():
    nnx = need_nnx()
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(2, 6, qkv_features=4, decode=False, rngs=rngs)
    block = uf.wrap(nnx.Sequential(attention, nnx.Linear(6, 5, rngs=rngs)), was_loaded=True)
    assert_adapts_and_merges(block, uf.kind("linear"), X)


def test_jax_a_layer_that_cannot_be_swapped_undoes_the_others():
    nnx = need_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.first = nnx.Linear(6, 6, rngs=nnx.Rngs(0))
            self.rest = nnx.data((nnx.Linear(6, 6, rngs=nnx.Rngs(1)),))

    block = uf.wrap(Model(), was_loaded=True)
    before = block.get_trainable()
    with pytest.raises(uf.EngineError, match="tuple"):
        recipes.lora(block, uf.kind("linear"))
    assert block.get_trainable() == before and block.was_loaded


def test_jax_equinox():
    need_nnx()
    equinox, jax = pytest.importorskip("equinox"), pytest.importorskip("jax")
    block = uf.wrap(equinox.nn.MLP(6, 2, 5, 1, key=jax.random.key(0)), was_loaded=True)
    assert_adapts_and_merges(block, uf.kind("linear"), X[0])


def test_jax_a_bare_pytree_takes_bitfit_but_no_new_layers():
    need_nnx()
    zeros = pytest.importorskip("jax").numpy.zeros
    block = uf.wrap({"fc": {"kernel": zeros((6, 2)), "bias": zeros(2)}}, was_loaded=True)
    with pytest.raises(uf.EngineError, match="cannot take new layers"):
        recipes.lora(block, "fc")
    assert trainable(recipes.bitfit(block)) == {"fc.bias"}


def gluon_model(container):
    mx = need_mxnet()
    model = getattr(mx.gluon.nn, container)()
    model.add(mx.gluon.nn.Dense(5, flatten=False), mx.gluon.nn.Dense(2, activation="tanh"))
    model.initialize(mx.init.Xavier())
    model.hybridize() if container == "HybridSequential" else None
    model(mx.nd.array(X))
    return model


@pytest.mark.parametrize("container", ["Sequential", "HybridSequential"])
def test_gluon_dense_with_flatten_and_an_activation(container):
    assert_adapts_and_merges(uf.wrap(gluon_model(container), was_loaded=True), ["0", "1"], X)


def test_a_symbol_block_cannot_take_new_layers():
    mx, model = need_mxnet(), gluon_model("HybridSequential")
    data = mx.sym.var("data", dtype="float32")
    block = uf.wrap(mx.gluon.SymbolBlock(model(data), data, model.collect_params()))
    with pytest.raises(uf.EngineError, match=r"SymbolBlock.*cannot take new layers"):
        recipes.lora(block, uf.kind("linear"))
