"""For each operator, the axes along which it keeps examples apart.

A rule is asked about one place in an operator's output: can the batch lie there? It answers with
the place where each input must then hold the batch, or None for an input that every example reads
whole. That promises two things. An example's part of the output depends on no other example's
part of an input. And it is what the operator gives for that example alone, wherever the example
stands in the batch. A rule that cannot promise this answers None, and not a list.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt, prod

from unifreeze_mxnet._graph import Node, Shape
from unifreeze_mxnet._view._kinds import BATCH_NORMS


@dataclass(frozen=True)
class Place:
    """Where an array holds the batch: index `i` of `axis` is of example `i // run % size`.

    `run` is 1 in (batch, tokens, width) and (tokens * batch, width), and `heads` in
    (batch * heads, tokens, width).
    """

    axis: int
    run: int = 1

    def stride(self, shape: Shape) -> int:
        """How many numbers in a row of the flattened array belong to one example."""
        return self.run * prod(shape[self.axis + 1 :])


def places_in(shape: Shape, size: int) -> Iterator[Place]:
    """Every place that has room for a batch, beginning with the axes that it would fill."""
    yield from (Place(axis) for axis, length in enumerate(shape) if length == size)
    for axis, length in enumerate(shape):
        if length != size and length % size == 0:
            yield from (Place(axis, run) for run in _divisors(length // size))


def place_at(shape: Shape, size: int, stride: int) -> Place | None:
    """The place with this stride, or None if the batch would be spread over several axes."""
    return next((place for place in places_in(shape, size) if place.stride(shape) == stride), None)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


@dataclass(frozen=True)
class Call:
    """An operator, the shapes of the inputs that it reads and of one output, and the batch size."""

    node: Node
    inputs: Sequence[Shape]
    output: Shape
    size: int

    def axes(self, name: str, default: int | None = None) -> list[int]:
        """The axes of the first input that an attribute names, counted from the front."""
        given = self.node.integers(name, default)
        return [axis % len(self.inputs[0]) for axis in given if axis is not None]

    def first(self, axis: int | None) -> list[int | None]:
        """The batch is on this axis of the first input. The others, such as weights, have none."""
        return [axis, *[None] * (len(self.inputs) - 1)]

    def every(self, axis: int) -> list[int | None]:
        """The batch is on this axis of every input."""
        return [axis] * len(self.inputs)


Axes = Sequence[int | None] | None
Places = Sequence[Place | None] | None


@dataclass(frozen=True)
class Rule:
    """What is known of an operator.

    Attributes:
        follow: Where the inputs hold the batch, given where the output does.
        reads: How many inputs it reads the numbers of, if the others give only their shapes.
        sizes: The attributes that say no more than the shapes do, and may hold the batch's size.
        copies: Whether it only copies its input, in a way that the two shapes alone decide.
        every_output: Whether `follow` holds for further outputs too.
    """

    follow: Callable[[Call, Place], Places]
    reads: int | None = None
    sizes: tuple[str, ...] = ()
    copies: bool = False
    every_output: bool = False


def _by_axis(rule: Callable[[Call, int], Axes]) -> Callable[[Call, Place], Places]:
    """Makes a rule from one that needs only axes, since its operator passes them on whole."""

    def follow(call: Call, place: Place) -> Places:
        axes = rule(call, place.axis)
        if axes is None:
            return None
        for shape, axis in zip(call.inputs, axes, strict=True):
            if axis is not None and shape[axis] != call.output[place.axis]:
                return None
        return [None if axis is None else Place(axis, place.run) for axis in axes]

    return follow


def _past(axis: int, gone: int) -> int:
    """The axis of the input for one of an output that lacks the axis `gone`."""
    return axis if axis < gone else axis + 1


def _before(axis: int, gone: int) -> int:
    """The reverse of `_past`."""
    return axis if axis < gone else axis - 1


# Operators that work number by number, or make numbers


@_by_axis
def _elementwise(call: Call, axis: int) -> Axes:
    from_end = len(call.output) - axis
    return [
        len(shape) - from_end
        if len(shape) >= from_end and shape[-from_end] == call.output[axis]
        else None
        for shape in call.inputs
    ]


@_by_axis
def _where(call: Call, axis: int) -> Axes:
    """A condition with one axis chooses whole rows."""
    return [axis if axis < len(call.inputs[0]) else None, axis, axis]


@_by_axis
def _leaky_relu(call: Call, axis: int) -> Axes:
    """PReLU has a slope for each channel."""
    if len(call.inputs) > 1 and (axis == 1 or len(call.output) == 1 or len(call.inputs[1]) > 1):
        return None
    return call.first(axis)


def _varying(call: Call, place: Place) -> Places:
    """Refuses every place, for a constant that differs from place to place, such as a range."""
    return None


# Layers


@_by_axis
def _leading(call: Call, axis: int) -> Axes:
    return call.first(0) if axis == 0 and len(call.inputs[0]) > 1 else None


@_by_axis
def _all_but_last(call: Call, axis: int) -> Axes:
    return call.first(axis) if axis < len(call.output) - 1 else None


def _fully_connected(call: Call, place: Place) -> Places:
    rule = _leading if call.node.flag("flatten", default=True) else _all_but_last
    return rule(call, place)


@_by_axis
def _upsampling(call: Call, axis: int) -> Axes:
    """UpSampling's further inputs are a weight if it is bilinear, and else more images."""
    if axis != 0:
        return None
    return call.every(0) if call.node.attrs["sample_type"] == "nearest" else call.first(0)


def _norm(default: int) -> Rule:
    """The rule of a layer norm, or of a pinned batch norm. One that moves ends a prefix."""

    def follow(call: Call, axis: int) -> Axes:
        return None if axis in call.axes("axis", default) else call.first(axis)

    return Rule(_by_axis(follow))


@_by_axis
def _softmax(call: Call, axis: int) -> Axes:
    """A softmax may take lengths, which have all axes but the one that it works along."""
    along = call.axes("axis", -1)
    if not along or axis in along:
        return None
    return [axis, _before(axis, along[0])][: len(call.inputs)]


@_by_axis
def _rnn(call: Call, axis: int) -> Axes:
    """An RNN's data is (time, batch, width), and its states are (layers, batch, width)."""
    if axis != 1 or call.node.flag("use_sequence_length"):
        return None
    return [1, None, *[1] * (len(call.inputs) - 2)]


@_by_axis
def _sequence(call: Call, axis: int) -> Axes:
    """Time is one of the first two axes, and the other has a length for each of its rows."""
    (time,) = call.axes("axis", 0)
    if len(call.output) < len(call.inputs[0]):
        axis = _past(axis, time)
    if axis == time or time > 1:
        return None
    return [axis, 0 if axis < 2 else None][: len(call.inputs)]


# Products


@_by_axis
def _dot(call: Call, axis: int) -> Axes:
    """The output has the axes that are left of the first input, and then those of the second."""
    kept = [len(shape) - 1 for shape in call.inputs]
    if len(call.output) != sum(kept):
        return None
    if axis < kept[0]:
        return [axis + 1 if call.node.flag("transpose_a") else axis, None]
    axis -= kept[0]
    return [None, axis if call.node.flag("transpose_b") else axis + 1]


@_by_axis
def _stacked_products(call: Call, axis: int) -> Axes:
    rows, columns = len(call.output) - 2, len(call.output) - 1
    if call.axes("axis", -2) != [rows]:
        return None
    if axis == rows:
        return [columns if call.node.flag("transpose_a") else rows, None]
    if axis == columns:
        return [None, rows if call.node.flag("transpose_b") else columns]
    return call.every(axis)


def _attention_scores(call: Call, place: Place) -> Places:
    """From (tokens, batch, width) to (batch * heads, tokens, tokens)."""
    heads = int(call.node.attrs["heads"])
    if place.axis != 0 or place.run % heads:
        return None
    return [Place(1, place.run // heads)]


def _attention_mix(call: Call, place: Place) -> Places:
    """From the input and the output of `_attention_scores` to (tokens, batch, width)."""
    if place.axis != 1:
        return None
    return [place, Place(0, place.run * int(call.node.attrs["heads"]))]


# Operators that work along some axes


@_by_axis
def _reduction(call: Call, axis: int) -> Axes:
    named = call.axes("axis")
    if not named:  # which means all, even under `exclude`
        return None
    exclude = call.node.flag("exclude")
    kept = [each for each in range(len(call.inputs[0])) if (each in named) == exclude]
    if call.node.flag("keepdims"):
        return [axis] if axis in kept else None
    return [kept[axis]] if kept else None


def _along(name: str, default: int | None) -> Callable[[Call, Place], Places]:
    """The rule of an operator that works along the axes in an attribute, or else along all."""

    def follow(call: Call, axis: int) -> Axes:
        named = call.axes(name, default)
        return call.every(axis) if named and axis not in named else None

    return _by_axis(follow)


# Lookups


@_by_axis
def _take(call: Call, axis: int) -> Axes:
    """The axes of the indices stand in the place of the one that they index."""
    (along,) = call.axes("axis", 0)
    count = len(call.inputs[1])
    if axis < along:
        return [axis, None]
    if axis < along + count:
        return [None, axis - along]
    return [axis - count + 1, None]


@_by_axis
def _pick(call: Call, axis: int) -> Axes:
    """The indices and the output may each keep the picked axis or lack it."""
    along = call.axes("axis", -1)
    data, indices = call.inputs
    if not along or len(data) == 1:
        return None
    if len(call.output) < len(data):
        axis = _past(axis, along[0])
    if axis in along:
        return None
    return [axis, axis if len(indices) == len(data) else _before(axis, along[0])]


# Operators that move numbers


def _reshape(call: Call, place: Place) -> Places:
    source = place_at(call.inputs[0], call.size, place.stride(call.output))
    return None if source is None else [source]


@_by_axis
def _transpose(call: Call, axis: int) -> Axes:
    order = call.axes("axes") or range(len(call.output))[::-1]
    return [order[axis]]


@_by_axis
def _swap(call: Call, axis: int) -> Axes:
    (one,) = call.axes("dim1", 0)
    (other,) = call.axes("dim2", 0)
    return [{one: other, other: one}.get(axis, axis)]


@_by_axis
def _slice(call: Call, axis: int) -> Axes:
    """An axis that keeps its length is whole, unless a step turns it round."""
    steps = call.node.integers("step")
    return [axis] if axis >= len(steps) or steps[axis] in (None, 1) else None


@_by_axis
def _pad(call: Call, axis: int) -> Axes:
    widths = call.node.integers("pad_width")[2 * axis : 2 * axis + 2]
    return None if any(widths) else [axis]


@_by_axis
def _split(call: Call, axis: int) -> Axes:
    (along,) = call.axes("axis", 1)
    if len(call.output) < len(call.inputs[0]):
        return [_past(axis, along)]
    return None if axis == along else [axis]


@_by_axis
def _stack(call: Call, axis: int) -> Axes:
    new = (call.node.integers("axis", 0)[0] or 0) % len(call.output)
    return None if axis == new else call.every(_before(axis, new))


def _tile(call: Call, place: Place) -> Places:
    """Either each copy holds the whole batch, or each example gets whole copies."""
    axis = place.axis - (len(call.output) - len(call.inputs[0]))
    if axis < 0:
        return [None]
    length = call.inputs[0][axis]
    if length % (place.run * call.size) == 0:
        return [Place(axis, place.run)]
    return [None] if place.run % length == 0 else None


def _repeat(call: Call, place: Place) -> Places:
    """Either the copies of a row stay with its example, or each example gets some of every row."""
    if not call.axes("axis"):
        return None
    copies = call.output[place.axis] // call.inputs[0][place.axis]
    if place.run % copies == 0:
        return [Place(place.axis, place.run // copies)]
    return [None] if copies % (place.run * call.size) == 0 else None


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_UNARY = """Activation BlockGrad Cast _copy abs amp_cast arccos arccosh arcsin arcsinh arctan
    arctanh cbrt ceil clip cos cosh degrees erf erfinv exp expm1 fix floor gamma gammaln
    hard_sigmoid log log10 log1p log2 logical_not negative radians rcbrt reciprocal relu rint round
    rsqrt sigmoid sign sin sinh smooth_l1 softsign sqrt square tan tanh trunc"""
_WITH_SCALAR = """_plus_scalar _minus_scalar _rminus_scalar _mul_scalar _div_scalar _rdiv_scalar
    _mod_scalar _rmod_scalar _power_scalar _rpower_scalar _maximum_scalar _minimum_scalar
    _hypot_scalar _equal_scalar _not_equal_scalar _greater_scalar _greater_equal_scalar
    _lesser_scalar _lesser_equal_scalar _logical_and_scalar _logical_or_scalar
    _logical_xor_scalar"""
_BINARY = """add_n elemwise_add elemwise_sub elemwise_mul elemwise_div _mod _power _maximum
    _minimum _hypot _equal _not_equal _greater _greater_equal _lesser _lesser_equal _logical_and
    _logical_or _logical_xor"""
_BROADCASTING = """broadcast_add broadcast_sub broadcast_mul broadcast_div broadcast_mod
    broadcast_power broadcast_maximum broadcast_minimum broadcast_hypot broadcast_equal
    broadcast_not_equal broadcast_greater broadcast_greater_equal broadcast_lesser
    broadcast_lesser_equal broadcast_logical_and broadcast_logical_or broadcast_logical_xor"""
_ON_IMAGES = """Convolution Deconvolution Pooling GroupNorm InstanceNorm L2Normalization LRN
    SoftmaxActivation depth_to_space space_to_depth _contrib_AdaptiveAvgPooling2D"""
_RESHAPE = Rule(_reshape, reads=1, copies=True)
_BROADCAST = Rule(_elementwise, reads=1, copies=True)

# By the names in a symbol's JSON, which are never aliases such as `flip` or `swapaxes`.
RULES: dict[str, Rule] = {
    **_each(f"{_UNARY} {_WITH_SCALAR} {_BINARY} {_BROADCASTING}", Rule(_elementwise)),
    "Dropout": Rule(_elementwise, copies=True),  # where it drops anything, it ends a prefix
    "where": Rule(_where),
    "LeakyReLU": Rule(_leaky_relu),
    **_each("_zeros _ones _full", Rule(_elementwise, sizes=("shape",))),
    **_each("zeros_like ones_like", Rule(_elementwise, reads=0)),
    **_each("_arange _linspace _eye", Rule(_varying)),
    "_contrib_arange_like": Rule(_varying, reads=0),
    "FullyConnected": Rule(_fully_connected),
    **_each(_ON_IMAGES, Rule(_leading)),
    "_contrib_BilinearResize2D": Rule(_leading, reads=1),
    "UpSampling": Rule(_upsampling),
    **dict.fromkeys(BATCH_NORMS, _norm(1)),
    "LayerNorm": _norm(-1),
    **_each("softmax log_softmax softmin", Rule(_softmax)),
    "RNN": Rule(_rnn, every_output=True),
    **_each("SequenceMask SequenceLast SequenceReverse", Rule(_sequence)),
    "dot": Rule(_dot),
    **_each("batch_dot _linalg_gemm2", Rule(_stacked_products)),
    "_contrib_interleaved_matmul_selfatt_qk": Rule(_attention_scores),
    "_contrib_interleaved_matmul_selfatt_valatt": Rule(_attention_mix),
    **_each("sum mean prod nansum nanprod max min norm argmax argmin", Rule(_reduction)),
    **_each("sort argsort", Rule(_along("axis", -1))),
    "topk": Rule(_along("axis", -1), every_output=True),
    **_each("_np_cumsum reverse", Rule(_along("axis", None))),
    **_each("Embedding one_hot _contrib_div_sqrt_dim", Rule(_all_but_last)),
    "take": Rule(_take),
    "pick": Rule(_pick),
    **_each("Reshape reshape_like Flatten expand_dims squeeze", _RESHAPE),
    **_each("broadcast_to broadcast_axis broadcast_like", _BROADCAST),
    "transpose": Rule(_transpose),
    "SwapAxis": Rule(_swap),
    **_each("slice slice_axis slice_like", Rule(_slice, reads=1, sizes=("end",))),
    "Pad": Rule(_pad),
    **_each("SliceChannel _split_v2", Rule(_split, every_output=True)),
    **_each("Concat _rnn_param_concat", Rule(_along("dim", 1))),
    "stack": Rule(_stack),
    "tile": Rule(_tile, copies=True),
    "repeat": Rule(_repeat, sizes=("repeats",)),
}
