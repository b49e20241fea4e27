"""Each rule of an MXNet operator promises only what the real operator does, and the usual uses."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import pytest

from support.methods import need_mxnet

mx = need_mxnet()

from unifreeze_mxnet._graph import read_symbol  # noqa: E402
from unifreeze_mxnet._prefix._batch_rules import RULES, Call, places_in  # noqa: E402

# Every axis is as long as a batch of 4, and has room for a batch of 2 in two ways.
V, M, CUBE, IMAGES = (4,), (4, 4), (4, 4, 4), (4, 4, 4, 4)


class Whole(tuple):
    """The shape of an input of indices or lengths."""


@dataclass
class Case:
    """`axes` are those of the output on which the rule must accept a batch of 4, and no others."""

    function: str
    inputs: tuple
    axes: str
    attrs: dict
    output: int = 0

    def run(self, F, inputs):
        made = attrgetter(self.function)(F)(*inputs, **self.attrs)
        return made[self.output] if F is mx.sym or isinstance(made, list) else made

    def node(self):
        variables = [mx.sym.var(f"input{at}") for at in range(len(self.inputs))]
        return read_symbol(self.run(mx.sym, variables))[0].node

    def __str__(self):
        return f"{self.function}{list(self.inputs)}{self.attrs}[{self.output}]".replace(" ", "")


def case(function, *inputs, axes, output=0, **attrs):
    return Case(function, inputs, axes, attrs, output)


def elementwise_cases():
    """Made from the table, so that they hold whatever it says works number by number."""
    for name, rule in RULES.items():
        if rule != RULES["relu"] or name in ("Activation", "Cast", "amp_cast", "clip"):
            continue
        function = f"_internal.{name}" if name.startswith("_") else name
        if name.endswith("_scalar"):
            yield case(function, M, axes="01", scalar=1.0)
        elif name.startswith("broadcast_"):
            yield case(function, (4, 1, 4), (4, 1), axes="012")
        elif name == "add_n" or mx.operator.get_operator_arguments(name).names[:1] == ["lhs"]:
            yield case(function, M, M, axes="01")
        else:
            yield case(function, M, axes="01")


def cases_along_an_axis():
    for name in ("sum", "mean", "prod", "nansum", "nanprod", "max", "min", "sum_axis", "max_axis"):
        yield case(name, CUBE, axes="")
        yield case(name, CUBE, axes="", axis=(), exclude=True, keepdims=True)
        yield case(name, CUBE, axes="0", axis=(0, -1))
        yield case(name, CUBE, axes="2", axis=-1, exclude=True, keepdims="TRUE")
        yield case(name, CUBE, axes="01", axis=[0, 2], exclude=1)
    for name in ("sum", "norm", "argmax", "argmin"):
        yield case(name, CUBE, axes="01", axis=0)
        yield case(name, CUBE, axes="02", axis=-2, keepdims=True)
        yield case(name, V, axes="", axis=0)
    for name in ("softmax", "log_softmax", "softmin", "sort", "argsort"):
        yield case(name, CUBE, axes="01")
        yield case(name, CUBE, axes="12", axis=0)
        yield case(name, CUBE, axes="02", axis=-2)
    for name in ("SequenceMask", "SequenceReverse"):
        yield case(name, CUBE, axes="12")
        yield case(name, CUBE, Whole(V), axes="12", use_sequence_length=True)
    for name in ("batch_dot", "linalg.gemm2"):
        yield case(name, IMAGES, IMAGES, axes="0123")
        yield case(name, CUBE, CUBE, axes="012", transpose_a=True)
        yield case(name, CUBE, CUBE, axes="012", transpose_b=True)
    for mode, gates, states in (("lstm", 4, 2), ("gru", 3, 1), ("rnn_tanh", 1, 1)):
        inputs = CUBE, (gates * 4 * 10,), *[(1, 4, 4)] * states
        options = {"mode": mode, "state_size": 4, "num_layers": 1, "state_outputs": True}
        for output in range(1 + states):
            yield case("RNN", *inputs, axes="1", output=output, **options)


KERNEL = {"kernel": (1, 1), "num_filter": 4}
BILINEAR = {"sample_type": "bilinear", "num_filter": 4, "num_args": 2}
CASES = [
    *elementwise_cases(),
    *cases_along_an_axis(),
    case("Activation", M, axes="01", act_type="softrelu"),
    case("cast", M, axes="01", dtype="float64"),
    case("amp_cast", M, axes="01", dtype="float32"),
    case("clip", M, axes="01", a_min=0.7, a_max=1.2),
    case("broadcast_plus", M, V, axes="01"),
    case("stop_gradient", M, axes="01"),
    case("identity", M, axes="01"),
    case("Dropout", M, axes="01", p=0),
    case("where", Whole(M), M, M, axes="01"),
    case("where", Whole(V), M, M, axes="01"),
    case("LeakyReLU", CUBE, axes="012", act_type="gelu"),
    case("LeakyReLU", CUBE, V, axes="02", act_type="prelu"),
    case("LeakyReLU", V, V, axes="", act_type="prelu"),
    case("zeros", axes="01", shape=M),
    case("ones", axes="01", shape=M),
    case("full", axes="01", shape=M, val=2),
    case("zeros_like", M, axes="01"),
    case("ones_like", M, axes="01"),
    case("arange", axes="", start=0, stop=4),
    case("linspace", axes="", start=0, stop=1, num=4),
    case("eye", axes="", N=4),
    case("contrib.arange_like", M, axes=""),
    case("contrib.arange_like", M, axes="", axis=0),
    case("FullyConnected", CUBE, (4, 16), V, axes="0", num_hidden=4),
    case("FullyConnected", CUBE, M, V, axes="01", num_hidden=4, flatten=False),
    case("FullyConnected", V, M, axes="", num_hidden=4, flatten=0, no_bias=True),
    case("Convolution", IMAGES, (4, 4, 1, 1), V, axes="0", **KERNEL),
    case("Deconvolution", IMAGES, (4, 4, 1, 1), axes="0", **KERNEL),
    case("Pooling", IMAGES, axes="0", kernel=(3, 3), pad=(1, 1)),
    case("Pooling", IMAGES, axes="0", kernel=(3, 3), pad=(1, 1), pool_type="avg", layout="NHWC"),
    case("GroupNorm", CUBE, (2,), (2,), axes="0", num_groups=2),
    case("InstanceNorm", CUBE, V, V, axes="0"),
    case("L2Normalization", CUBE, axes="0"),
    case("LRN", IMAGES, axes="0", nsize=3),
    case("SoftmaxActivation", CUBE, axes="0", mode="channel"),
    case("depth_to_space", IMAGES, axes="0", block_size=2),
    case("space_to_depth", IMAGES, axes="0", block_size=2),
    case("contrib.AdaptiveAvgPooling2D", IMAGES, axes="0", output_size=2),
    case("contrib.BilinearResize2D", IMAGES, axes="0", height=8, width=8),
    case("contrib.BilinearResize2D", IMAGES, (4, 1, 8, 8), axes="0", mode="like"),
    case("UpSampling", IMAGES, IMAGES, axes="0", scale=2, sample_type="nearest", num_args=2),
    case("UpSampling", IMAGES, (4, 1, 4, 4), axes="0", scale=2, **BILINEAR),
    case("BatchNorm", CUBE, V, V, V, V, axes="02", use_global_stats=True),
    case("BatchNorm", CUBE, V, V, V, V, axes="01", use_global_stats=True, axis=-1),
    case("contrib.SyncBatchNorm", IMAGES, V, V, V, V, axes="023", use_global_stats=True, key="a"),
    case("contrib.BatchNormWithReLU", (4, 8, 4, 4), *[(8,)] * 4, axes="023", use_global_stats=True),
    case("LayerNorm", CUBE, V, V, axes="01"),
    case("LayerNorm", CUBE, V, V, axes="12", axis=-3),
    case("softmax", CUBE, Whole(M), axes="02", axis=1, use_length=True),
    case("SequenceMask", CUBE, Whole(V), axes="02", use_sequence_length=True, axis=1),
    case("SequenceLast", CUBE, axes="01"),
    case("SequenceLast", CUBE, Whole(V), axes="01", use_sequence_length=True),
    case("SequenceLast", CUBE, Whole(V), axes="01", use_sequence_length=True, axis=1),
    case("dot", CUBE, CUBE, axes="0123"),
    case("dot", CUBE, CUBE, axes="0123", transpose_a=True, transpose_b=True),
    case("dot", M, V, axes="0"),
    case("dot", V, V, axes=""),
    case("linalg.gemm2", CUBE, CUBE, axes="", axis=0),
    case("contrib.interleaved_matmul_selfatt_qk", (4, 4, 12), axes="0", heads=2),
    case("contrib.interleaved_matmul_selfatt_valatt", (4, 4, 12), (8, 4, 4), axes="1", heads=2),
    case("sort", M, axes="", axis=None),
    case("topk", CUBE, axes="01", k=4),
    case("topk", CUBE, axes="12", k=4, axis=0, ret_typ="both", output=1),
    case("topk", CUBE, axes="02", k=2, axis=-2, ret_typ="mask"),
    case("cumsum", CUBE, axes="02", axis=1),
    case("cumsum", V, axes=""),
    case("flip", CUBE, axes="12", axis=0),
    case("reverse", CUBE, axes="0", axis=(1, 2)),
    case("Embedding", Whole(M), M, axes="01", input_dim=4, output_dim=4),
    case("one_hot", Whole(M), axes="01", depth=4),
    case("contrib.div_sqrt_dim", M, axes="0"),
    case("take", CUBE, Whole(M), axes="0123"),
    case("take", CUBE, Whole(M), axes="0123", axis=-2),
    case("pick", CUBE, Whole(M), axes="01"),
    case("pick", CUBE, Whole(M), axes="12", axis=0, keepdims=True),
    case("pick", CUBE, Whole((4, 1, 4)), axes="01", axis=-2),
    case("reshape", CUBE, axes="01", shape=(-3, 0)),
    case("reshape", (16, 4), axes="012", shape=(-4, 4, -1, -2)),
    case("reshape", (2, 6), axes="", shape=(4, 3)),
    case("reshape_like", CUBE, (4, 16), axes="01"),
    case("flatten", CUBE, axes="01"),
    case("expand_dims", M, axes="02", axis=-2),
    case("squeeze", (4, 1, 4), axes="01"),
    case("broadcast_to", (1, 4), axes="01", shape=(4, 0)),
    case("broadcast_axes", (4, 1), axes="01", axis=1, size=4),
    case("broadcast_like", (1, 4), M, axes="01"),
    case("transpose", CUBE, axes="012"),
    Case("transpose", (CUBE,), "012", {"axes": (1, 2, 0)}),
    case("swapaxes", CUBE, axes="012", dim2=1),
    case("SwapAxis", CUBE, axes="012", dim1=-1, dim2=-3),
    case("slice", (8, 4, 4), axes="12", begin=(2, None), end=(6, None)),
    case("slice", CUBE, axes="12", begin=(None, 0), end=(None, 4), step=(-1, 1)),
    case("slice_axis", (4, 8), axes="0", axis=-1, begin=4, end=None),
    case("slice_like", (8, 4), M, axes="1"),
    case("pad", IMAGES, axes="012", mode="edge", pad_width=(0, 0, 0, 0, 0, 0, 2, 2)),
    case("split", (4, 8, 4), axes="02", num_outputs=2, output=1),
    case("split", CUBE, axes="01", num_outputs=4, axis=-3, squeeze_axis=True, output=2),
    case("split_v2", (8, 4), axes="1", indices_or_sections=2, output=1),
    case("concat", CUBE, CUBE, axes="02"),
    case("concat", (2, 4), (2, 4), axes="1", dim=-2),
    case("_internal._rnn_param_concat", V, V, axes="", dim=0),
    case("stack", M, M, M, M, axes="12"),
    case("stack", M, M, M, M, axes="02", axis=-2),
    case("tile", M, axes="012", reps=(4, 1, 2)),
    case("tile", (2, 4), axes="1", reps=(2, 1)),
    case("tile", (2, 4), axes="01", reps=(4, 1)),
    case("repeat", M, axes="01", repeats=2, axis=-2),
    case("repeat", (2, 4), axes="1", repeats=2, axis=0),
    case("repeat", (2, 4), axes="01", repeats=4, axis=0),
    case("repeat", V, axes="", repeats=1),
]


def drawn(shape, rng):
    if isinstance(shape, Whole):
        return rng.integers(1, 4, shape).astype("float32")
    return rng.uniform(0.5, 1.5, shape).astype("float32")


def computed(case, arrays):
    inputs = [mx.nd.array(array) for array in arrays]
    if case.attrs.get("use_length"):
        inputs[1] = inputs[1].astype("int32")
    if case.function == "where":
        inputs[0] = inputs[0] - 2  # so that some of it is false
    return case.run(mx.nd, inputs).asnumpy()


def examples_at(array, place, size):
    """For each index along the batch's axis, the example that it belongs to."""
    return np.arange(array.shape[place.axis]) // place.run % size


def chosen(array, place, size, order):
    """The array for a batch of these examples."""
    if place is None:
        return array
    before, after = array.shape[: place.axis], array.shape[place.axis + 1 :]
    apart = array.reshape(*before, -1, size, place.run, *after)
    return apart.take(order, place.axis + 1).reshape(*before, -1, *after)


def spoilt(array, shape, place, size, rng):
    """Other numbers for all examples but the last, and NaN for the first."""
    if place is None:
        return array
    examples = examples_at(array, place, size)
    examples = examples.reshape(-1, *[1] * (array.ndim - place.axis - 1))
    array = np.where(examples == size - 1, array, drawn(shape, rng))
    return array if isinstance(shape, Whole) else np.where(examples == 0, np.nan, array)


def assert_equal(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def checked_axes(case, rule, size):
    """The axes on which a rule accepts a batch, once the real operator has borne that out."""
    rng, node, accepted = np.random.default_rng(0), case.node(), set()
    arrays = [drawn(shape, rng) for shape in case.inputs]
    output, last = computed(case, arrays), [size - 1]
    call = Call(node, case.inputs[: rule.reads], output.shape, size)
    for place in places_in(output.shape, size):
        if (places := rule.follow(call, place)) is None:
            continue
        accepted.add(str(place.axis))
        places = [*places, *[None] * (len(arrays) - len(places))]
        inputs = list(zip(arrays, case.inputs, places, strict=True))
        for order in (np.roll(range(size), 1), last * size):
            again = computed(case, [chosen(array, at, size, order) for array, _, at in inputs])
            assert_equal(again, chosen(output, place, size, order))
        own = chosen(output, place, size, last)
        again = computed(case, [spoilt(*each, size, rng) for each in inputs])
        assert_equal(chosen(again, place, size, last), own)
        if rule.reads is None and not (rule.sizes or rule.copies):  # no attribute holds the size
            alone = computed(case, [chosen(array, at, size, last) for array, _, at in inputs])
            assert_equal(alone, own)
    return "".join(sorted(accepted))


def test_every_rule_has_a_case():
    assert {case.node().op for case in CASES} == set(RULES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_what_a_rule_calls_apart_is_apart(case):
    rule = RULES[case.node().op]
    assert rule.every_output or not case.output
    assert checked_axes(case, rule, 4) == case.axes
    checked_axes(case, rule, 2)


@pytest.mark.parametrize(
    "wrong",
    [
        case("softmax", M, axes="", axis=0),
        case("flip", M, axes="", axis=0),
        case("arange", axes="", start=0, stop=4),
        case("contrib.div_sqrt_dim", M, axes=""),
    ],
    ids=str,
)
def test_the_check_finds_a_wrong_rule(wrong):
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        checked_axes(wrong, RULES["relu"], 4)


def test_an_input_that_a_rule_does_not_read_changes_nothing():
    rng = np.random.default_rng(0)
    shaped = [each for each in CASES if RULES[each.node().op].reads is not None]
    for each in shaped:
        arrays, reads = [drawn(shape, rng) for shape in each.inputs], RULES[each.node().op].reads
        others = [np.full(shape, np.nan) for shape in each.inputs[reads:]]
        assert_equal(computed(each, arrays[:reads] + others), computed(each, arrays))
