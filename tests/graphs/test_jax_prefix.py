"""On JAX the usual layers are cached, what mixes examples is not, and the cut says why."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
pytest.importorskip("flax")
eqx = pytest.importorskip("equinox")

import jax.numpy as jnp  # noqa: E402
from flax import linen, nnx  # noqa: E402

import unifreeze as uf  # noqa: E402
from support import assert_close, values, vectors  # noqa: E402
from support.families import CONFIGS, inputs  # noqa: E402
from support.stacks import drawn  # noqa: E402
from unifreeze import nn, ops  # noqa: E402
from unifreeze._models._published import Published  # noqa: E402
from unifreeze._models._registry import recognise  # noqa: E402
from unifreeze.backend import Batch, Cause, Stop  # noqa: E402
from unifreeze_jax._arrays import get_raw  # noqa: E402
from unifreeze_jax._prefix._split import JaxSplit  # noqa: E402

KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(0, 9, (4, 4))


class Net(nnx.Module):
    """A frozen `a`, a head, and `code(self, x)` before the head."""

    def __init__(self, code):
        self.a, self.fc = (nnx.Linear(5, n, rngs=nnx.Rngs(0)) for n in (5, 3))
        self.code = code

    def __call__(self, x, *others):
        return self.fc(self.code(self, x, *others))


def custom(code):
    return uf.wrap(Net(code)).freeze("a")


def trained(block, data, epochs=2, **options):
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.5), **options)
    trainer.fit(data, epochs=epochs, batch_size=4)
    return values(block)


class Found(Exception):
    pass


def split_of(block, x, **options):
    """The split that a fit makes, taken before anything is compiled."""

    def interrupt(split, batch):
        raise Found(split)

    size = len(jax.tree.leaves(x)[0])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Found) as found:
        patch.setattr(JaxSplit, "features", interrupt)
        uf.Trainer(block, **options).fit((x, np.zeros(size, int)))
    return found.value.args[0]


def recipe_for(split, x, size):
    x = jax.tree.map(lambda array: array[:size], x)
    batch = Batch((), x, None) if isinstance(x, dict) else Batch((x,), {}, None)
    assert split.serves(batch)
    return split.recipe(batch)


def assert_cached_up_to_the_head(block, x, head, **options):
    """Only the head ends the prefix, and a smaller batch finds the same entries."""
    split = split_of(block, x, **options)
    boundary = split.boundary()
    assert boundary.stop.cause is Cause.TRAINABLE and boundary.stop.name.startswith(head)
    assert boundary.share + boundary.gains[Cause.TRAINABLE] == pytest.approx(1)
    assert recipe_for(split, x, None) == recipe_for(split, x, 2)


# What mixes examples


def group_mean(net, x, group):
    same = (group[:, None] == group[None]).astype("float32")
    return same @ net.a(x) / same.sum(1, keepdims=True)


def segment_sum(net, x, group):
    return jax.ops.segment_sum(net.a(x), group, 4)[group]


def odd_rows_negated(net, x, group):
    return net.a(x).at[1::2].multiply(-1)


def signed_by_numpy(net, x, group):
    return net.a(x) * (-1.0) ** np.arange(len(x))[:, None]


def scaled_by_size(net, x, group):
    return net.a(x) * len(x)


@pytest.mark.parametrize(
    "code", [group_mean, segment_sum, odd_rows_negated, signed_by_numpy, scaled_by_size]
)
def test_what_depends_on_an_examples_company_trains_as_without_the_cache(code):
    """The first batch has no two of a group. Only the size is worth a batch of another shape."""
    x, y = vectors(8)
    group = np.arange(8) % 4
    second = [[0, 4], [1, 5]] if code is scaled_by_size else [[0, 4, 1, 5], [7, 2, 3, 6]]
    batches = [((x[r], group[r]), y[r]) for r in [[0, 1, 2, 3], [4, 5, 6, 7], *second]]
    results = []
    for options in ({"cache": "off"}, {}):
        trainer = uf.Trainer(block := custom(code), optimizer=uf.optim.SGD(0.1), **options)
        trainer.fit(batches)
        results.append(values(block))
    assert_close(*results, 1e-6)


def test_batches_of_every_size_hit_and_a_nan_stays_in_its_example():
    def code(net, x):  # five examples are as many as each has numbers
        rows = (x[:, None] * x[:, :, None]).reshape(-1, 5)
        return net.a(rows).reshape(-1, 5, 5).max(1) + jnp.zeros_like(x)

    (x, y), cache, block = vectors(5), uf.Cache(), custom(code)
    x[2, 0] = np.nan
    trainer = uf.Trainer(block, cache=cache)
    trainer.step(*vectors(5, seed=1))
    cache.clear()
    assert np.isnan(trainer.evaluate((x, y))["loss"])
    for rows in [4, 0, 3], [1]:
        logs = jax.nn.log_softmax(block.native(x[rows]))
        expected = -np.asarray(logs)[np.arange(len(rows)), y[rows]].mean()
        assert trainer.evaluate((x[rows], y[rows]))["loss"] == pytest.approx(expected, rel=1e-5)
    assert (cache.hits, cache.misses) == (4, 5)


def test_an_input_that_the_batch_shares_may_reach_past_the_prefix():
    def code(net, x, scale):
        return net.a(x * scale[0]) * (net.fc.kernel @ scale)

    (x, y), cache = vectors(4), uf.Cache()
    blocks = custom(code), custom(code)
    for block, given in zip(blocks, ("off", cache), strict=True):
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=given)
        for scale in (1, 2, 1):
            trainer.step((x, np.float32([scale, 1, 2])), y)
    assert_close(*map(values, blocks), 1e-6)
    assert (cache.hits, cache.misses) == (4, 8)


class Centred(nnx.Module):
    """A loaded body and a new head, under a module that holds a buffer of its own."""

    def __init__(self, mean, writes=False):
        self.mean, self.writes, self.deterministic = mean, writes, False
        self.body, self.head = (nnx.Linear(5, n, rngs=nnx.Rngs(0)) for n in (5, 3))

    def __call__(self, x):
        h = self.body(x) - self.mean[...]
        if self.writes and not self.deterministic:
            self.mean[...] = self.mean[...] + 0.1
        return self.head(h)


def centred(mean, writes=False):
    return uf.wrap(Centred(mean, writes), was_loaded=True, new="head")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_free_buffer_that_the_call_does_not_write_stays_in_the_prefix(precision):
    block = centred(nnx.Variable(jnp.ones(5)))
    assert_cached_up_to_the_head(block, vectors(4)[0], "head", precision=precision)
    mean = get_raw(block.native.mean)
    trained(block, vectors(8), 3, cache=(cache := uf.Cache()), precision=precision)
    assert (cache.hits, cache.misses) == (16, 8) and get_raw(block.native.mean) is mean


@pytest.mark.parametrize("hold", [nnx.Variable, np.array])
def test_a_write_to_a_free_buffer_by_other_code_is_a_miss(hold):
    (x, y), cache = vectors(4), uf.Cache()
    blocks = [centred(hold(jnp.ones(5))) for _ in range(2)]
    for block, given in zip(blocks, ("off", cache), strict=True):
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=given)
        for step in range(4):
            if step == 2:
                block.native.mean[...] = jnp.full(5, 3.0)
            trainer.step(x, y)
    assert_close(*map(values, blocks), 1e-6)
    assert (cache.hits, cache.misses) == (8, 8)


def test_a_free_buffer_that_training_writes_ends_the_prefix_of_evaluation_too():
    cache, losses = uf.Cache(), []
    for given in ("off", cache):
        block = centred(nnx.Variable(jnp.ones(5)), writes=True)
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=given)
        trainer.fit(vectors(4), epochs=3, batch_size=4, validation=vectors(4, seed=1))
        losses.append(trainer.evaluate(vectors(4, seed=1))["loss"])
        np.testing.assert_allclose(block["mean"].numpy(), 1.3, 1e-6)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and cache.misses == 8


def test_a_callback_in_the_frozen_layers_runs_at_every_step():
    seen = []

    def code(net, x):
        jax.debug.callback(lambda h: seen.append(len(h)), h := net.a(x))
        return h

    trained(custom(code), vectors(8), cache=(cache := uf.Cache()))
    jax.effects_barrier()
    assert seen == [4] * 4 and cache.hits == 8


def test_the_precision_of_products_is_in_the_recipe_and_a_change_traces_anew():
    def code(net, x):
        seen.append(jax.config.jax_default_matmul_precision)
        return net.a(x)

    seen, x = [], vectors(4)[0]
    split = split_of(custom(code), x)
    usual = recipe_for(split, x, 4)
    with jax.default_matmul_precision("bfloat16"):
        assert recipe_for(split, x, 4) != usual
    assert seen == [None, "bfloat16"] and recipe_for(split, x, 4) == usual
    assert recipe_for(split_of(custom(code), x, precision="bfloat16"), x, 4) != usual


# Where the prefix ends


@pytest.mark.parametrize(
    ("between", "stop"),
    [
        (lambda h: h - h.mean(0), Stop(Cause.MIXING, "reduce_sum")),
        (jax.lax.bessel_i0e, Stop(Cause.UNKNOWN, "bessel_i0e")),
        (lambda h: jax.pure_callback(np.sin, jax.typeof(h), h), Stop(Cause.READ, "pure_callback")),
    ],
)
def test_the_boundary_names_an_operation_and_counts_the_work_around_it(between, stop):
    def code(net, x):
        return jax.lax.scan(lambda h, _: (net.a(h), None), between(net.a(x)), length=3)[0]

    boundary = split_of(custom(code), vectors(4)[0]).boundary()
    assert (boundary.stop, boundary.after) == (stop, "a")
    assert boundary.share == pytest.approx(25 / (4 * 25 + 15))
    assert boundary.gains[stop.cause] == pytest.approx(3 * 25 / (4 * 25 + 15))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    ("layer", "stop"),
    [
        (nn.Dropout(0.5), Stop(Cause.DROPOUT)),
        (nn.BatchNorm1d(2, affine=False), Stop(Cause.MOVING_NORM, layer="between")),
    ],
)
def test_the_boundary_says_what_dropout_and_moving_norms_cost(layer, stop, size):
    layers = {"a": nn.Linear(5, 5), "between": layer, "b": nn.Linear(5, 5), "flat": nn.Flatten()}
    block = uf.build(nn.Sequential(**layers, fc=nn.Linear(10, 3)), engine="jax").freeze("a", "b")
    boundary = split_of(block, np.ones((size, 2, 5), "float32")).boundary()
    assert boundary.stop == stop
    assert boundary.share == boundary.gains[stop.cause] == pytest.approx(50 / 130)


# The usual models


@pytest.mark.parametrize("family", sorted(CONFIGS.keys() - {"xlm-roberta", "qwen2"}))
def test_a_stock_family_is_cached(family):
    x = inputs(family)
    config = CONFIGS[family] | {"model_type": family, "depths": [1, 1]}
    config |= {"num_hidden_layers": 1, "n_layer": 1, "n_layers": 1, "classifier_dropout": 0.0}
    task = "image" if "pixel_values" in x else "sequence"
    model = recognise(family, Published(config, {}, task, 3))
    block = uf.build(model.spec, engine="jax").freeze()
    last = list(block.parameters())[-1].path
    assert_cached_up_to_the_head(block.unfreeze(last), x, last, frozen_dropout=False)


def test_a_base_of_16_bits_under_float32_layers_is_cached():
    from unifreeze_jax._widened import widened_product

    block = custom(lambda net, x: widened_product(x, net.a.kernel[...].astype("bfloat16")))
    assert_cached_up_to_the_head(block, vectors(4)[0], "fc")


class Operations(nn.Module):
    def __init__(self):
        self.embed, self.norm = nn.Embedding(9, 4, 0), nn.RMSNorm(4)
        self.image = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.SiLU(),
            nn.MaxPool2d(2, 1),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
        )

    def forward(self, ids):
        x = self.norm(self.embed(ids)) + ops.one_hot(ids % 4, 4)
        x = ops.attention(*[x[:, None]] * 3, padding=ids > 0, causal=True)[:, 0]
        x = ops.tril(ops.flip(ops.cumulative_sum(ops.log_softmax(x), axis=1), axis=2))
        x = ops.take_along_axis(x, ops.argmax(x, axis=1, keepdims=True), axis=1) * ops.gelu(x)
        x = ops.repeat(ops.take(x, ops.arange(2, like=ids), axis=1), 2, axis=1)
        x = ops.where(ops.any(ops.isnan(x), axis=1, keepdims=True), ops.ones_like(x), x)
        x = ops.stack([ops.std(x, axis=1), ops.prod(x, axis=2), *[ops.min(x, axis=1)] * 2], axis=1)
        return self.image(ops.expand_dims(ops.clip(x % 2, 0.0, 1.0), axis=1))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_librarys_layers_and_operations_are_cached(precision):
    block = uf.build(nn.Sequential(body=Operations(), fc=nn.Linear(16, 3)), engine="jax")
    assert_cached_up_to_the_head(block.freeze("body"), IDS, "fc", precision=precision)


class NnxLayers(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(9, 4, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, decode=False, rngs=rngs)
        self.chain = nnx.Sequential(
            nnx.Conv(4, 4, 3, padding="CIRCULAR", rngs=rngs),
            nnx.ConvTranspose(4, 4, 2, 2, rngs=rngs),
            lambda x: nnx.max_pool(x, (2,)) + nnx.avg_pool(x, (2,)),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.GroupNorm(4, 2, rngs=rngs),
            nnx.LayerNorm(4, rngs=rngs),
            nnx.RMSNorm(4, rngs=rngs),
            nnx.Einsum("btd,de->bte", (4, 4), (4,), rngs=rngs),
            lambda x: nnx.gelu(nnx.elu(nnx.softplus(nnx.leaky_relu(nnx.hard_swish(x))))),
            nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs)),
            nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs), reverse=True, keep_order=True),
        )

        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def stack(rngs):
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.stack = stack(rngs)
        self.fc = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, ids):
        x = self.attention(self.embed(ids), mask=nnx.make_causal_mask(ids))
        x = jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[:, :, 0]
        x = nnx.remat(lambda chain, x: chain(x))(self.chain, x)
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.stack)
        return self.fc(x.mean(1))


class LinenLayer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return linen.Dropout(0.1, deterministic=False)(linen.Dense(4)(x)), None


class LinenLayers(linen.Module):
    @linen.compact
    def __call__(self, ids, train=False):
        x = linen.Embed(9, 4)(ids)
        x = linen.MultiHeadAttention(2, dropout_rate=0.1)(x, deterministic=not train)
        x = linen.avg_pool(linen.Conv(4, (3,))(x), (2,), padding="SAME")
        x = linen.GroupNorm(2)(linen.LayerNorm()(linen.BatchNorm(not train)(x)))
        x = linen.RNN(linen.OptimizedLSTMCell(4))(x, seq_lengths=(ids > 0).sum(1), reverse=True)
        rngs = {"params": True, "dropout": True}
        stack = linen.scan(linen.remat(LinenLayer), {"params": 0}, split_rngs=rngs, length=2)
        return linen.Dense(3, name="fc")(stack()(x, None)[0][:, 0])


class EquinoxLayers(eqx.Module):
    parts: dict
    fc: eqx.nn.Linear

    def __init__(self):
        self.parts = {
            "embed": eqx.nn.Embedding(9, 4, key=KEY),
            "attention": eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=KEY),
            "conv": eqx.nn.Conv1d(4, 4, 3, padding=1, key=KEY),
            "pools": (eqx.nn.MaxPool1d(2, padding=1), eqx.nn.AvgPool1d(2)),
            "norms": (eqx.nn.GroupNorm(2, 4), eqx.nn.LayerNorm(4)),
            "cell": eqx.nn.GRUCell(4, 4, key=KEY),
            "stack": eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(
                jax.random.split(KEY)
            ),
        }
        self.fc = eqx.nn.Linear(4, 3, key=KEY)

    def __call__(self, ids, key):
        parts = self.parts
        x = jax.vmap(parts["embed"])(ids)
        x = parts["conv"](parts["attention"](x, x, x, key=key))
        x = parts["norms"][0](parts["pools"][1](parts["pools"][0](x)))
        x = jax.lax.scan(lambda h, row: (parts["cell"](row, h), None), jnp.zeros(4), x)[0]
        x = jax.lax.scan(lambda h, layer: (layer(h), None), x, parts["stack"])[0]
        return self.fc(parts["norms"][1](x))


def linen_block(module, x):
    return uf.wrap(drawn(lambda: module.init(KEY, x)), forward=module)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: uf.wrap(drawn(lambda: NnxLayers(nnx.Rngs(0)))), id="nnx"),
        pytest.param(lambda: linen_block(LinenLayers(), IDS), id="linen"),
        pytest.param(lambda: uf.wrap(drawn(EquinoxLayers)), id="equinox"),
    ],
)
def test_the_usual_layers_are_cached(make):
    block, cache = make().freeze().unfreeze("fc"), uf.Cache()
    assert_cached_up_to_the_head(block, IDS, "fc", frozen_dropout=False)
    trained(block, (IDS, np.arange(4) % 3), cache=cache, frozen_dropout=False)
    assert (cache.hits, cache.misses) == (4, 4)


# frozen_dropout=False. A rate of nearly 1 passes only zeros, which shows whether a dropout is on.


def nnx_model(inner, bare, head):
    rngs = nnx.Rngs(0)

    def dropout(rate):
        layer = nnx.Dropout(rate)
        layer.rngs = rngs  # one stream for all
        return layer

    backbone = nnx.Sequential(nnx.Linear(5, 5, rngs=rngs), dropout(inner))
    top = nnx.Sequential(dropout(head), nnx.Linear(5, 3, rngs=rngs))
    return uf.wrap(nnx.Sequential(backbone, dropout(bare), top)).freeze("layers.0")


def built_model(inner, bare, head):
    backbone = nn.Sequential(nn.Linear(5, 5), nn.Dropout(inner))
    top = nn.Sequential(nn.Dropout(head), nn.Linear(5, 3))
    return uf.build(nn.Sequential(backbone, nn.Dropout(bare), top), engine="jax").freeze("0")


def linen_model(inner, bare, head):
    class Top(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.Dense(3)(linen.Dropout(head)(x, not train))

    class Backbone(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.Dropout(inner, deterministic=not train)(linen.Dense(5)(x))

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            x = Backbone(name="backbone")(x, train)
            return Top()(linen.Dropout(bare)(x, deterministic=not train), train)

    return linen_block(Model(), vectors()[0]).freeze("backbone")


def equinox_model(inner, bare, head):
    backbone = eqx.nn.Sequential([eqx.nn.Linear(5, 5, key=KEY), eqx.nn.Dropout(inner)])
    top = eqx.nn.Sequential([eqx.nn.Dropout(head), eqx.nn.Linear(5, 3, key=KEY)])
    return uf.wrap(eqx.nn.Sequential([backbone, eqx.nn.Dropout(bare), top])).freeze("layers.0")


ALL = 1 - 1e-7  # a rate of 1 would draw nothing
MODELS = [nnx_model, built_model, linen_model, equinox_model]


@pytest.mark.parametrize("make", MODELS)
def test_a_new_head_keeps_its_dropout_while_that_of_the_backbone_goes_off(make):
    x = vectors(4)[0]
    split = split_of(block := make(0.5, 0.5, ALL), x, frozen_dropout=False)
    assert split.boundary().stop == Stop(Cause.DROPOUT)
    frozen = {p.numpy().ndim: p.numpy() for p in block.parameters() if not p.trainable}
    matrix = frozen[2] if make in (nnx_model, linen_model) else frozen[2].T
    (features,) = split.features(Batch((x,), {}, None))
    expected = x @ matrix + frozen[1]  # the head's dropout may have scaled the features already
    np.testing.assert_allclose(features / features[0, 0], expected / expected[0, 0], rtol=1e-4)
    before = values(block)
    after = trained(block, vectors(4), frozen_dropout=False)
    assert [before[p].shape for p in before if (before[p] != after[p]).any()] == [(3,)]


@pytest.mark.parametrize("make", MODELS)
def test_dropout_in_and_right_after_a_frozen_backbone_is_off(make):
    split = split_of(make(0.5, 0.5, 0.0), vectors(4)[0], frozen_dropout=False)
    assert split.boundary().stop.cause is Cause.TRAINABLE


def test_frozen_dropout_is_off_where_nothing_after_it_has_a_row_for_each_example():
    class Merged(Net):
        def __call__(self, x):
            return self.fc(self.drop(self.a(x.reshape(-1, 5)))).reshape(len(x), 2, 3).mean(1)

    (x, y), model = vectors(8), Merged(None)
    model.drop = nnx.Dropout(ALL, rngs=nnx.Rngs(0))
    before = values(block := uf.wrap(model).freeze("a"))
    after = trained(block, (x.reshape(4, 2, 5), y[:4]), frozen_dropout=False)
    assert (before["fc.kernel"] != after["fc.kernel"]).all()


def test_an_adapters_dropout_stays_on():
    block = uf.build(nn.Sequential(a=nn.Linear(5, 5), b=nn.Linear(5, 3)), engine="jax")
    before = values(uf.recipes.lora(block.freeze(), "b", rank=2, dropout=ALL))
    assert_close(trained(block, vectors(4), frozen_dropout=False), before, 0)


def test_a_layer_that_is_called_twice_is_off_only_in_the_prefix():
    def twice(net, x):
        return net.drop(net.drop(net.a(x)) * (1 + net.fc.bias[0]))

    block = custom(twice)
    block.native.drop = nnx.Dropout(ALL, rngs=nnx.Rngs(0))
    x, before = vectors(4)[0], values(block)
    split = split_of(block, x, frozen_dropout=False)
    assert split.boundary().stop == Stop(Cause.TRAINABLE, "fc.bias")
    after = trained(block, vectors(4), frozen_dropout=False)
    assert [path for path in before if (before[path] != after[path]).any()] == ["fc.bias"]


def test_switching_a_linen_models_dropout_off_leaves_its_later_norms_moving():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            x = linen.Dropout(ALL, deterministic=not train)(linen.Dense(3, name="a")(x))
            return linen.BatchNorm(not train, momentum=0.0, name="norm")(x)

    (x, y), block = vectors(4), linen_block(Model(), vectors()[0]).freeze("a")
    after = trained(block, (x, y), frozen_dropout=False)
    expected = (x @ after["a.kernel"] + after["a.bias"]).mean(0)
    np.testing.assert_allclose(after["norm.mean"], expected, atol=1e-6)


def test_dropout_is_found_in_bfloat16_too():
    options = {"frozen_dropout": False, "precision": "bfloat16"}
    split = split_of(built_model(0.5, 0.5, 0.0), vectors(4)[0], **options)
    assert split.boundary().stop.cause is Cause.TRAINABLE


def test_a_function_that_draws_by_itself_is_told_that_it_does_not_train():
    def forward(tree, x, train, key):
        h = x @ tree["a"]
        return (h * jax.random.bernoulli(key, 0.5, h.shape) if train else h) @ tree["fc"]

    block = uf.wrap({"a": jnp.ones((5, 5)), "fc": jnp.ones((5, 3))}, forward=forward).freeze("a")
    split = split_of(block, vectors(4)[0], frozen_dropout=False)
    assert split.boundary().stop == Stop(Cause.TRAINABLE, "fc")


def test_layers_that_a_call_stacks_keep_their_dropout_with_a_warning():
    def code(net, x):
        stack = jax.tree.map(lambda *each: jnp.stack(each), net.one, net.two)
        return jax.lax.scan(lambda h, layer: (layer(h), None), net.a(x), stack)[0]

    def layer():
        return nnx.Sequential(nnx.Linear(5, 5, rngs=nnx.Rngs(0)), nnx.Dropout(0.0))

    model = Net(code)
    model.one, model.two = layer(), layer()
    block = uf.wrap(model).freeze("a", "one", "two")
    with pytest.warns(UserWarning, match="keeps its dropout"):
        assert_cached_up_to_the_head(block, vectors(4)[0], "fc", frozen_dropout=False)
