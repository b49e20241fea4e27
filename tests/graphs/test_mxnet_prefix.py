"""On MXNet, whole models are cached as far as they keep examples apart, and no further."""

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, families, values
from support.methods import need_mxnet
from unifreeze import nn, ops
from unifreeze.backend import Cause, Stop

mx = need_mxnet()
gluon, layers = mx.gluon, mx.gluon.nn

from unifreeze_mxnet._prefix._split import MxnetSplit  # noqa: E402

RNG = np.random.default_rng(0)
LABELS = np.arange(9) % 3
# In batches of 4, 4 and 1, so that every other axis is as long as a full batch.
ROWS, TOKENS, IMAGES = (RNG.normal(size=(9, *[4] * rank)).astype("f") for rank in (1, 2, 3))
IDS, LENGTHS = RNG.integers(0, 4, (9, 4)), RNG.integers(1, 5, 9).astype("f")


class Net(gluon.HybridBlock):
    """`code(F, body, *inputs)` comes before a head."""

    def __init__(self, code, body):
        super().__init__()
        self.code, self.body, self.fc = code, body, layers.Dense(3)

    def hybrid_forward(self, F, *inputs):
        return self.fc(self.code(F, self.body, *inputs))


def dense():
    return layers.Dense(4, flatten=False)


def chain(*parts):
    (made := layers.HybridSequential()).add(*parts)
    return made


def called(F, body, *inputs):
    return body(*inputs)


def wrapped(code, body, *inputs):
    """With a frozen body, and the same values every time."""
    net, rng = Net(code, body()), np.random.default_rng(0)
    net.initialize()
    net(*(mx.nd.array(array[:4]) for array in inputs))
    for value in net.collect_params().values():
        drawn = rng.uniform(-0.5, 0.5, value.shape)
        value.set_data(drawn + 1 if value.name.endswith("running_var") else drawn)
    return uf.wrap(net).freeze("body")


@pytest.fixture
def boundaries(monkeypatch):
    """Those of the cuts that were made, whether or not they were used."""
    seen, serves = [], MxnetSplit.serves

    def noting(split, batch):
        served = serves(split, batch)
        seen.append(split.boundary())
        return served

    monkeypatch.setattr(MxnetSplit, "serves", noting)
    return seen


def fitted(block, inputs, cache, epochs=2, **options):
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache, **options)
    trainer.fit((inputs, LABELS), epochs=epochs, batch_size=4)
    return trainer


def compared(make, inputs):
    """The cache of a fit that has given the values of a fit without one."""
    fitted(expected := make(), inputs, "off")
    fitted(block := make(), inputs, cache := uf.Cache())
    assert_close(values(block), values(expected), 1e-5)
    return cache


def assert_all_cached(make, inputs, boundaries):
    cache = compared(make, inputs)
    assert (cache.hits, cache.misses) == (9, 9)
    assert {boundary.stop.cause for boundary in boundaries} == {Cause.TRAINABLE}


def test_a_later_fit_cuts_nothing_again_and_sees_a_write_to_a_frozen_value(caplog):
    def two_fits(cache):
        trainer = fitted(block := wrapped(called, dense, ROWS), ROWS, cache)
        block.native.body.weight.data()[:] *= 2
        caplog.clear()
        trainer.fit((ROWS, LABELS), batch_size=4)
        return values(block)

    caplog.set_level("DEBUG", "unifreeze")
    expected = two_fits("off")
    assert_close(two_fits(cache := uf.Cache()), expected, 1e-5)
    assert (cache.hits, cache.misses) == (9, 18)
    assert "Cutting the model" not in caplog.text


# Buffers that the default for loaded values leaves free


class Centred(gluon.HybridBlock):
    """It has a constant before its body, and after it a centre that moves by `rate` at a call."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.scale = self.params.get_constant("scale", [[1.0, 2, 3, 4]])
        self.centre = self.params.get_constant("centre", [[0.0] * 4])
        self.body = layers.Dense(4, in_units=4)
        self.head = layers.Dense(3, in_units=4)

    def hybrid_forward(self, F, x, scale, centre):
        if self.rate:
            with mx.autograd.pause():
                self.centre.data()[:] += self.rate
        return self.head(F.broadcast_sub(self.body(F.broadcast_mul(x, scale)), centre))


def centred(rate=0, hybridized=False):
    mx.random.seed(0)
    net = Centred(rate)
    net.initialize(mx.init.Xavier())
    net.hybridize(hybridized)
    block = uf.wrap(net, was_loaded=True, new="head")
    assert not block["scale"].frozen
    return block


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_free_constant_is_cached_and_a_write_to_it_is_a_miss(hybridized):
    def two_fits(cache):
        block = centred(hybridized=hybridized)
        trainer = fitted(block, ROWS, cache)
        block.native.scale.data()[:] *= 2
        trainer.fit((ROWS, LABELS), batch_size=4)
        return values(block)

    cache = uf.Cache()
    assert_close(two_fits(cache), two_fits("off"), 1e-5)
    assert (cache.hits, cache.misses) == (9, 18)


def test_a_write_to_a_free_constant_between_steps_is_a_miss():
    def three_steps(cache):
        block = centred(hybridized=True)
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache)
        for factor in (1, 1, 2):
            block.native.scale.data()[:] *= factor
            trainer.step(ROWS, LABELS)
        return values(block)

    cache = uf.Cache()
    assert_close(three_steps(cache), three_steps("off"), 1e-5)
    assert (cache.hits, cache.misses) == (9, 18)


def test_a_buffer_that_the_model_writes_to_ends_the_prefix(boundaries):
    cache = compared(lambda: centred(rate=0.1), ROWS)
    assert boundaries[-1].stop == Stop(Cause.UNFROZEN, "centre")
    assert cache.hits >= 5  # all but the first batch, which came before any write was seen


# Graphs that mix examples


def group_mean(F, body, x, group):
    same = F.broadcast_equal(F.expand_dims(group, 0), F.expand_dims(group, 1))
    return F.broadcast_div(F.dot(same, body(x)), F.sum(same, 1, keepdims=True))


def odd_rows_negated(F, body, x, group):
    sign = 1 - 2 * (F.contrib.arange_like(x, axis=0) % 2)
    return F.broadcast_mul(body(x), F.expand_dims(sign, 1))


def counted_rows(F, body, x, group):
    return body(x) + F.cumsum(F.ones_like(x), axis=0)


def a_row_of_a_value_each(F, body, x, group):
    h = body(x)
    table = body.weight.var() if F is mx.sym else body.weight.data()
    return h + F.slice_like(table, h)


def best_of_the_group(F, body, x, group):
    same = F.broadcast_equal(F.expand_dims(group, 0), F.expand_dims(group, 1))
    return F.max(F.broadcast_mul(F.expand_dims(same, 2), F.expand_dims(body(x), 0)), axis=1)


MIXING = {
    group_mean: "broadcast_equal",
    best_of_the_group: "broadcast_equal",
    odd_rows_negated: "broadcast_mul",
    counted_rows: "elemwise_add",
    a_row_of_a_value_each: "elemwise_add",
    lambda F, body, x, group: F.sort(body(x), axis=-2): "sort",
    lambda F, body, x, group: F.dot(F.dot(h := body(x), h, transpose_b=True), h): "dot",
    lambda F, body, x, group: F.reshape_like(F.transpose(h := body(x)), h) + h: "elemwise_add",
    lambda F, body, x, group: F.take(body(x), group * 0): "take",
    lambda F, body, x, group: F.SequenceReverse(F.expand_dims(body(x), 1)): "SequenceReverse",
}


@pytest.mark.parametrize(("code", "operator"), MIXING.items())
def test_what_mixes_examples_trains_as_in_plain_gluon(code, operator, boundaries):
    # No two examples of the first batch are of one group.
    groups, orders = np.array([0, 1, 2, 3, 0, 0, 1, 1, 2], "f"), [np.arange(9), np.arange(9)[::-1]]
    batches = [rows for order in orders for rows in np.split(order, [4, 8])]
    block, plain = (wrapped(code, dense, ROWS, groups) for _ in range(2))
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1))
    trainer.fit([((ROWS[rows], groups[rows]), LABELS[rows]) for rows in batches])
    optimizer = gluon.Trainer(plain.native.fc.collect_params(), "sgd", {"learning_rate": 0.1})
    for rows in batches:
        x, group, y = (mx.nd.array(array[rows]) for array in (ROWS, groups, LABELS))
        with mx.autograd.record():
            loss = gluon.loss.SoftmaxCELoss()(plain.native(x, group), y)
        loss.backward()
        optimizer.step(len(rows))
    assert_close(values(block), values(plain), 1e-5)
    assert boundaries[0].stop == Stop(Cause.MIXING, operator)
    assert "cached" in trainer.plan


def test_the_size_of_the_batch_as_a_number_keeps_entries_apart():
    class Scaled(nn.Module):
        def __init__(self):
            self.body, self.fc = nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.fc(self.body(x) * len(x))

    def counted(F, body, x):
        return F.broadcast_div(body(x), F.sum(F.ones_like(x), axis=0, keepdims=True))

    for make in (
        lambda: uf.build(Scaled(), engine="mxnet").freeze("body"),
        lambda: wrapped(counted, dense, ROWS),
    ):
        assert 0 < compared(make, ROWS).hits < 9


def test_an_unknown_operator_ends_the_prefix(boundaries):
    def code(F, body, x):
        return F.contrib.quadratic(body(x), a=1)

    assert compared(lambda: wrapped(code, dense, ROWS), ROWS).hits == 9
    assert boundaries[0].stop == Stop(Cause.UNKNOWN, "_contrib_quadratic")
    block = wrapped(lambda F, body, x: body(F.softmax(x, axis=0)), dense, ROWS)
    assert "softmax comes before any frozen layer" in fitted(block, ROWS, "auto").plan


def test_an_input_that_all_examples_share_is_part_of_their_keys():
    def code(F, body, x, shared):
        """The second product lies past the edge, since it reads a value that trains."""
        return F.dot(body[1](body[0](F.dot(x, shared))), shared)

    results, cache = [], uf.Cache()
    for given in ("off", cache):
        block = wrapped(code, lambda: chain(dense(), dense()), ROWS, TOKENS[0]).unfreeze("body.1")
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=given)
        for shared in (TOKENS[0], TOKENS[1], TOKENS[0]):
            trainer.fit([((ROWS, shared), LABELS)])
        results.append(values(block))
    assert_close(*results, 1e-5)
    assert (cache.hits, cache.misses) == (9, 18)


# Graphs that keep them apart


def masked_sum(F, body, x, lengths):
    return F.sum(F.SequenceMask(F.swapaxes(body(x), 0, 1), lengths, True), axis=0)


def last_state(F, body, x, lengths):
    return F.SequenceLast(body(F.swapaxes(x, 0, 1)), lengths, True)


def by_heads(F, body, x, lengths):
    """Attention over (batch * heads, tokens, width), with a mask that is repeated for each head."""
    heads = F.reshape(F.transpose(F.reshape(body(x), (0, 0, 2, -1)), (0, 2, 1, 3)), (-3, 0, 0))
    scores = F.batch_dot(heads, heads, transpose_b=True)
    scores = F.SequenceMask(scores, F.repeat(lengths, 2, axis=0), True, axis=1)
    return F.reshape(F.batch_dot(F.softmax(scores), heads), (-4, -1, 2, -2))


def by_tokens(F, body, x, lengths):
    rows = F.reshape(F.swapaxes(x, 0, 1), (-1, 4))
    return F.mean(F.reshape(body(rows), (4, -1, 4)), axis=0)


def unrolled(F, body, x, lengths):
    return body.unroll(4, x, merge_outputs=True)[0]


@pytest.mark.parametrize(
    ("code", "body"),
    [
        (masked_sum, dense),
        (by_heads, dense),
        (by_tokens, dense),
        (last_state, lambda: gluon.rnn.LSTM(4, 2, bidirectional=True)),
        (last_state, lambda: gluon.rnn.RNN(4)),
        (unrolled, lambda: gluon.rnn.GRUCell(4)),
    ],
)
def test_the_batch_may_lie_on_any_axis_or_share_one(code, body, boundaries):
    inputs = TOKENS, LENGTHS
    assert_all_cached(lambda: wrapped(code, body, *inputs), inputs, boundaries)


def test_features_are_stored_by_example_where_the_edge_has_time_first(boundaries):
    def make():
        def code(F, body, x):
            return F.mean(body(F.swapaxes(x, 0, 1)), axis=0)

        block = wrapped(code, lambda: chain(gluon.rnn.GRU(4), gluon.rnn.GRU(4)), TOKENS)
        return block.unfreeze("body.1")

    assert_all_cached(make, TOKENS, boundaries)
    # Each GRU has 120 values, for each of 4 tokens. The head has 12.
    assert boundaries[0].share == pytest.approx(480 / 972)
    assert boundaries[0].after == "body.0"


def image_layers():
    norms = layers.BatchNorm(), layers.LayerNorm(1), layers.GroupNorm(2), layers.InstanceNorm(-1)
    activations = layers.PReLU(), layers.ELU(), layers.SELU(), layers.GELU(), layers.Swish()
    return chain(
        *(layers.Conv2D(4, 3, padding=1), layers.Conv2DTranspose(4, 2, 2), *norms, *activations),
        *(layers.ReflectionPad2D(1), layers.MaxPool2D(), layers.AvgPool2D(), layers.LeakyReLU(0.1)),
        *(gluon.contrib.nn.PixelShuffle2D(2), layers.GlobalMaxPool2D(), layers.Flatten()),
    )


def text_layers():
    lstm = gluon.rnn.LSTM(4, layout="NTC")
    return chain(layers.Embedding(4, 4), lstm, layers.Conv1D(4, 2), layers.GlobalAvgPool1D())


def symbol_block():
    data = mx.sym.var("data", dtype="float32")
    body = chain(layers.Conv2D(4, 3, prefix="conv_"), layers.BatchNorm(prefix="norm_"))
    return gluon.SymbolBlock(body(data), data)


@pytest.mark.parametrize(
    ("body", "x"), [(image_layers, IMAGES), (text_layers, IDS), (symbol_block, IMAGES)]
)
def test_gluons_layers_are_cached(body, x, boundaries):
    assert_all_cached(lambda: wrapped(called, body, x), x, boundaries)


@pytest.mark.parametrize("name", ["resnet18_v2", "mobilenetv2_0.25", "squeezenet1.1"])
def test_the_model_zoo_is_cached(name, boundaries):
    x = RNG.normal(size=(9, 3, 32, 32)).astype("f")
    net = Net(called, gluon.model_zoo.vision.get_model(name).features)
    net.initialize()
    net(mx.nd.array(x[:1]))
    fitted(uf.wrap(net).freeze("body"), x, cache := uf.Cache(), frozen_dropout=False)
    assert (cache.hits, cache.misses) == (9, 9)
    assert boundaries[0].stop.cause is Cause.TRAINABLE


@pytest.mark.parametrize("family", sorted(families.CONFIGS.keys() - {"xlm-roberta", "qwen2"}))
def test_the_stock_families_are_cached(family, tmp_path, boundaries):
    text = "input_ids" in families.inputs(family)
    families.stock(tmp_path, family, "sequence" if text else "image", num_labels=3)
    inputs = {"pixel_values": RNG.normal(size=(9, 3, 16, 12)).astype("f")}
    if text:
        inputs = {"input_ids": IDS + 2, "attention_mask": np.arange(4) < LENGTHS[:, None]}

    def make():
        block = uf.load(tmp_path, engine="mxnet").freeze()
        return block.unfreeze(list(block.parameters())[-1].path)

    assert_all_cached(make, inputs, boundaries)


class Operations(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm((4, 4)), nn.RMSNorm(4), nn.SiLU())
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        h = self.body(x)
        h = ops.attention(h, h, h, causal=True) @ ops.matrix_transpose(h)
        h = ops.where(h > 0, ops.flip(h, axis=-1), ops.cumulative_sum(h, axis=1)) ** 2
        h = ops.reshape(ops.gelu(ops.reshape(h, (len(x) * 4, 4))), x.shape)
        h = ops.concat([h[:, ::2], ops.repeat(h[:, :1], 2, axis=1)], axis=1)
        best = ops.take_along_axis(h, ops.argmax(h, axis=1, keepdims=True), axis=1)
        return self.fc(ops.softmax(best[:, 0] + ops.prod(h, axis=-1), axis=-1))


def test_a_modules_operations_are_cached(boundaries):
    def make():
        return uf.build(Operations(), engine="mxnet").freeze("body")

    assert_all_cached(make, TOKENS, boundaries)


def test_models_that_differ_in_a_constant_a_type_or_a_tie_share_no_entries():
    def tied(first):
        return lambda F, body, x: body[0 if first else 1](body[1](body[0](x)))

    codes = [
        *(tied(first) for first in (True, False)),
        lambda F, body, x: body(x) * 2,
        lambda F, body, x: body(x) * 3,
        lambda F, body, x: F.cast(F.cast(body(x), "float16"), "float32"),
        lambda F, body, x: F.cast(F.cast(body(x), "float64"), "float32"),
        lambda F, body, x: F.slice_axis(body(x), 1, 0, 2),
        lambda F, body, x: F.slice_axis(body(x), 1, 2, 4),
        lambda F, body, x: F.tile(body(x), (1, 2)),
        lambda F, body, x: F.repeat(body(x), 2, 1),
    ]
    cache = uf.Cache()
    for code in codes:
        fitted(wrapped(code, lambda: chain(dense(), dense()), ROWS), ROWS, cache, epochs=1)
    assert cache.hits == 0
    fitted(wrapped(codes[0], lambda: chain(dense(), dense()), ROWS), ROWS, cache, epochs=1)
    assert cache.hits == 9


# What ends a prefix, and dropout


class Noise(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        return x + F.random.normal_like(x)


@pytest.mark.parametrize(
    ("middle", "free", "stop"),
    [
        (lambda: layers.Dropout(0.5), None, Stop(Cause.DROPOUT, "Dropout")),
        (Noise, None, Stop(Cause.RANDOM, "_random_normal_like")),
        (layers.BatchNorm, "body.1.running_*", Stop(Cause.MOVING_NORM, layer="body.1")),
        (layers.LayerNorm, "body.1.beta", Stop(Cause.TRAINABLE, "body.1.beta")),
    ],
)
def test_the_boundary_names_what_ended_the_prefix(middle, free, stop, boundaries):
    block = wrapped(called, lambda: chain(dense(), middle(), dense()), TOKENS)
    fitted(block.unfreeze(free) if free else block, TOKENS, "auto", epochs=1)
    # The two frozen layers take 64 multiplications an example, and the head 48.
    assert (boundaries[0].stop, boundaries[0].after) == (stop, "body.0")
    assert boundaries[0].share == pytest.approx(64 / 176)
    assert boundaries[0].gains[stop.cause] >= 64 / 176 - 1e-9


class DropPath(gluon.HybridBlock):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def hybrid_forward(self, F, x):
        return x * (F.random.uniform_like(x) >= self.rate) if mx.autograd.is_training() else x


def symbol_head(rate):
    data = mx.sym.var("data", dtype="float32")
    return gluon.SymbolBlock(chain(layers.Dropout(rate), dense())(data), data)


def trained(body, cache="auto", **options):
    """The values after a fit in which all but the first part of the body trains."""
    block = wrapped(called, body, ROWS).unfreeze("body").freeze("body.0")
    fitted(block, ROWS, cache, **options)
    return np.concatenate([array.ravel() for array in values(block).values()])


@pytest.mark.parametrize("cache", ["auto", "off"])
@pytest.mark.parametrize(
    "head",
    [
        lambda rate: chain(layers.Dropout(rate), dense()),
        lambda rate: chain(chain(layers.Dropout(rate)), dense()),
        lambda rate: chain(DropPath(rate), dense()),
        symbol_head,
    ],
)
def test_a_new_head_keeps_its_dropout_where_the_frozen_layers_lose_theirs(head, cache):
    def body(frozen, own):
        backbone = chain(dense(), layers.Dropout(frozen), dense())
        return lambda: chain(backbone, layers.Dropout(frozen), head(own))

    got = trained(body(0.5, 0.5), cache, frozen_dropout=False)
    np.testing.assert_allclose(got, trained(body(0, 0.5), "off"), atol=1e-6)
    assert abs(got - trained(body(0, 0), "off")).max() > 1e-3


def test_lora_keeps_its_dropout():
    def adapted(rate, **options):
        spec = nn.Sequential(a=nn.Linear(4, 4), b=nn.Linear(4, 3))
        block = uf.build(spec, engine="mxnet").freeze()
        uf.recipes.lora(block, "b", rank=2, dropout=rate)
        fitted(block, ROWS, "auto", **options)
        return block["b.lora_B.weight"].numpy()

    got = adapted(0.5, frozen_dropout=False)
    np.testing.assert_allclose(got, adapted(0.5), atol=1e-6)
    assert abs(got - adapted(0)).max() > 1e-3


def test_frozen_dropout_goes_off_even_where_nothing_can_be_cached():
    def body(rate):
        mixing = layers.HybridLambda(lambda F, x: F.softmax(x, axis=0))
        return lambda: chain(chain(mixing, dense(), layers.Dropout(rate)), dense())

    got = trained(body(0.5), frozen_dropout=False)
    np.testing.assert_allclose(got, trained(body(0), "off"), atol=1e-6)
