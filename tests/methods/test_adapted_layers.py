"""A layer with LoRA answers for the layer: its sizes, its weight, and writes to that weight."""

import copy
import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import cast, changed, mlp_spec, values, vectors
from support.methods import need_mxnet, need_nnx, need_torch
from unifreeze import nn
from unifreeze.recipes import adapters_off, lora, merge

RNG = np.random.default_rng(0)
X, IDS = RNG.normal(size=(4, 3, 6)).astype("float32"), RNG.integers(0, 7, (4, 5))
KINDS = "linear", "conv", "embedding"


def shaken(block, size=0.2):
    rng = np.random.default_rng(1)
    for value in block.parameters("*lora_?.weight"):
        value.assign(rng.normal(0, size, value.shape))
    return block


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5)


def on_torch(kind):
    layers = need_torch().nn
    made = layers.Linear(6, 7), layers.Conv2d(3, 7, 2), layers.Embedding(7, 6)
    block = shaken(lora(uf.wrap(layers.Sequential(made[KINDS.index(kind)])), "0", rank=2))
    return block, block.native[0]


def write_in_place(layer):
    with need_torch().no_grad():
        layer.weight[3] *= 0
        layer.weight[3] += 1
        layer.weight *= 1


def write_in_inference_mode(layer):
    with need_torch().inference_mode():
        layer.weight[3] = 1


def assign_data(layer):
    new = layer.weight.detach().clone()
    new[3] = 1
    layer.weight.data = new


WRITES = [
    lambda layer: layer.weight.data.__setitem__(3, 1),
    lambda layer: layer.weight.detach()[3].fill_(1),
    lambda layer: need_torch().nn.init.constant_(layer.weight.data.unbind()[3], 1),
    lambda layer: need_torch().pow(layer.weight.data[3], 0, out=layer.weight.data[3]),
    write_in_place,
    write_in_inference_mode,
    assign_data,
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_lands_on_torch_and_touches_no_other_row(kind):
    for write in WRITES:
        block, layer = on_torch(kind)
        expected, base = layer.weight.detach().numpy().copy(), block["0.base_layer.weight"].numpy()
        expected[3] = 1
        write(layer)
        after = block["0.base_layer.weight"].numpy()
        np.testing.assert_array_equal(np.delete(after, 3, 0), np.delete(base, 3, 0))
        close(merge(block)["0.weight"].numpy(), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_torch_layer_that_is_reset_has_the_weight_that_was_drawn(kind):
    torch, (_, layer) = need_torch(), on_torch(kind)
    plain = copy.deepcopy(layer.base_layer)
    for each in (plain, layer):
        torch.manual_seed(1)
        each.reset_parameters()
    close(layer.weight.detach().numpy(), plain.weight.detach().numpy())


def test_a_new_token_of_a_stock_model_takes_its_vector():
    torch, transformers = need_torch(), pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=40, **sizes))
    block = shaken(lora(uf.wrap(model, was_loaded=True), ["*.wte", "*.c_attn"]))
    model.get_input_embeddings().weight.data[39] = 1
    close(model.transformer.wte(torch.tensor([39])).detach(), np.ones((1, 8)))
    layer = model.transformer.h[0].attn.c_attn
    layer.weight.data[2] = 1
    close(merge(block["transformer.h"])["0.attn.c_attn.weight"].numpy()[2], 1)


def test_a_weight_that_was_read_earlier_undoes_no_training():
    block, layer = on_torch("linear")
    early = layer.weight.data
    expected = shaken(block, 0.5).native[0].weight.detach().numpy().copy() * 2
    early.mul_(2)
    close(layer.weight.detach().numpy(), expected)


def test_what_cannot_land_on_torch_raises_and_the_rest_is_plain():
    torch, (block, layer) = need_torch(), on_torch("linear")
    before = values(block)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().numpy()[0] = 1
    with pytest.raises(uf.EngineError, match="cannot change its shape"):
        layer.weight.data = torch.zeros(9, 6)
    with pytest.raises(uf.EngineError, match="cannot take a hook"):
        layer.weight.register_hook(print)
    with pytest.raises(uf.EngineError, match="DLPack"):
        torch.from_dlpack(layer.weight.detach())
    with pytest.raises(uf.EngineError, match="another Parameter cannot take its place"):
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    layer.weight = torch.nn.Parameter(layer.base_layer.weight.detach().clone())
    assert block["0.base_layer.weight"].frozen
    weight = layer.weight.detach()
    copies = weight.clone(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), weight * 1
    for each in copies:
        assert type(each) is torch.Tensor and torch.equal(each, weight)
        each.zero_()
    assert not changed(block, before) and "tensor(" in repr(weight)
    layer.weight.requires_grad = True
    assert block["0.base_layer.weight"].trainable
    layer.weight.requires_grad_(False)
    assert block["0.base_layer.weight"].frozen
    layer.out_features = 3
    assert merge(block).native[0].out_features == 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_takes_writes_and_keeps_its_fused_path():
    torch = need_torch()
    layer = torch.nn.TransformerEncoderLayer(6, 2, 5, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 1)
    block, padding = uf.wrap(model, was_loaded=True), np.arange(3) > np.array([[0], [1], [2], [2]])
    base = block.predict(X, src_key_padding_mask=padding)
    close(lora(block, uf.kind("linear")).predict(X, src_key_padding_mask=padding), base)
    attention = shaken(block).native.layers[0].self_attn
    expected = attention.in_proj_weight.detach().numpy().copy()
    with torch.no_grad():
        attention.in_proj_weight *= 2
    with pytest.raises(uf.EngineError, match="another Parameter"):
        attention.in_proj_weight = torch.nn.Parameter(torch.tensor(expected))
    expected *= 2
    attention.in_proj_weight.data[7] = expected[7] = 1
    close(merge(block)["layers.0.self_attn.in_proj_weight"].numpy(), expected)


@pytest.mark.parametrize("how", ["trainer", "compiled"])
def test_a_torch_model_that_multiplies_by_a_weight_trains_its_adapter(how):
    torch = need_torch()

    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.table = torch.nn.Linear(6, 6), torch.nn.Embedding(7, 6)

        def forward(self, x):
            return self.first(x).tanh() @ self.table.weight.T

    block = shaken(lora(uf.wrap(Tied()), "table", rank=2, alpha=2))
    model, x = block.native, torch.tensor(X)
    down, up = (torch.tensor(v.numpy(), requires_grad=True) for v in block.parameters("*.lora_?"))
    for _ in range(3):
        output = model.first(x).tanh() @ (model.table.base_layer.weight + down @ up.T).T
        grads = torch.autograd.grad(output.square().mean(), (down, up))
        down, up = down - 0.1 * grads[0], up - 0.1 * grads[1]
    close(torch.vmap(model)(x).detach(), model(x).detach())
    if how == "trainer":
        trainer = uf.Trainer(block, loss="mse", optimizer=uf.optim.SGD(0.1))
        trainer.fit((X, np.zeros((4, 3, 7), "float32")), epochs=3)
    else:
        optimizer = uf.optim.SGD(0.1).build(block)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        for _ in range(3):
            optimizer.zero_grad()
            compiled(x).square().mean().backward()
            optimizer.step()
    close(block["table.lora_A.weight"].numpy(), down.detach())


def on_nnx(kind):
    nnx = need_nnx()
    rngs = nnx.Rngs(0)
    layer, name, size = {
        "linear": lambda: (nnx.Linear(6, 7, rngs=rngs), "kernel", "out_features"),
        "general": lambda: (
            nnx.LinearGeneral((3, 6), (2, 4), axis=(-2, -1), rngs=rngs),
            "kernel",
            "out_features",
        ),
        "conv": lambda: (nnx.Conv(3, 7, (2, 3), padding=0, rngs=rngs), "kernel", "kernel_size"),
        "embedding": lambda: (nnx.Embed(7, 6, rngs=rngs), "embedding", "num_embeddings"),
        "built": lambda: (uf.build(nn.Conv2d(3, 7, (2, 3)), engine="jax").native, "weight", "spec"),
    }[kind]()
    return uf.wrap(nnx.Sequential(layer)), name, size


@pytest.mark.parametrize("kind", [*KINDS, "general", "built"])
def test_jax_nnx_layers_answer_and_take_writes(kind):
    block, name, size = on_nnx(kind)
    plain = block.native.layers[0]
    layer = shaken(lora(block, "layers.0", rank=2)).native.layers[0]
    assert getattr(layer, size) == getattr(plain, size) and not hasattr(layer, "other")
    expected = np.array(getattr(layer, name)[...])
    assert abs(expected - getattr(plain, name)[...]).max() > 0.01
    getattr(layer, name)[1] = expected[1] = 1
    close(getattr(layer, name)[...], expected)
    early = getattr(layer, name)
    getattr(layer, name)[...] = expected = expected * 2
    with pytest.raises(uf.EngineError, match="Read it again"):
        early[0] = 0
    with pytest.raises(uf.EngineError, match="cannot be tied"):
        setattr(layer, name, early)
    assert merge(block).native.layers[0] is plain
    close(getattr(plain, name)[...], expected)


def test_jax_an_nnx_model_that_reads_its_layers_trains_and_switches_under_jit():
    nnx = need_nnx()

    class Tied(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(7, 6, rngs=nnx.Rngs(0))
            self.mix = nnx.Linear(6, 6, rngs=nnx.Rngs(1))

        def __call__(self, ids):
            hidden = self.mix(self.embed(ids)) / self.mix.out_features
            return hidden @ self.embed.embedding.T + self.embed.attend(hidden)

    block, call = uf.wrap(Tied(), was_loaded=True), nnx.jit(lambda model: model(IDS))
    base = block.predict(IDS)
    lora(block, ["embed", "mix"], rank=2)
    uf.Trainer(block, optimizer=uf.optim.Adam(0.05)).fit((IDS, IDS[::-1]), epochs=3)
    tuned = call(block.native)
    with adapters_off(block):
        close(call(block.native), base)
    close(call(block.native), tuned)
    assert abs(tuned - base).max() > 0.05
    close(merge(block).predict(IDS), tuned)


def test_jax_an_equinox_layer_answers_and_refuses_writes():
    need_nnx()
    equinox, jax = pytest.importorskip("equinox"), pytest.importorskip("jax")
    block = uf.wrap(equinox.nn.MLP(6, 2, 5, 1, key=jax.random.key(0)))
    model = shaken(lora(block, "layers.0", rank=2)).native
    layer = model.layers[0]
    assert (layer.in_features, layer.out_features, layer.bias.shape) == (6, 5, (5,))
    with pytest.raises(uf.EngineError, match="immutable"):
        layer.weight = layer.weight * 0
    with pytest.raises(uf.EngineError, match=r"base_layer\.weight"):
        equinox.tree_at(lambda tree: tree.layers[0].weight, model, layer.weight * 0)
    close(layer.weight, merge(block)["layers.0.weight"].numpy())


@pytest.mark.parametrize("kind", KINDS)
def test_gluon_layers_answer_and_take_writes(kind):
    mx = need_mxnet()
    layers, model = mx.gluon.nn, mx.gluon.nn.HybridSequential()
    made = layers.Dense(7, in_units=6), layers.Conv2D(7, 2, in_channels=3), layers.Embedding(7, 6)
    model.add(plain := made[KINDS.index(kind)])
    model.initialize()
    block = shaken(lora(uf.wrap(model), "0", rank=2))
    layer, size = model[0], ("_units", "_channels", "_kwargs")[KINDS.index(kind)]
    assert getattr(layer, size) == getattr(plain, size) and layer.weight.shape == plain.weight.shape
    for array, key in ((layer.weight.data(), 3), (layer.weight.data()[2:4], 0)):
        with pytest.raises(uf.EngineError, match="set_data"):
            array[key] = 1
    with pytest.raises(ValueError, match="readonly"):
        layer.weight.list_data()[0].__iadd__(1)
    new = layer.weight.data().copy()
    assert abs(new - plain.weight.data()).max() > 0.01
    new[3] = 1
    layer.weight.set_data(new)
    close(merge(block)["0.weight"].numpy(), new.asnumpy())


@pytest.mark.parametrize("hybridize", [False, True])
def test_a_gluon_model_that_multiplies_by_a_weight_sees_the_update(hybridize):
    mx = need_mxnet()

    class Tied(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.embed = mx.gluon.nn.Embedding(7, 6)

        def hybrid_forward(self, F, ids):
            table = self.embed.weight.var() if F is mx.sym else self.embed.weight.data()
            return F.dot(self.embed(ids), table, transpose_b=True)

    model = Tied()
    model.initialize()
    model.hybridize(hybridize)
    block = shaken(lora(uf.wrap(model), "embed", rank=2))
    uf.Trainer(block).step(IDS, IDS[::-1])
    close(block.predict(IDS), merge(block).predict(IDS))


def exact_merge(block, path):
    base, down, up = (
        block[f"{path}.{name}.weight"].numpy().astype("float64")
        for name in ("base_layer", "lora_A", "lora_B")
    )
    return base, 2 * (
        down @ up.T if block[f"{path}.lora_A.weight"].role == "embedding" else up @ down
    )


@pytest.mark.parametrize("size, kept_as", [(1e-3, "float32"), (0.3, None)])
def test_a_merge_into_16_bits_keeps_the_update(uf_engine, size, kept_as):
    dtype = "float16" if uf_engine == "mxnet" else "bfloat16"  # which has no such Dense on a CPU
    layers = [nn.Embedding(7, 6), nn.Identity() if uf_engine == "mxnet" else nn.Linear(6, 6)]
    block = cast(uf.build(nn.Sequential(*layers), engine=uf_engine), dtype)
    paths = ["0"] if uf_engine == "mxnet" else ["0", "1"]
    before = shaken(lora(block, paths), size).predict(IDS)
    wanted = {path: exact_merge(block, path) for path in paths}
    after = merge(block).predict(IDS)
    assert after.dtype == before.dtype
    np.testing.assert_allclose(after.astype("float32"), before.astype("float32"), atol=0.1)
    for path, (base, update) in wanted.items():
        weight = block[f"{path}.weight"]
        assert weight.dtype.name == (kept_as or dtype) and weight.frozen
        assert abs(weight.numpy() - base - update).sum() < 0.05 * abs(update).sum()


def test_jax_layers_of_16_bits_compute_with_the_merged_update():
    nnx, jax = need_nnx(), pytest.importorskip("jax")
    types = {"dtype": jax.numpy.bfloat16, "param_dtype": jax.numpy.bfloat16}
    block = uf.wrap(nnx.Sequential(nnx.Linear(6, 6, **types, rngs=nnx.Rngs(0))))
    base = block["layers.0.kernel"].numpy().astype("float32")
    shaken(lora(block, "layers.0"), 1e-3)
    down, up = (value.numpy() for value in block.parameters("*.lora_?"))
    update = merge(block).predict(np.eye(6, dtype="float32")) - base
    np.testing.assert_allclose(update, 2 * (up @ down).T, atol=1e-7)


def test_attention_of_16_bits_runs_after_a_merge_has_widened_it():
    torch = need_torch()
    layer = torch.nn.TransformerEncoderLayer(6, 2, 5, dropout=0, batch_first=True).bfloat16()
    block = shaken(lora(uf.wrap(layer), ["self_attn.out_proj", "linear1"]), 1e-3)
    before = block.predict(X).astype("float32")
    np.testing.assert_allclose(merge(block).predict(X).astype("float32"), before, atol=0.05)
    assert layer.self_attn.out_proj.weight.dtype == torch.float32
    assert layer.linear2.weight.dtype == layer(torch.tensor(X).bfloat16()).dtype == torch.bfloat16


def test_a_trainer_with_a_cache_scores_the_layers_that_the_model_has_now(uf_engine):
    block, data = uf.build(mlp_spec(), engine=uf_engine).freeze("a"), vectors()
    trainer = uf.Trainer(block, cache=uf.Cache())
    for change in (lambda: shaken(lora(block, "b")), lambda: merge(block)):
        trainer.step(*data), trainer.evaluate(data)
        change()
        close(trainer.evaluate(data)["loss"], uf.Trainer(block).evaluate(data)["loss"])
