"""For each JAX primitive, the axes along which it keeps examples apart.

A rule lists an equation's lanes. Along a lane, each position of the results is computed from the
same position of the operands, and by the same function as every other position. A batch that lies
along a lane therefore stays apart. Along any other axis it may not.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from jax.extend.core import JaxprEqn

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Lane:
    """An axis of an equation's results, and the axis of each operand that runs along with it.

    Attributes:
        result: The axis in every result.
        operands: None for an operand of which every position reads the same part.
        scale: How many steps along the result's axis match one along the operands' axes.
    """

    result: int
    operands: tuple[int | None, ...]
    scale: Fraction = Fraction(1)


Rule = Callable[[JaxprEqn], Iterator[Lane]]


def _operand_shapes(equation: JaxprEqn) -> list[Shape]:
    return [var.aval.shape for var in equation.invars]


def _result_shape(equation: JaxprEqn) -> Shape:
    return equation.outvars[0].aval.shape


def _axes_without(shape: Shape, *excluded: Collection[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if not any(axis in axes for axes in excluded)]


def _in_place(equation: JaxprEqn, touched: Collection[int] = ()) -> Iterator[Lane]:
    """Every axis stays where it is. Scalars and axes of length 1 are broadcast."""
    result, shapes = _result_shape(equation), _operand_shapes(equation)
    for axis in _axes_without(result, touched):
        spans = [axis < len(shape) and shape[axis] == result[axis] for shape in shapes]
        yield Lane(axis, tuple(axis if runs_along else None for runs_along in spans))


def _along(setting: str) -> Rule:
    """The rule of a primitive that works along the axis, or the axes, in one of its settings."""

    def rule(equation: JaxprEqn) -> Iterator[Lane]:
        return _in_place(equation, _as_axes(equation.params[setting]))

    return rule


def _removing(setting: str) -> Rule:
    """The rule of a primitive whose results lack the axes in one of its settings."""

    def rule(equation: JaxprEqn) -> Iterator[Lane]:
        shapes = _operand_shapes(equation)
        kept = _axes_without(shapes[0], _as_axes(equation.params[setting]))
        for result, axis in enumerate(kept):
            yield Lane(result, tuple(axis if shape else None for shape in shapes))

    return rule


def _as_axes(setting: int | Sequence[int]) -> Sequence[int]:
    return setting if isinstance(setting, Sequence) else (setting,)


def _bitcast(equation: JaxprEqn) -> Iterator[Lane]:
    """A type of another width adds or removes a last axis."""
    rank = len(_operand_shapes(equation)[0])
    return _in_place(equation, (rank,))


def _broadcast(equation: JaxprEqn) -> Iterator[Lane]:
    (shape,) = _operand_shapes(equation)
    sources = {to: axis for axis, to in enumerate(equation.params["broadcast_dimensions"])}
    for axis, length in enumerate(_result_shape(equation)):
        copied = axis not in sources or shape[sources[axis]] != length
        yield Lane(axis, (None if copied else sources[axis],))


def _tile(equation: JaxprEqn) -> Iterator[Lane]:
    (shape,) = _operand_shapes(equation)
    for axis, length in enumerate(shape):
        yield Lane(axis, (None if length == 1 else axis,))


def _transpose(equation: JaxprEqn) -> Iterator[Lane]:
    for result, axis in enumerate(equation.params["permutation"]):
        yield Lane(result, (axis,))


def _reshape(equation: JaxprEqn) -> Iterator[Lane]:
    """Any axis may go to any other. The batch fits the one pair that keeps its stride in memory."""
    (shape,) = _operand_shapes(equation)
    result = _result_shape(equation)
    if 0 in shape:
        return
    order = equation.params["dimensions"] or range(len(shape))
    for place, axis in enumerate(order):
        stride = math.prod(shape[later] for later in order[place + 1 :])
        for to in range(len(result)):
            yield Lane(to, (axis,), Fraction(stride, math.prod(result[to + 1 :])))


def _stack(equation: JaxprEqn) -> Iterator[Lane]:
    kept = _axes_without(_result_shape(equation), (equation.params["axis"],))
    for axis, result in enumerate(kept):
        yield Lane(result, (axis,) * len(equation.invars))


def _slice(equation: JaxprEqn) -> Iterator[Lane]:
    """A slice as long as its axis is the whole axis, since a dynamic start is clamped."""
    return _in_place(equation, _differing(_operand_shapes(equation)[0], _result_shape(equation)))


def _update_slice(equation: JaxprEqn) -> Iterator[Lane]:
    operand, update, *_ = _operand_shapes(equation)
    return _in_place(equation, _differing(operand, update))


def _differing(left: Shape, right: Shape) -> list[int]:
    return [axis for axis in range(len(left)) if left[axis] != right[axis]]


def _pad(equation: JaxprEqn) -> Iterator[Lane]:
    widths = equation.params["padding_config"]
    return _in_place(equation, [axis for axis, each in enumerate(widths) if any(each)])


def _top_k(equation: JaxprEqn) -> Iterator[Lane]:
    last = len(_result_shape(equation)) - 1
    return _in_place(equation, (equation.params.get("axis", last),))


def _fft(equation: JaxprEqn) -> Iterator[Lane]:
    rank = len(_result_shape(equation))
    return _in_place(equation, range(rank - len(equation.params["fft_lengths"]), rank))


def _window(equation: JaxprEqn) -> Iterator[Lane]:
    params = equation.params
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    touched = [
        axis
        for axis, padding in enumerate(params["padding"])
        if any(padding) or any(params[name][axis] != 1 for name in names)
    ]
    return _in_place(equation, touched)


def _dot(equation: JaxprEqn) -> Iterator[Lane]:
    """The result has the paired axes, then the left operand's own, then the right one's."""
    left, right = _operand_shapes(equation)
    (left_summed, right_summed), (left_paired, right_paired) = equation.params["dimension_numbers"]
    sources: list[tuple[int | None, int | None]] = [*zip(left_paired, right_paired, strict=True)]
    sources += [(axis, None) for axis in _axes_without(left, left_summed, left_paired)]
    sources += [(None, axis) for axis in _axes_without(right, right_summed, right_paired)]
    for result, operands in enumerate(sources):
        yield Lane(result, operands)


def _convolution(equation: JaxprEqn) -> Iterator[Lane]:
    layout = equation.params["dimension_numbers"]
    if equation.params["batch_group_count"] == 1:
        yield Lane(layout.out_spec[0], (layout.lhs_spec[0], None))


def _gather(equation: JaxprEqn) -> Iterator[Lane]:
    """The lanes are the axes of the indices, and the operand's axes that are taken whole."""
    operand, _ = _operand_shapes(equation)
    result = _result_shape(equation)
    layout = equation.params["dimension_numbers"]
    paired = dict(
        zip(layout.start_indices_batching_dims, layout.operand_batching_dims, strict=True)
    )
    for index_axis, to in enumerate(_axes_without(result, layout.offset_dims)):
        yield Lane(to, (paired.get(index_axis), index_axis))
    sliced = _axes_without(operand, layout.collapsed_slice_dims, layout.operand_batching_dims)
    for axis, to in zip(sliced, layout.offset_dims, strict=True):
        if axis not in layout.start_index_map and operand[axis] == result[to]:
            yield Lane(to, (axis, None))


def _scatter(equation: JaxprEqn) -> Iterator[Lane]:
    """The lanes are the axes that are paired with the indices, and those that are written whole."""
    operand, _, updates = _operand_shapes(equation)
    layout = equation.params["dimension_numbers"]
    indexed = _axes_without(updates, layout.update_window_dims)
    paired = zip(layout.operand_batching_dims, layout.scatter_indices_batching_dims, strict=True)
    for axis, index_axis in paired:
        yield Lane(axis, (axis, index_axis, indexed[index_axis]))
    written = _axes_without(operand, layout.inserted_window_dims, layout.operand_batching_dims)
    for axis, source in zip(written, layout.update_window_dims, strict=True):
        if axis not in layout.scatter_dims_to_operand_dims and operand[axis] == updates[source]:
            yield Lane(axis, (axis, None, source))


_ELEMENTWISE = (
    *("abs", "add", "add_any", "sub", "mul", "div", "rem", "neg", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "ceil", "floor", "round"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "lgamma", "digamma"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "complex", "conj", "real", "imag"),
    *("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "is_finite", "select_n"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("convert_element_type", "reduce_precision"),
)
_REDUCTIONS = (
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
    *("reduce_and", "reduce_or", "reduce_xor", "argmax", "argmin"),
)
_CUMULATIVE = "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"
_WINDOWS = "reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"
_SCATTERS = "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _in_place),
    **dict.fromkeys(_REDUCTIONS, _removing("axes")),
    **dict.fromkeys(_CUMULATIVE, _along("axis")),
    **dict.fromkeys(_WINDOWS, _window),
    **dict.fromkeys(_SCATTERS, _scatter),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": _slice,
    "dynamic_update_slice": _update_slice,
    "fft": _fft,
    "gather": _gather,
    "iota": _along("dimension"),
    "pad": _pad,
    "reduce": _removing("dimensions"),
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "slice": _slice,
    "sort": _along("dimension"),
    "split": _along("axis"),
    "squeeze": _removing("dimensions"),
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "transpose": _transpose,
    "unstack": _removing("axis"),
}

# Each result of these holds the numbers of the operand in its place.
IDENTITIES = frozenset(
    {"copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient"}
)
