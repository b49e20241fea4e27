"""LoRA's dropout and scale, and its adapters on convolutions and embeddings."""

import contextlib

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values
from support.methods import need_torch
from unifreeze import nn
from unifreeze.recipes import lora, merge

RNG = np.random.default_rng(0)
IMAGES, IDS = RNG.normal(size=(4, 3, 9, 8)).astype("float32"), RNG.integers(0, 7, (4, 5))
SIZES = (3, 2), (2, 1), (1, 0), (1, 2)  # kernel, stride, padding and dilation


def built(engine, kind):
    layer = nn.Conv2d(3, 5, *SIZES) if kind == "conv" else nn.Embedding(7, 5)
    return uf.build(nn.Sequential(layer=layer), engine=engine), IMAGES if kind == "conv" else IDS


def wrapped(engine, kind, **options):
    x = IMAGES if kind == "conv" else IDS
    if engine == "torch":
        layers = need_torch().nn
        layer = layers.Conv2d(3, 5, *SIZES, **options) if kind == "conv" else layers.Embedding(7, 5)
        return uf.wrap(layers.Sequential(layer)), x
    if engine == "jax":
        from flax import nnx

        sizes = {"padding": ((1, 1), 0), "kernel_dilation": SIZES[3]} | options
        conv = nnx.Conv(3, 5, *SIZES[:2], **sizes, rngs=nnx.Rngs(0))
        layer = conv if kind == "conv" else nnx.Embed(7, 5, rngs=nnx.Rngs(0))
        return uf.wrap(nnx.Sequential(layer)), np.moveaxis(x, 1, -1)
    from mxnet.gluon import nn as layers

    model = layers.HybridSequential()
    conv = layers.Conv2D(5, *SIZES, in_channels=3, activation="tanh", **options)
    model.add(conv if kind == "conv" else layers.Embedding(7, 5))
    model.initialize()
    return uf.wrap(model), x


@pytest.mark.parametrize("kind", ["conv", "embedding"])
@pytest.mark.parametrize("make", [built, wrapped])
def test_an_adapter_starts_at_zero_trains_and_merges(uf_engine, make, kind):
    block, x = make(uf_engine, kind)
    start, paths = block.freeze().predict(x), values(block).keys()
    before = values(lora(block, uf.kind(kind), rank=2, dropout=0.1))
    np.testing.assert_array_equal(block.predict(x), start)
    trainer = uf.Trainer(block, loss="mse", optimizer=uf.optim.Adam(0.02))
    trainer.fit((x, np.ones_like(start)), epochs=3)
    assert {path.split(".")[-2] for path in changed(block, before)} == {"lora_A", "lora_B"}
    tuned = block.predict(x)
    assert abs(tuned - start).max() > 0.05
    np.testing.assert_allclose(merge(block).predict(x), tuned, atol=1e-5)
    assert values(block).keys() == paths


@pytest.mark.parametrize("kind", ["conv", "embedding"])
def test_code_that_reads_the_weight_gets_the_update(kind):
    block, _ = wrapped("torch", kind)
    for value in lora(block, "0", rank=2).parameters("*.lora_*"):
        value.assign(RNG.normal(size=value.shape))
    seen = block.native[0].weight.detach().numpy()
    np.testing.assert_allclose(seen, merge(block)["0.weight"].numpy(), atol=1e-5)


def test_a_convolution_that_no_spec_matches_is_refused(uf_engine):
    odd = {"torch": {"padding_mode": "reflect"}, "jax": {"padding": "SAME"}, "mxnet": {}}
    grouped = uf.build(nn.Sequential(nn.Conv2d(4, 4, 3, groups=2)), engine=uf_engine)
    others = [wrapped(uf_engine, "conv", **odd[uf_engine])[0]] * bool(odd[uf_engine])
    for block in (grouped, *others):
        with pytest.raises(uf.EngineError, match="even zero padding and no groups"):
            lora(block, uf.kind("conv"))


def test_dropout_acts_on_the_update_alone_and_only_in_training(uf_engine):
    x = np.ones((2000, 1), "float32")
    block = uf.build(nn.Sequential(nn.Linear(1, 1, bias=False)), engine=uf_engine).freeze()
    for value in lora(block, "0", rank=4, alpha=1, rslora=True, dropout=0.2).parameters():
        value.assign(np.ones(value.shape))
    assert block.predict(x[:1]).item() == 1 + 4 / 4**0.5
    # Against the base's own output the error is 2 / 0.8 where the input is kept, and else 0.
    loss = uf.Trainer(block, loss="mse").step(x, x)
    assert float(loss) == pytest.approx(0.8 * 2.5**2, rel=0.05)


def test_dropout_is_refused_where_it_could_not_act():
    layers = need_torch().nn
    block = uf.wrap(layers.TransformerEncoderLayer(4, 2, 8))
    for targets in ("self_attn", "self_attn.out_proj"):
        with pytest.raises(uf.PolicyError, match="can have no dropout"):
            lora(block, targets, dropout=0.1)
    with pytest.raises(uf.PolicyError, match="dropout must be"):
        lora(block, "linear1", dropout=1)


def test_a_token_that_the_adapter_lacks_is_refused(uf_engine):
    block = lora(built(uf_engine, "embedding")[0], "layer")
    block["layer.base_layer.weight"].grow(1)
    with pytest.raises(uf.DataError, match="lora_A"):
        block.predict(np.array([[7]]))


class Tied(nn.Module):
    def __init__(self):
        self.table, self.mix = nn.Embedding(7, 5), nn.Linear(5, 5)

    def forward(self, ids):
        x = self.table(ids) @ uf.ops.matrix_transpose(self.mix.weight) + self.mix.bias
        return x @ uf.ops.matrix_transpose(self.table.weight)


def shaken(block):
    for value in block.parameters("*.lora_*"):
        value.assign(RNG.normal(0, 0.2, value.shape))
    return block


def test_a_module_that_reads_weights_computes_as_after_a_merge(uf_engine):
    block = shaken(lora(uf.build(Tied(), engine=uf_engine), ["table", "mix"], rank=2))
    np.testing.assert_allclose(block.predict(IDS), merge(block).predict(IDS), atol=1e-4)


def test_nnxs_embedding_attends_as_after_a_merge():
    pytest.importorskip("flax")
    block, query = shaken(lora(wrapped("jax", "embedding")[0], "layers.0")), np.ones((1, 5), "f")
    before = block.native.layers[0].attend(query)
    np.testing.assert_allclose(before, merge(block).native.layers[0].attend(query), atol=1e-5)


@pytest.mark.parametrize("gain", [1, 0.25])
def test_a_linear_layer_with_code_of_its_own_merges_only_if_that_is_right(gain):
    layers = need_torch().nn

    class Own(layers.Linear):
        def forward(self, x):
            return x @ self.weight.T * gain + self.bias

    block = shaken(lora(uf.wrap(layers.Sequential(Own(8, 3))), "0"))
    before = block.predict(IMAGES)
    refused = pytest.raises(uf.PolicyError, match="more than multiply")
    with contextlib.nullcontext() if gain == 1 else refused:
        merge(block)
    np.testing.assert_allclose(block.predict(IMAGES), before, atol=1e-5)


def test_a_refusal_on_torch_names_no_other_engine():
    torch = need_torch()
    block = uf.wrap(torch.nn.Sequential(torch.nn.Embedding(5, 2, max_norm=1)))
    with pytest.raises(uf.EngineError, match=r"no groups\. Leave it out"):
        uf.recipes.lora(block, "0")
