"""`uf.ops` on NDArrays and on symbols, in MXNet's older operators, which Gluon's layers take."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Arrays, Ops, leaves_in, map_leaves
from unifreeze.backend._arrays import MASKED
from unifreeze_mxnet._graph import require_same_size
from unifreeze_mxnet._long_attention import by_head, is_long_inference
from unifreeze_mxnet._tensor import Native, Tensor, is_array

_UNARY = "abs negative exp expm1 log log1p sqrt sin cos tanh sign floor ceil logical_not relu "
_UNARY += "sigmoid stop_gradient"
# The operator for two arrays, for a number on the right, and for a number on the left.
_BINARY = {
    "add": ("add", "plus", "plus"),
    "subtract": ("sub", "minus", "rminus"),
    "multiply": ("mul", "mul", "mul"),
    "divide": ("div", "div", "rdiv"),
    "pow": ("power", "power", "rpower"),
    "less": ("lesser", "lesser", "greater"),
    "less_equal": ("lesser_equal", "lesser_equal", "greater_equal"),
    "greater": ("greater", "greater", "lesser"),
    "greater_equal": ("greater_equal", "greater_equal", "lesser_equal"),
    **{n: (n,) * 3 for n in ("maximum", "minimum", "equal", "not_equal")},
    **{n: (n,) * 3 for n in ("logical_and", "logical_or")},
}

Axes = tuple[int, ...] | None

_reseed: ContextVar[Callable[[], None] | None] = ContextVar("reseed", default=None)


class MxnetOps(Ops):
    """Reads no shapes, since a symbol within a hybridized block has none."""

    def __init__(self, operators: ModuleType) -> None:
        self._F = operators

    def lift(self, array: object) -> object:
        return Tensor.of(array) if is_array(array) else array

    def lower(self, array: object) -> object:
        return array.raw if isinstance(array, Tensor) else array

    def flatten(self, x: Native, start: int) -> Native:
        # In a target shape, 0 keeps an axis, -2 keeps the remaining axes and -3 merges two.
        if start >= 0:
            return self._F.reshape(x, (0,) * start + (-1,))
        for _ in range(-1 - start):
            x = self._F.reshape(x, (-2, -3), reverse=True)
        return x


class MxnetArrays(Arrays):
    """Gives the engine's own arrays for its own, and a `Tensor` within a `Module`."""

    def owns(self, array: object) -> bool:
        return is_array(array)

    def convert(self, array: NDArray[np.generic], like: Native | Tensor) -> object:
        like = Tensor.of(like)
        if not array.ndim:
            return array.item()
        if like.F is mx.sym:
            raise EngineError(
                "A traced Module cannot take a NumPy array. Make it an attribute: "
                "uf.nn.Weight(array.shape, array, constant=True)."
            )
        return mx.nd.array(array, like.raw.context, like.dtype)

    def __getattr__(self, name: str) -> Callable[..., Native | Tensor]:
        if name in _OTHERS:
            return partial(_on_tensors, _OTHERS[name])
        if name in _BINARY:
            return partial(_on_tensors, partial(_binary, name))
        if name in _UNARY.split():
            return partial(_on_tensors, partial(_unary, name))
        if name in ("sum", "mean", "max", "min"):
            return partial(_on_tensors, partial(_reduced, name))
        raise AttributeError(name)


def _on_tensors(function: Callable[..., Tensor], *arguments: object) -> Native | Tensor:
    lifted = any(isinstance(leaf, Tensor) for leaf in leaves_in(arguments))
    result = function(*map_leaves(lambda x: Tensor.of(x) if is_array(x) else x, arguments))
    return result if lifted else result.bare()


def _unary(name: str, x: Tensor, **options: object) -> Tensor:
    if name == "stop_gradient" and x.F is mx.nd:  # the operator would keep what led to `x`
        return Tensor(x.raw.detach(), x.scalar)
    return Tensor(getattr(x.F, name)(x.raw, **options), x.scalar)


def _binary(name: str, a: Any, b: Any) -> Tensor:
    both, right, left = _BINARY[name]
    if not isinstance(b, Tensor):
        operator = getattr(a.F._internal, f"_{right}_scalar")
        return Tensor(operator(a.raw, scalar=float(b)), a.scalar)
    if not isinstance(a, Tensor):
        operator = getattr(b.F._internal, f"_{left}_scalar")
        return Tensor(operator(b.raw, scalar=float(a)), b.scalar)
    if a.F is mx.nd and a.dtype != b.dtype:
        a, b = (astype(x, np.promote_types(a.dtype, b.dtype).name) for x in (a, b))
    return Tensor(getattr(a.F, f"broadcast_{both}")(a.raw, b.raw), a.scalar and b.scalar)


def _reduced(name: str, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    over = {} if axes is None else {"axis": axes}
    raw = getattr(x.F, name)(x.raw, keepdims=keepdims, **over)
    return Tensor(raw, x.scalar or (not keepdims and _are_all_axes(axes, x)))


def _are_all_axes(axes: Axes, x: Tensor) -> bool:
    """It reads the shape only if it must, so that `Pool` runs on a symbol that has none."""
    if axes is None:
        return True
    return all(-len(axes) <= axis < len(axes) for axis in axes) and len(axes) == x.ndim


def _arg_extreme(name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        place = _arg_extreme(name, reshape(x, (-1,)), 0, True)
        return reshape(place, (1,) * x.ndim if keepdims else ())
    return Tensor(getattr(x.F, name)(x.raw, axis, keepdims), not keepdims and x.ndim == 1)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    weights = expand_dims(astype(mask, "float32") != 0, -1)
    total = _reduced("sum", x * weights, (1,), False)
    return total / _binary("maximum", _reduced("sum", weights, (1,), False), 1)


def power(a: Tensor | float, b: Tensor | float) -> Tensor:
    # At a base of 0, MXNet's gradient is NaN for the exponent, and for the base if that is 0.
    if isinstance(a, Tensor) and (isinstance(b, Tensor) or b == 0):
        a = a + _unary("stop_gradient", (a == 0) * (b == 0))
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return _binary("pow", a, b)
    zero = _unary("stop_gradient", a == 0)
    return where(zero, _binary("pow", a, _unary("stop_gradient", b)), _binary("pow", a + zero, b))


def prod(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    # MXNet's gradient divides by each factor, so the zeros are multiplied in apart.
    zero = _unary("stop_gradient", x == 0)
    count, zeros = (_reduced("sum", part, axes, keepdims) for part in (zero, where(zero, x, 0)))
    others = _reduced("prod", where(zero, 1, x), axes, keepdims)
    return others * ((count == 0) + (count == 1) * zeros)


def floor_divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    return _unary("floor", _binary("divide", a, b))


def remainder(a: Tensor | float, b: Tensor | float) -> Tensor:
    return a - floor_divide(a, b) * b


def where(condition: Tensor | float, a: Tensor | float, b: Tensor | float) -> Tensor:
    # The operator takes three arrays of one shape. Zeros broadcast them, and carry no NaN.
    given = [x for x in (condition, a, b) if isinstance(x, Tensor)]
    zeros = sum((full_like(x, 0) for x in given[1:]), full_like(given[0], 0))
    raws = [(zeros + x).raw for x in (condition, a, b)]
    return Tensor(zeros.F.where(*raws), zeros.scalar)


def full_like(x: Tensor, number: float) -> Tensor:
    zeros = _unary("zeros_like", _unary("stop_gradient", x))
    return zeros + number if number else zeros


def astype(x: Tensor, dtype: str) -> Tensor:
    if dtype == "bfloat16":
        raise EngineError("MXNet cannot compute in bfloat16. Use float32.")
    if dtype == "bool":
        return _binary("not_equal", x, 0)
    return _unary("cast", x, dtype=dtype) if "float" in dtype else _unary("trunc", x)


def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x / 2 * (1 + _unary("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + _unary("erf", x / math.sqrt(2)))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.F is mx.nd:
        require_same_size(x.shape, shape)
    return Tensor(x.F.reshape(x.raw, tuple(shape) or (1,)), not shape)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return Tensor(x.raw if x.scalar else x.F.expand_dims(x.raw, axis))


def squeeze(x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    axes = axis if isinstance(axis, tuple) else (axis,)
    return Tensor(x.F.squeeze(x.raw, axis=axis), _are_all_axes(axes, x))


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    padded = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    return padded if padded.shape == shape else Tensor(x.F.broadcast_to(padded.raw, shape))


def concat(arrays: Sequence[Tensor], axis: int) -> Tensor:
    return Tensor(arrays[0].F.concat(*(x.raw for x in arrays), dim=axis))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    if b.ndim == 2:
        return Tensor(a.F.dot(a.raw, b.raw))
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Tensor(a.F.batch_dot(*(broadcast_to(x, leading + x.shape[-2:]).raw for x in (a, b))))


def cumulative_sum(x: Tensor, axis: int) -> Tensor:
    return Tensor(x.F.cumsum(x.raw, axis=axis % x.ndim))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    taken = Tensor(x.F.take(x.raw, x.F.stop_gradient(indices.raw), axis=axis, mode="wrap"))
    after = x.ndim - 1 - axis % x.ndim
    return taken + _nan_outside(reshape(indices, indices.shape + (1,) * after), x.shape[axis])


def _nan_outside(indices: Tensor, count: int) -> Tensor:
    """NaN for each index out of range, as on JAX, and 0 for the others. A graph cannot raise."""
    return _unary("stop_gradient", 0 / ((indices < count) * (indices >= -count)))


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    F = x.F
    axis %= x.ndim
    sides = [(*t.shape[:axis], 1, *t.shape[axis + 1 :]) for t in (x, indices)]
    shared = np.broadcast_shapes(*sides)
    x, indices = (
        broadcast_to(t, (*shared[:axis], t.shape[axis], *shared[axis + 1 :])) for t in (x, indices)
    )
    picks = (indices._sliced(axis, slice(at, at + 1)) for at in range(indices.shape[axis]))
    places = (F.stop_gradient(pick.raw) for pick in picks)
    taken = concat([Tensor(F.pick(x.raw, at, axis, True, "wrap")) for at in places], axis)
    return taken + _nan_outside(indices, x.shape[axis])


def topk(x: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    # MXNet's sort is not stable, and has no place for NaN. So NaN becomes the only infinity, and
    # a second sort orders the indices within each run of equal elements.
    F = x.F
    count = x.shape[axis]
    wide = _unary("cast", _unary("stop_gradient", x), dtype="float64")
    keys = where(wide != wide, math.inf, _binary("minimum", wide, 1e300))
    options = {"axis": axis, "k": count, "is_ascend": not largest, "dtype": "float64"}
    ordered, indices = (Tensor(raw) for raw in F.topk(keys.raw, ret_typ="both", **options))
    if count > 1:
        before = [ordered._sliced(axis, slice(1)), ordered._sliced(axis, slice(-1))]
        runs = cumulative_sum(ordered != concat(before, axis), axis)
        indices = remainder(_unary("sort", runs * count + indices, axis=axis), count)
    return _unary("stop_gradient", astype(indices._sliced(axis, slice(k)), "float32"))


@contextmanager
def seeding_at_first_draw(reseed: Callable[[], None] | None) -> Iterator[None]:
    """Calls `reseed`, which takes milliseconds, only if code within the `with` draws."""
    token = _reseed.set(reseed)
    try:
        yield
    finally:
        _reseed.reset(token)


def _drawn(name: str, like: Tensor) -> Tensor:
    if reseed := _reseed.get():
        _reseed.set(None)
        reseed()
    return Tensor(getattr(like.F.random, name)(_unary("stop_gradient", like).raw), like.scalar)


def arange(count: int, like: Tensor) -> Tensor:
    context = {"ctx": like.raw.context} if like.F is mx.nd else {}
    return Tensor(like.F.arange(0, count, **context))


def positions(ids: Tensor) -> Tensor:
    F = ids.F
    row = F.expand_dims(F.contrib.arange_like(ids.raw, axis=1), 0)
    return Tensor(F.broadcast_like(row, ids.raw))


def one_hot(x: Tensor, count: int) -> Tensor:
    hot = Tensor(x.F.one_hot(x.F.stop_gradient(x.raw), count))
    return reshape(hot, (count,)) if x.scalar else hot


def attention(
    parts: Sequence[Tensor],
    heads: int | None,
    padding: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    # In BERT's form it reads no shape, so that a hybridized BERT runs.
    F = parts[0].F
    swap = 0, 2, 1, 3  # tokens and heads
    if not heads:
        leading = np.broadcast_shapes(*(x.shape[:-2] for x in parts))
        parts = [broadcast_to(x, leading + x.shape[-2:]) for x in parts]
    elif F is mx.nd:
        for x in parts:
            require_same_size(x.shape, (*x.shape[:2], heads, -1))
    q, k, v = (
        F.transpose(F.reshape(x.raw, (0, 0, heads, -1)), swap) if heads else x.raw for x in parts
    )
    scaled = F.contrib.div_sqrt_dim(q) if scale is None else q * scale
    given = mask, None if padding is None else expand_dims(expand_dims(padding, 1), 1)
    masks = [astype(allowed, "float32") != 0 for allowed in given if allowed is not None]
    if causal:
        queries, keys = (arange(x.shape[-2], x) for x in parts[:2])
        masks.append(2 * (keys <= expand_dims(queries, 1)) - 1)
    penalties = [(1 - astype(allowed, "float32")) * MASKED for allowed in masks]

    def attend(query: Native, key: Native, value: Native, *added: Native) -> Native:
        scores = Tensor(F.batch_dot(query, key, transpose_b=True))
        weights = _unary("softmax", sum(map(Tensor, added), scores), axis=-1)
        return F.batch_dot((dropout(weights) if dropout else weights).raw, value)

    arrays = scaled, k, v, *(penalty.raw for penalty in penalties)
    if is_long_inference(q, axis=-2) and q.ndim == 4 and q.shape[1] > 1:
        mixed = F.concat(*map(attend, *(by_head(x, q.shape[1]) for x in arrays)), dim=1)
    else:
        mixed = attend(*arrays)
    return Tensor(F.reshape(F.transpose(mixed, swap), (0, 0, -1)) if heads else mixed)


_OTHERS: dict[str, Callable[..., Tensor]] = {
    **{f.__name__: f for f in (floor_divide, remainder, where, full_like, astype, gelu, reshape)},
    **{f.__name__: f for f in (expand_dims, squeeze, broadcast_to, concat, matmul, cumulative_sum)},
    **{f.__name__: f for f in (take, take_along_axis, arange, positions, one_hot, attention)},
    "topk": topk,
    "normal": partial(_drawn, "normal_like"),
    "uniform": partial(_drawn, "uniform_like"),
    "pow": power,
    "prod": prod,
    "masked_mean": masked_mean,
    "argmax": partial(_arg_extreme, "argmax"),
    "argmin": partial(_arg_extreme, "argmin"),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < math.inf,
    "silu": lambda x: x * _unary("sigmoid", x),
    "softmax": lambda x, axis: _unary("softmax", x, axis=axis),
    "log_softmax": lambda x, axis: _unary("log_softmax", x, axis=axis),
    "permute_dims": lambda x, axes: _unary("transpose", x, axes=axes),
    "flip": lambda x, axis: _unary("flip", x, axis=axis % x.ndim),
    "repeat": lambda x, count, axis: _unary("repeat", x, repeats=count, axis=axis),
}
