"""`uf.nn.Module`: one piece of code on every engine, with everything else that a model can do."""

import copy
import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, values, vectors
from support.methods import need_mxnet, need_torch
from unifreeze import nn, ops

IDS = np.random.default_rng(0).integers(0, 11, (12, 5))
TEXT = {"input_ids": IDS, "labels": IDS}
X, Y = vectors()
ANGLES = np.arange(8)[:, None] * [1, 0.1]


class Layer(nn.Module):
    def __init__(self, table):
        self.norm, self.maps = nn.RMSNorm(8), {name: nn.Linear(8, 8, bias=False) for name in "qkv"}
        self.mix = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
        self.angles, self.heads = table, 2

    def turned(self, x):
        x = ops.permute_dims(ops.reshape(x, (*x.shape[:2], self.heads, -1)), (0, 2, 1, 3))
        angles, first, second = self.angles[: x.shape[2]], x[..., :2], x[..., 2:]
        cos, sin = ops.cos(angles), ops.sin(angles)
        return ops.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def forward(self, x, gain=1.0):
        q, k, v = (self.turned(self.maps[name](self.norm(x))) for name in "qkv")
        mixed = ops.permute_dims(ops.attention(q, k, v, causal=True), (0, 2, 1, 3))
        return x + gain * self.mix(ops.reshape(mixed, x.shape))


class Decoder(nn.Module):
    """Ties, a buffer, a scalar, lists, dicts, helper methods and rotary positions."""

    def __init__(self):
        table = nn.Weight(ANGLES.shape, ANGLES, constant=True)
        self.embed, self.layers = nn.Embedding(11, 8), [Layer(table) for _ in range(2)]
        self.temperature = nn.Weight((), 0.5)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for number, layer in enumerate(self.layers):
            x = layer(x, gain=1 / (1 + number))
        return {"logits": x @ self.embed.weight.T * self.temperature, "last": x[:, -1]}


def in_plain_torch(held, ids):
    torch = need_torch()
    F, x = torch.nn.functional, held["embed.weight"][ids]
    turn = torch.polar(torch.ones(5, 2), torch.tensor(ANGLES[:5], dtype=torch.float32))
    for number in range(2):
        own = {path[9:]: t for path, t in held.items() if path.startswith(f"layers.{number}.")}
        normed, parts = F.rms_norm(x, (8,), own["norm.weight"]), []
        for name in "qkv":
            heads = (normed @ own[f"maps.{name}.weight"].T).view(-1, 5, 2, 4).transpose(1, 2)
            turned = torch.complex(*heads.chunk(2, -1)) * turn
            parts.append(torch.cat([turned.real, turned.imag], -1))
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.silu(F.linear(mixed, own["mix.0.weight"], own["mix.0.bias"])) / (1 + number)
    return x @ held["embed.weight"].T * held["temperature"]


def test_a_decoder_trains_as_plain_torch_does(uf_engine):
    torch, block = need_torch(), uf.build(Decoder(), engine=uf_engine)
    assert block["layers.0.angles"].aliases == ("layers.1.angles",)
    assert block["layers.0.angles"].frozen and block["layers.0.angles"].role == "buffer"
    assert block["temperature"].shape == () and block["layers.1.norm.weight"].role == "norm_weight"
    held = {p.path: torch.tensor(p.numpy(), requires_grad=True) for p in block.parameters()}
    ids, optimizer = torch.tensor(IDS), torch.optim.SGD(held.values(), 0.1)
    trainer = uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.SGD(0.1))
    for _ in range(3):
        optimizer.zero_grad()
        logits = in_plain_torch(held, ids)
        np.testing.assert_allclose(block.predict(IDS)["logits"], logits.detach(), atol=1e-4)
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        loss.backward(), optimizer.step()
        assert float(trainer.step(TEXT)) == pytest.approx(loss.item(), abs=1e-5)
    assert_close(values(block), {path: t.detach().numpy() for path, t in held.items()}, 1e-5)
    assert np.isfinite(float(trainer.step({"input_ids": IDS[:3, :4], "labels": IDS[:3, :4]})))
    assert trainer.evaluate(TEXT)["accuracy"] > 0


def test_it_takes_lora_the_cache_a_summary_and_checkpoints(uf_engine, tmp_path):
    def make(**options):
        block = uf.build(Decoder(), engine=uf_engine, seed=1)
        block.load_weights(tmp_path / "base")
        uf.recipes.lora(block, "layers.1.maps.[qv]", rank=2)
        return block, uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.SGD(0.1), **options)

    uf.build(Decoder(), engine=uf.engines()[0]).save(tmp_path / "base")
    with pytest.raises(uf.CheckpointError, match="load_weights"):
        uf.load(tmp_path / "base", engine=uf_engine)
    assert b"Decoder" not in (tmp_path / "base").read_bytes()
    (block, cached), (plain, uncached) = make(cache=(cache := uf.Cache())), make(cache="off")
    with uf.audit(block, fail_on=("moved", "stuck")):
        for trainer in (cached, uncached):
            trainer.fit(TEXT, epochs=3, batch_size=6)
    assert_close(values(block), values(plain), 1e-5)
    assert cache.hits >= 24 and "Decoder" in str(block.summary())
    block.save(tmp_path / "delta", delta=True)
    (other := make()[0]).load_weights(tmp_path / "delta")
    expected = block.predict(IDS)["logits"]
    for twin in (copy.deepcopy(other), pickle.loads(pickle.dumps(other)), uf.recipes.merge(other)):
        np.testing.assert_allclose(twin.predict(IDS)["logits"], expected, atol=1e-4)


class Gated(nn.Module):
    def __init__(self, width, classes):
        self.gate, self.out = nn.Linear(width, width), nn.Linear(width, classes)
        self.scale = nn.Weight((width,), init="normal", std=1)

    def forward(self, x):
        return self.out(x * ops.sigmoid(self.gate(x)) * self.scale)


@pytest.mark.parametrize("sort", ["torch-module", "jax-nnx", "jax-equinox", "mxnet-hybrid"])
def test_it_replaces_a_layer_of_a_wrapped_model_and_trains_in_its_loop(sort, request):
    from support.natives import Flavour
    from unifreeze.testing._fixtures import need_engine

    need_engine(sort.partition("-")[0], request.config)
    flavour = Flavour(sort)
    block = flavour.wrap(was_loaded=True).replace("head", Gated(6, 3))
    for how in ("trainer", "built"):
        before = values(block)
        flavour.stepper(block, how)(2)
        assert changed(block, before) == flavour.paths(block, "head") >= {"head.scale"}


def test_a_seed_decides_new_layers_and_adapters(uf_engine):
    def drawn(seed):
        block = uf.build(nn.Sequential(a=nn.Linear(5, 5), b=nn.Identity()), engine=uf_engine)
        return uf.recipes.lora(block.replace("b", Gated(5, 2), seed=seed), "a", seed=seed)

    assert not changed(drawn(1), values(drawn(1)))
    assert changed(drawn(2), values(drawn(1))) >= {"a.lora_A.weight", "b.scale", "b.out.bias"}


def test_images_reach_its_code_as_nchw(uf_engine):
    class Channels(nn.Module):
        def __init__(self):
            self.conv, self.act = nn.Conv2d(3, 4, 1), nn.Sigmoid()

        def forward(self, x):
            return ops.mean(self.act(self.conv(x))[:, 1:], axis=(2, 3))

    block, x = uf.build(Channels(), engine=uf_engine), np.ones((2, 3, 5, 6), "float32")
    expected = ops.sigmoid(block["conv.weight"].numpy().sum((1, 2, 3)) + block["conv.bias"].numpy())
    np.testing.assert_allclose(block.predict(x), [expected[1:]] * 2, atol=1e-6)


def module(forward, **attributes):
    made = type("Odd", (nn.Module,), {"forward": forward})()
    vars(made).update(attributes)
    return made


@pytest.mark.parametrize(
    "spec, message",
    [
        (nn.Module(), "has no forward"),
        (module(lambda self, x: x, table=np.ones(2)), "Odd.table is a NumPy array"),
        (module(lambda self, x: x, parts=[nn.ReLU(), None]), "mixes layers with other things"),
        (module(lambda self, x: setattr(self, "seen", x)), 'forward sets "seen"'),
        (module(lambda self, x: nn.ReLU()(x)), "ReLU is a spec"),
    ],
)
def test_what_would_be_lost_or_differ_is_refused(uf_engine, spec, message):
    with pytest.raises(uf.UnifreezeError, match=message):
        uf.build(spec, engine=uf_engine).predict(X)


def test_a_native_layer_as_a_setting_and_json_are_refused():
    with pytest.raises(uf.EngineError, match=r"Odd\.own holds one of torch's own layers"):
        uf.build(module(lambda self, x: x, own=[need_torch().nn.Linear(2, 2)]), engine="torch")
    with pytest.raises(uf.UnifreezeError, match="Gated is a Module"):
        nn.Sequential(Gated(2, 2)).to_dict()
    with pytest.raises(uf.UnifreezeError, match="an array of that shape"):
        nn.Weight((2, 2), np.ones(3))


def test_a_token_out_of_range_is_refused(uf_engine):
    with pytest.raises(uf.DataError, match="index 11 is out of range"):
        uf.build(Decoder(), engine=uf_engine).predict(IDS + 1)


def test_on_mxnet_a_branch_on_data_runs_eagerly_and_a_foreign_trace_has_no_shapes():
    mx = need_mxnet()
    branching = module(lambda self, x: self.a(x if ops.sum(x) > 0 else -x), a=nn.Linear(5, 3))
    trainer = uf.Trainer(uf.build(branching, engine="mxnet"), optimizer=uf.optim.SGD(0.0))
    assert float(trainer.step(X, Y)) == float(trainer.step(-X, Y)) and "eagerly" in trainer.plan
    (outer := mx.gluon.nn.HybridSequential()).add(uf.build(Decoder(), engine="mxnet").native)
    outer.hybridize()
    with pytest.raises(uf.EngineError, match="needs an array's shape"):
        outer(mx.nd.array(IDS))


def test_one_spec_in_two_places_and_a_bound_method_are_refused():
    class Holder(nn.Module):
        def __init__(self, **members):
            vars(self).update(members)

        def forward(self, x):
            return x

    layer, act = nn.Linear(2, 2), nn.ReLU()
    uf.build(Holder(a=act, b=act, c=layer, d=nn.Linear(2, 2)), engine=uf.engines()[0])
    for members, message in (
        ({"a": layer, "b": layer}, "Holder.a and Holder.b are one spec"),
        ({"a": [Holder(b=layer)] * 2}, "Holder.a.0.b and Holder.a.1.b"),
        ({"a": Holder().forward}, "bound method"),
    ):
        with pytest.raises(uf.UnifreezeError, match=message):
            uf.build(Holder(**members), engine=uf.engines()[0])
    with pytest.raises(uf.UnifreezeError, match="Make a Module for each"):
        nn.Sequential(*[Holder(a=layer, b=nn.Weight(2))] * 2)


class Computing(nn.Module):
    def __init__(self, function):
        self.function, self.a, self.b = function, nn.Linear(5, 3), nn.Linear(5, 3)
        self.power = nn.Weight((1,), 3.0)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("cut", [ops.stop_gradient, lambda x: ops.astype(x > 0, "float32")])
def test_a_layer_that_no_gradient_reaches_does_not_decay(uf_engine, cut):
    block = uf.build(Computing(lambda m, x: m.a(x) - cut(m.b(x))), engine=uf_engine)
    before = values(block)
    uf.Trainer(block, optimizer=uf.optim.AdamW(0.1, weight_decay=0.5)).step(X, Y)
    assert set(changed(block, before)) == {"a.weight", "a.bias"}


def test_an_exponent_trains_over_a_base_of_zero(uf_engine):
    block = uf.build(Computing(lambda m, x: ops.relu(x) ** m.power), engine=uf_engine)
    uf.Trainer(block, loss=lambda out, y: ops.sum(out), optimizer=uf.optim.SGD(1.0)).step(X, Y)
    slope = (X[X > 0] ** 3 * np.log(X[X > 0])).sum()
    np.testing.assert_allclose(block["power"].numpy(), 3 - slope, rtol=1e-5)


@pytest.mark.parametrize("take", [ops.take, lambda x, at, axis: ops.take_along_axis(x, at[None])])
def test_an_index_out_of_range_gives_no_number(uf_engine, take):
    spec = Computing(lambda m, x: take(x, ops.arange(2, like=x) + 4, axis=1))
    block = uf.build(spec, engine=uf_engine)
    if uf_engine == "torch":
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            block.predict(X)
    else:
        np.testing.assert_array_equal(block.predict(X), np.c_[X[:, 4], X[:, 0] * np.nan])


def test_attention_broadcasts_one_head_of_keys(uf_engine):
    def mixed(m, x):
        return ops.attention(x, x[:, :1], x[:, 1:], causal=True)

    x = np.random.default_rng(0).normal(size=(2, 2, 3, 4)).astype("float32")
    outputs = uf.build(Computing(mixed), engine=uf_engine).predict(x)
    np.testing.assert_allclose(outputs, mixed(None, x), atol=1e-5)


class Thrice(nn.Module):
    """Its graph holds the calls of its norm in another order than its code does."""

    def __init__(self):
        self.norm, self.head = nn.BatchNorm1d(5), nn.Linear(5, 3)

    def forward(self, x):
        first = self.norm(x)
        second = self.norm(3 * x + 1)
        few = self.norm(x[:3] - 2)
        return self.head(ops.mean(few * few * few, axis=0) + second * first)


@pytest.mark.parametrize("rows", [None, [1]])
@pytest.mark.parametrize("way", ["step", "fit"])
def test_on_mxnet_a_norm_that_is_called_several_times_moves_as_on_torch(way, rows):
    def trained(engine):
        block = uf.build(Thrice(), engine=engine).freeze("head.bias")
        if rows:
            block.freeze("norm", rows=rows)
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1))
        if way == "fit":
            trainer.fit((X, Y), epochs=2, batch_size=8, validation=(X, Y))
        else:
            trainer.step(X, Y)
            trainer.step(X[:6], Y[:6])
        return values(block) | trainer.evaluate((X, Y), batch_size=8)

    need_torch()
    need_mxnet()
    assert_close(trained("mxnet"), trained("torch"), 1e-4)


class Factors(nn.Module):
    def __init__(self, start, function):
        self.w, self.function = nn.Weight((3,), np.array(start, "float32")), function

    def forward(self, x):
        return self.function(x * self.w)


@pytest.mark.parametrize(
    ("start", "function", "gradient"),
    [
        ([0, 2, 3], lambda h: ops.prod(h, axis=-1), [6, 0, 0]),
        ([0, 0, 3], lambda h: ops.prod(h, axis=-1), [0, 0, 0]),
        ([0, 2, 3], lambda h: h**0 + h, [1, 1, 1]),
        ([0, 2, 3], lambda h: ops.pow(h, ops.full_like(h, 0)) + h, [1, 1, 1]),
    ],
)
def test_a_zero_in_a_product_or_a_power_has_its_gradient(uf_engine, start, function, gradient):
    block = uf.build(Factors(start, function), engine=uf_engine)
    trainer = uf.Trainer(block, loss=lambda out, y: ops.sum(out), optimizer=uf.optim.SGD(1.0))
    trainer.step(np.ones((1, 3), "float32"), np.zeros(1, "float32"))
    np.testing.assert_allclose(start - block["w"].numpy(), gradient, atol=1e-6)


def test_a_loss_weighs_a_stack_of_scalars(uf_engine):
    def loss(out, y):
        terms = ops.stack([ops.mean(out * out), 2 * ops.mean(out) - ops.max(out), -ops.sum(out)])
        return ops.sum(ops.multiply(terms, np.array([1, 0.1, 0.01], "float32")))

    block, (x, y) = uf.build(nn.Linear(5, 3), engine=uf_engine), vectors()
    expected = loss(block.predict(x), y)
    assert float(uf.Trainer(block, loss=loss).step(x, y)) == pytest.approx(expected, rel=1e-5)


class Reaching(nn.Module):
    def __init__(self, body, layers):
        self.body, self.layers = body, layers

    def forward(self, x):
        layers = self.layers(self.body)
        assert layers[1] and not len(layers[1]) and len(layers) == 3
        looped = x
        for layer in layers:
            looped = layer(looped)
        (middle,) = layers[1:2]
        sliced = layers[1:](layers[:0](layers[:1](x)))
        return looped, layers[-1](middle(layers[0](x))), sliced, self.body(x)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_blocks_children_are_reached_by_position_and_in_a_loop(uf_engine, wrapped):
    body = uf.build(
        nn.Sequential(z=nn.Linear(5, 4), y=nn.Tanh(), a=nn.Linear(4, 2)), engine=uf_engine
    )
    parts = [child.native for child in body.children().values()]
    if wrapped and uf_engine == "torch":
        body = uf.wrap(need_torch().nn.Sequential(*parts))
    elif wrapped and uf_engine == "jax":
        body = uf.wrap(pytest.importorskip("flax.nnx").Sequential(*parts))
    elif wrapped:
        (native := need_mxnet().gluon.nn.HybridSequential()).add(*parts)
        body = uf.wrap(native)
    in_list = wrapped and uf_engine == "jax"
    block = uf.build(Reaching(body, lambda body: body["layers"] if in_list else body))
    np.testing.assert_allclose(block.predict(X), [body.predict(X)] * 4, atol=1e-6)
    with pytest.raises(IndexError, match=r'"body" has \d layers, and no \[7\]'):
        uf.build(Reaching(body, lambda body: body[7])).predict(X)


def test_a_weight_that_is_added_last_gets_its_gradient_from_a_loss_of_ones_own(uf_engine):
    spec = module(lambda self, x: 2 * x + self.shift, shift=nn.Weight(X.shape))
    block = uf.build(spec, engine=uf_engine)
    uf.Trainer(block, loss=lambda out, y: ops.sum(out * out), optimizer=uf.optim.SGD(1.0)).step(
        X, Y
    )
    np.testing.assert_allclose(block["shift"].numpy(), -4 * X, rtol=1e-6)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        lambda x: ops.reshape(x, (2, 3, 6, -1)),
        lambda x: ops.reshape(x, (2, 3, 7)),
        lambda x: ops.attention(x, x, x, heads=6),
    ],
)
def test_mxnet_refuses_a_shape_of_another_size(code, trains):
    class Misfit(nn.Module):
        def __init__(self):
            self.first = nn.Linear(8, 8)

        def forward(self, x):
            return ops.mean(code(self.first(x)))

    need_mxnet()
    block, x = uf.build(Misfit(), engine="mxnet"), np.ones((2, 3, 8), "float32")
    with pytest.raises(uf.DataError, match=r"\(2, 3, 8\) does not fit the shape"):
        uf.Trainer(block, loss=lambda output, y: output).step(x, x) if trains else block.predict(x)


def test_attention_takes_a_mask_of_one_axis(uf_engine):
    class Attend(nn.Module):
        def forward(self, x, mask):
            return ops.attention(x, x, x, heads=2, mask=mask)

    x, mask = np.random.default_rng(0).normal(size=(2, 3, 4)), np.array([1, 0, 1])
    expected = ops.attention(x, x, x, heads=2, padding=np.stack([mask, mask]))
    got = uf.build(Attend(), engine=uf_engine).predict(x, mask)
    np.testing.assert_allclose(got, expected, atol=1e-5)
