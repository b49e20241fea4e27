"""Attention over hundreds of tokens, which JAX works out in blocks, and MXNet head by head."""

from unittest.mock import Mock

import numpy as np
import pytest

import unifreeze as uf
from support import values
from support.families import stock
from support.methods import need_mxnet, need_torch
from unifreeze import nn, ops

RNG = np.random.default_rng(0)
IDS = RNG.integers(2, 20, (3, 261))
PADDING = np.array([np.arange(261) >= 0, np.arange(261) < 100, np.arange(261) >= 150], int)


def test_loss_and_gradients_are_those_of_transformers(uf_engine, tmp_path):
    torch, model = need_torch(), stock(tmp_path, "llama", "causal", max_position_embeddings=512)
    x = {"input_ids": IDS, "attention_mask": PADDING}
    labels = np.where(PADDING * np.roll(PADDING, 1, axis=1), IDS, -100)
    loss = model(**{name: torch.tensor(a) for name, a in (x | {"labels": labels}).items()}).loss
    loss.backward()
    block = uf.load(tmp_path, engine=uf_engine).unfreeze("model.layers")
    before, trainer = values(block), uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.SGD(1))
    assert float(trainer.step(x, labels)) == pytest.approx(loss.item(), rel=1e-5)
    for value in block.parameters():
        expected = model.get_parameter(value.path).grad.numpy() * value.trainable
        np.testing.assert_allclose(before[value.path] - value.numpy(), expected, 1e-3, 1e-5)


def test_the_frozen_layers_are_cached(uf_engine, tmp_path):
    stock(tmp_path, "llama", "causal", max_position_embeddings=512)
    losses, cache = [], uf.Cache()
    for each in "off", cache:
        block = uf.load(tmp_path, engine=uf_engine).unfreeze("model.layers.1")
        trainer = uf.Trainer(block, loss="causal_lm", cache=each)
        losses.append([float(trainer.step(ids, ids)) for ids in (IDS, IDS[::-1], IDS[[1, 0, 2]])])
    assert cache.hits >= len(IDS)
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
def test_frozen_layers_give_the_results_of_transformers(uf_engine, tmp_path, family):
    torch, model = need_torch(), stock(tmp_path, family, "token", max_position_embeddings=512)
    x, labels = {"input_ids": IDS, "attention_mask": PADDING}, np.where(PADDING, IDS % 2, -100)
    expected = model(**{name: torch.tensor(a) for name, a in (x | {"labels": labels}).items()})
    block, real = uf.load(tmp_path, engine=uf_engine).unfreeze("classifier"), PADDING == 1
    np.testing.assert_allclose(block.predict(**x)[real], expected.logits.detach()[real], 1e-4, 1e-5)
    trainer = uf.Trainer(block, loss="cross_entropy")
    assert float(trainer.step(x, labels)) == pytest.approx(expected.loss.item(), rel=1e-5)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_an_encoder_is_cached_and_trains_as_in_transformers(uf_engine, tmp_path, rate):
    options = {"max_position_embeddings": 512, "attention_probs_dropout_prob": rate}
    torch, model = need_torch(), stock(tmp_path, "bert", "sequence", **options)
    x, y = {"input_ids": IDS, "attention_mask": PADDING}, np.arange(3) % 2
    expected = model(**{name: torch.tensor(a) for name, a in (x | {"labels": y}).items()})
    expected.loss.backward()
    block, cache = uf.load(tmp_path, engine=uf_engine), uf.Cache()
    np.testing.assert_allclose(block.predict(**x), expected.logits.detach(), 1e-4, 1e-5)
    path = "bert.encoder.layer.1.attention.self.query.weight"
    before = block.unfreeze("bert.encoder.layer.1")[path].numpy().copy()
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(1), cache=cache, frozen_dropout=False)
    trainer.step(x, y)
    change, gradient = before - block[path].numpy(), model.get_parameter(path).grad
    assert np.allclose(change, gradient, 1e-3, 1e-6) == (rate == 0)  # the layer that trains drops
    trainer.step(x, y)
    trainer.step(x, y)
    assert cache.hits >= len(IDS)


@pytest.mark.parametrize("tokens, parts", [(255, 1), (256, 4)])
def test_mxnet_takes_a_long_text_head_by_head(tmp_path, monkeypatch, tokens, parts):
    mx = need_mxnet()
    stock(tmp_path, "bert", "sequence", max_position_embeddings=512, hidden_dropout_prob=0.1)
    block = uf.load(tmp_path, engine="mxnet").unfreeze("classifier")
    x = {"input_ids": IDS[:, :tokens], "attention_mask": PADDING[:, :tokens]}
    eager, compiled = Mock(wraps=mx.nd.softmax), Mock(wraps=mx.nd.CachedOp)
    monkeypatch.setattr(mx.nd, "softmax", eager)
    monkeypatch.setattr(mx.nd, "CachedOp", compiled)

    def softmaxes():
        graphs = (call.args[0].tojson() for call in compiled.call_args_list)
        return eager.call_count + sum(graph.count('"op": "softmax"') for graph in graphs)

    layers = 2
    block.predict(**x)
    assert softmaxes() == layers * parts
    uf.Trainer(block, frozen_dropout=False).step(x, np.arange(3) % 2)
    assert softmaxes() == 2 * layers * parts


@pytest.mark.parametrize("mask_shape", [(300,), (261, 1), (4, 261, 300), (2, 1, 1, 300)])
def test_mxnet_gives_each_head_its_mask(mask_shape):
    mx, rng = need_mxnet(), np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, *sizes, 4)) for sizes in ((4, 261), (2, 300), (2, 300)))
    mask = (rng.random(mask_shape) < 0.8) | (np.arange(mask_shape[-1]) == 0)
    expected = ops.attention(q, k, v, mask=mask, causal=True)
    got = ops.attention(*map(mx.nd.array, (q, k, v)), mask=mask, causal=True)
    np.testing.assert_allclose(got.asnumpy(), expected, rtol=1e-4, atol=1e-5)

    class Attend(nn.Module):
        def __init__(self):
            self.gain = nn.Weight(1, init=1.0)

        def forward(self, q, k, v, mask):
            return self.gain * ops.attention(q, k, v, mask=mask, causal=True)

    trainer = uf.Trainer(uf.build(Attend(), engine="mxnet"), loss="mse", cache="off")
    assert float(trainer.step((q, k, v, mask), expected)) < 1e-10


@pytest.mark.parametrize("keys, mask_shape", [(100, (100,)), (200, (261, 1)), (300, (2, 261, 300))])
@pytest.mark.parametrize("dtype, rounding", [("float32", 1e-5), ("float16", 5e-3)])
def test_jax_agrees_with_numpy(keys, mask_shape, dtype, rounding):
    jnp, rng = pytest.importorskip("jax.numpy"), np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, 2, n, 4)).astype(dtype) for n in (261, keys, keys))
    # Values so large that their plain sum does not fit 16 bits
    v = (v + 4.0) * 1e3
    mask = (rng.random(mask_shape) < 0.8) | (np.arange(mask_shape[-1]) == 0)
    got = ops.attention(*map(jnp.asarray, (q, k, v)), mask=mask, causal=True)
    expected = ops.attention(*(x.astype("float64") for x in (q, k, v)), mask=mask, causal=True)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, expected, rtol=rounding, atol=1000 * rounding)


@pytest.mark.parametrize("mask_heads", [1, 4])
def test_jax_gives_the_gradients_of_its_own_attention(mask_heads):
    jax, rng = pytest.importorskip("jax"), np.random.default_rng(0)
    q, k, v, grad = (rng.normal(size=(2, heads, 390, 4)).astype("f") for heads in (4, 2, 2, 4))
    mask = (rng.random((2, mask_heads, 390, 390)) < 0.8) | (np.arange(390) == 0)

    def ours(*parts):
        return ops.attention(*parts, mask=mask, causal=True)

    def theirs(*parts):
        by_token = (x.swapaxes(1, 2) for x in parts)
        return jax.nn.dot_product_attention(*by_token, mask=mask, is_causal=True).swapaxes(1, 2)

    def gradients(attend):
        return jax.jit(lambda *parts: jax.vjp(attend, *parts)[1](grad))(q, k, v)

    for got, expected in zip(gradients(ours), gradients(theirs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_jax_keeps_no_attention_weights_for_the_backward_pass():
    jax = pytest.importorskip("jax")
    heads, tokens = 16, 256

    def loss(x):
        return ops.attention(x, x, x, causal=True).sum()

    program = jax.jit(jax.grad(loss)).lower(np.ones((1, heads, tokens, 4), "f")).compile()
    all_weights = 4 * heads * tokens**2
    assert program.memory_analysis().temp_size_in_bytes < all_weights / 2


def test_dropout_takes_weights_out_after_they_are_made_to_sum_to_one(uf_engine):
    class Mean(nn.Module):
        def __init__(self):
            self.dropout, self.gain = nn.Dropout(0.5), nn.Weight(1, init=1.0)

        def forward(self, x):
            return self.gain * ops.attention(x, x, x, causal=True, dropout=self.dropout)

    def variance(output, y):
        return ops.mean((output[:, :, 64:] - 1) ** 2)

    x = np.ones((16, 1, 261, 1), "float32")
    trainer = uf.Trainer(uf.build(Mean(), engine=uf_engine), loss=variance)
    # The mean of n numbers that are 0 or 2 varies by 1 / n.
    expected = np.mean(1 / np.arange(65, 262))
    assert float(trainer.step(x, x)) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_long_and_short_texts_share_a_batch_of_sequences(uf_engine, tmp_path, family):
    torch, model = need_torch(), stock(tmp_path, family, "sequence", max_position_embeddings=512)
    real = np.arange(261) < np.array([[261], [4], [17]])
    ids, y = np.where(real, IDS, model.config.pad_token_id), np.arange(3) % 2
    loss = model(torch.tensor(ids), attention_mask=torch.tensor(real), labels=torch.tensor(y)).loss
    loss.backward()
    block = uf.load(tmp_path, engine=uf_engine).unfreeze(uf.last_blocks(1))
    before, trainer = values(block), uf.Trainer(block, optimizer=uf.optim.SGD(1))
    texts = uf.data.Sequences(input_ids=[a[b] for a, b in zip(ids, real, strict=True)], labels=y)
    assert trainer.fit(texts, epochs=1)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for value in block.parameters():
        expected = model.get_parameter(value.path).grad.numpy() * value.trainable
        np.testing.assert_allclose(before[value.path] - value.numpy(), expected, 1e-4, 2e-6)
