"""Storage and training have separate types."""

import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest

import unifreeze as uf
from support import cast, changed, values, vectors
from support.methods import need_torch
from unifreeze import nn, recipes

X, Y = vectors()
IDS = np.random.default_rng(0).integers(0, 32, (4, 8))
TEXT = {"input_ids": IDS, "labels": IDS}
TYPES = ["float16", "bfloat16"]


def llama(dtype):
    torch, transformers = need_torch(), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    return transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))


def with_lora(dtype):
    block = uf.wrap(llama(dtype), was_loaded=True)
    return recipes.lora(block, ["*.q_proj", "*.v_proj"], rank=4, alpha=8)


def table(engine):
    """MXNet has no matrix product for 16 bits on a CPU, but it looks them up."""
    block = uf.build(nn.Sequential(embed=nn.Embedding(4, 2)), engine=engine)
    block["embed.weight"].assign(np.ones((4, 2)))
    return cast(block, "float16")


@pytest.mark.parametrize("dtype", TYPES)
def test_lora_has_pefts_losses(dtype):
    torch, peft = need_torch(), pytest.importorskip("peft")
    block = with_lora(dtype)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    theirs = peft.get_peft_model(llama(dtype), config)
    for value in block.parameters("*.lora_*"):
        path = value.path.replace(".weight", ".default.weight")
        theirs.base_model.model.get_parameter(path).data.copy_(value.native)
        assert value.dtype == np.float32
    optimizer, expected = torch.optim.AdamW(theirs.parameters(), 1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss).backward()
        optimizer.step()
        expected.append(loss.item())
    trainer = uf.Trainer(block, loss="model", optimizer=uf.optim.AdamW(1e-2))
    with uf.audit(block, fail_on=("moved", "stuck")):
        losses = [float(trainer.step(TEXT)) for _ in range(20)]
    np.testing.assert_allclose(losses, expected, rtol=float(ml_dtypes.finfo(dtype).eps))
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("dtype", TYPES)
def test_float32_adapters_generate_scale_copy_and_merge(dtype):
    torch, block = need_torch(), with_lora(dtype)
    model, ids, before = block.native, torch.tensor(IDS), values(block)
    optimizer, scaler = uf.optim.AdamW(2e-5).build(block), torch.amp.GradScaler("cpu", 2.0**8)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(ids, labels=ids).loss).backward()
        scaler.step(optimizer), scaler.update()
    assert all((p.numpy() != before[p.path]).mean() > 0.99 for p in block.parameters("*.lora_A"))
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (4, 10)
    logits = model(ids).logits
    assert logits.dtype == model.dtype == getattr(torch, dtype)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, logits)
    assert copy.deepcopy(model).float()(ids).logits.dtype == torch.float32
    adapted = [p.path.replace(".base_layer", "") for p in block.parameters("*.base_layer")]
    recipes.merge(block)  # 16 bits would round three tiny steps away
    assert {block[path].dtype.name for path in adapted} == {"float32"}
    assert model(ids).logits.dtype == model.dtype == getattr(torch, dtype)


@pytest.mark.parametrize("how", ["trainer", "native", "built", "closure"])
def test_every_norm_of_a_bfloat16_model_moves_as_in_float32(how):
    torch, ends = need_torch(), []
    for dtype in ("float32", "bfloat16"):
        block = recipes.norm_tuning(uf.wrap(llama(dtype), was_loaded=True))
        model, ids, ours = block.native, torch.tensor(IDS), uf.optim.AdamW(1e-3)
        native = lambda params: torch.optim.AdamW(params, 1e-3)  # noqa: E731
        trainer = uf.Trainer(block, loss="model", optimizer=native if how == "native" else ours)
        optimizer = ours.build(block)

        def backward(model=model, ids=ids):
            model.zero_grad()
            model(ids, labels=ids).loss.backward()

        for _ in range(30):
            if how in ("trainer", "native"):
                trainer.step(TEXT)
            else:
                optimizer.step(backward if how == "closure" else backward())
        ends.append(np.array([p.numpy() for p in block.parameters(uf.kind("norm"))]))
    assert ends[1].dtype.name == "bfloat16" and (ends[1] != 1).mean() > 0.9
    assert np.median(abs(ends[1] - ends[0])) < 2**-8 < np.median(abs(ends[0] - 1)) / 4


def own_step(block, optimizer):
    """A step of SGD on the sum of the table, in the engine's own loop."""
    built, model = optimizer.build(block), block.native
    if block.engine == "jax":
        from flax import nnx

        built = nnx.Optimizer(model, built, wrt=nnx.Param)

    def step():
        if block.engine == "torch":
            built.zero_grad(), model.embed.weight.sum().backward(), built.step()
        elif block.engine == "jax":
            built.update(model, nnx.grad(lambda m: m.embed.weight[...].sum())(model))
        else:
            from mxnet import autograd

            with autograd.record():
                total = model.embed.weight.data().sum()
            total.backward(), built.step(1)

    return step


def natives(engine):
    if engine == "torch":
        return lambda params: need_torch().optim.SGD(params, 1e-4)
    if engine == "jax":
        return pytest.importorskip("optax").sgd(1e-4)
    from mxnet import gluon

    return lambda params: gluon.Trainer(params, "sgd", {"learning_rate": 1e-4})


@pytest.mark.parametrize("how", ["trainer", "native", "built"])
@pytest.mark.parametrize("rows", [None, [1]])
def test_updates_too_small_for_the_type_add_up_and_a_write_is_seen(uf_engine, how, rows):
    block, ours = table(uf_engine), uf.optim.SGD(1e-4)
    weight = block["embed.weight"].freeze().unfreeze(rows=rows)
    optimizer = natives(uf_engine) if how == "native" else ours
    trainer = uf.Trainer(block, loss=lambda out, y: out.sum(), optimizer=optimizer)
    step = own_step(block, ours) if how == "built" else lambda: trainer.step(np.arange(4), None)
    for start in (1, 0.75):  # a float16 next to those is 4.9e-4 away
        weight.assign(np.full((4, 2), start))
        for _ in range(20):
            step()
        expected = np.full((4, 2), start, "float16")
        expected[rows or ...] = start - 20e-4
        assert weight.numpy().tolist() == expected.tolist() and weight.dtype == np.float16


@pytest.mark.parametrize("native", [False, True])
def test_master_copies_are_saved_with_a_run(uf_engine, native, tmp_path):
    def trainer():
        block, optimizer = table(uf_engine), natives(uf_engine) if native else uf.optim.Adam(1e-4)
        return block, uf.Trainer(block, loss=lambda out, y: out.sum(), optimizer=optimizer)

    for _ in range(3):  # two steps alone are rounded away
        block, stopped = trainer()
        if any(tmp_path.iterdir()):
            stopped.restore(tmp_path)
        stopped.step(np.arange(4), None), stopped.step(np.arange(4), None)
        stopped.save(tmp_path)
    assert (block["embed.weight"].numpy() == np.float16(1 - 6e-4)).all()


def test_torchs_load_state_dict_does_not_round_a_master_copy():
    torch, block, file = need_torch(), table("torch"), None
    for _ in range(3):
        optimizer = uf.optim.Adam(1e-4).build(block)
        if file:
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for _ in range(2):
            optimizer.zero_grad(), block.native.embed.weight.sum().backward(), optimizer.step()
        torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert (block["embed.weight"].numpy() == np.float16(1 - 6e-4)).all()


def test_a_new_head_stores_float32_and_sees_its_targets_whole(uf_engine):
    spec = nn.Sequential(base=table(uf_engine).freeze(), head=nn.Linear(2, 1))
    block, y = uf.build(spec), np.array([[1999.0], [4003.0]])
    for value in block.parameters("head"):
        value.assign(np.zeros(value.shape))
    seen = []
    named = uf.Trainer(block, loss="mse", optimizer=uf.optim.SGD(0.0))
    custom = uf.Trainer(block, loss=lambda out, y: seen.append(y) or (out - y) ** 2)
    for trainer in (named, custom):
        assert float(trainer.step(np.arange(2), y)) == pytest.approx((y**2).mean(), rel=1e-6)
    assert [p.dtype.name for p in block.parameters()] == ["float16", "float32", "float32"]
    assert block["head.bias"].numpy() > 0 and seen[0].dtype not in (np.float16, "float16")


def test_a_loss_of_torchs_that_takes_one_type_gets_float32():
    torch = need_torch()
    block = uf.wrap(torch.nn.Linear(5, 1).bfloat16())
    trainer = uf.Trainer(block, loss=torch.nn.functional.huber_loss)
    assert float(trainer.step(X * 0, np.full((8, 1), 1999.0))) == pytest.approx(1998.5, abs=0.5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("sort", ["adapter", "first", "embedding", "native", "own adapter"])
def test_replace_casts_no_value_of_the_model_or_of_the_user(dtype, sort):
    torch = need_torch()
    layers, narrow = torch.nn, dtype == "bfloat16"
    first = layers.Embedding(3, 6) if sort == "embedding" else layers.Linear(5, 6)
    model = layers.Sequential(first, layers.LayerNorm(6), layers.Linear(6, 3))
    model.to(getattr(torch, dtype))[1].to(torch.float32 if narrow else None).weight.data += 1e-4
    block = uf.wrap(model, was_loaded=True)
    bottleneck = nn.Sequential(nn.Linear(6, 2), nn.GELU(), nn.Linear(2, 6))
    path, new = {
        "adapter": ("1", nn.Sequential(norm=block["1"], adapter=nn.Residual(bottleneck))),
        "first": ("0", nn.Linear(5, 6)),
        "embedding": ("0", nn.Embedding(3, 6)),
        "native": ("0", layers.Linear(5, 6)),
        "own adapter": ("1", layers.Sequential(model[1], layers.Linear(6, 6))),
    }[sort]
    held = [(tensor, tensor.clone()) for tensor in model.parameters()]
    x = Y if sort == "embedding" else X
    with uf.audit(block, fail_on=("moved", "stuck")):
        uf.Trainer(block.replace(path, new)).step(x, Y)
    assert all(now.dtype == old.dtype and torch.equal(now, old) for now, old in held)
    stays = narrow or sort in ("native", "own adapter")
    types = {p.dtype.name for p in block.parameters() if p.trainable}
    assert types == {"float32" if stays else dtype} and block.predict(x).dtype.name == dtype


@pytest.mark.parametrize("sort", ["nnx", "equinox"])
def test_jax_adapters_store_float32_and_return_the_bases_type(sort):
    jax, nnx = pytest.importorskip("jax"), pytest.importorskip("flax.nnx")
    if sort == "nnx":
        layers = [nnx.Linear(5, 5, param_dtype="bfloat16", rngs=nnx.Rngs(n)) for n in range(3)]
        block = uf.wrap(nnx.Sequential(*layers), was_loaded=True)
    else:
        layers = pytest.importorskip("equinox").nn
        each = [layers.Linear(5, 5, dtype="bfloat16", key=jax.random.key(n)) for n in range(3)]
        block = uf.wrap(layers.Sequential(each), was_loaded=True)
    recipes.lora(block, "layers.0").replace("layers.1", nn.Residual(nn.Linear(5, 5)))
    block.replace("layers.2", nn.Linear(5, 3))
    x, before = X.astype("bfloat16"), values(block)
    uf.Trainer(block).fit((x, Y), epochs=2)
    assert {block[path].dtype.name for path in changed(block, before)} == {"float32"}
    assert len(changed(block, before)) == 6 and block.predict(x).dtype.name == "bfloat16"


@pytest.mark.parametrize("cache", ["off", "auto"])
def test_jax_in_bfloat16_keeps_buffers_and_multiplies_in_bfloat16_after_them(cache):
    jnp, nnx = pytest.importorskip("jax.numpy"), pytest.importorskip("flax.nnx")

    class Net(nnx.Module):
        def __init__(self):
            self.buffer = nnx.Variable(jnp.float32(0.1))
            self.a, self.b, self.c = (nnx.Param(jnp.ones((1, 1))) for _ in range(3))

        def __call__(self, x):
            seen.append((h := x @ self.a[...]).dtype.name)
            return (h * self.buffer[...]) @ self.b[...] @ self.c[...]

    seen, x = [], np.ones((2, 1), "float32")
    block = uf.wrap(Net()).freeze("a", "b", *["buffer"] * (cache == "auto"))
    trainer = uf.Trainer(block, loss="mse", precision="bfloat16", cache=cache)
    [epoch] = trainer.fit((x, 0 * x))
    assert block["buffer"].numpy() == np.float32(0.1) and seen[-1] == "bfloat16"
    assert epoch["loss"] == pytest.approx(float(ml_dtypes.bfloat16(0.1)) ** 2, rel=1e-6)


def test_jax_sees_a_cast_between_steps():
    jax, nnx = pytest.importorskip("jax"), pytest.importorskip("flax.nnx")
    block = uf.build(uf.nn.Linear(2, 2), engine="jax")
    trainer = uf.Trainer(block)
    for _ in range(3):
        trainer.step(np.eye(2, dtype="f"), np.arange(2))
    assert trainer._train_state.current_work() is not None
    nnx.update(block.native, jax.tree.map(lambda x: x.astype("bfloat16"), nnx.state(block.native)))
    assert trainer._train_state.current_work() is None


def test_jax_in_bfloat16_rounds_no_input_that_is_an_index():
    jnp = pytest.importorskip("jax.numpy")
    block = uf.wrap({"rows": jnp.zeros(1000)}, forward=lambda tree, x: tree["rows"][x.astype(int)])
    trainer = uf.Trainer(block, loss="mse", precision="bfloat16")
    trainer.step(np.array([301, 777, 999], "float32"), np.ones(3))
    assert np.flatnonzero(block["rows"].numpy()).tolist() == [301, 777, 999]
