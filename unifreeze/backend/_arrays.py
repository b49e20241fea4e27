"""An engine's arrays, as `uf.ops` computes with them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from unifreeze._dtypes import numpy_type
from unifreeze.backend._structure import Array

MASKED = -1e4  # added to attention scores. It fits 16-bit floats, and its exponential is 0.
_SAME = """abs negative exp expm1 log log1p sqrt sin cos tanh sign floor ceil isnan isfinite
    logical_not add subtract multiply divide floor_divide remainder maximum minimum equal not_equal
    less less_equal greater greater_equal logical_and logical_or where matmul reshape expand_dims
    squeeze broadcast_to flip repeat take take_along_axis full_like einsum"""
_NAMES = {name: name for name in _SAME.split()}
_NAMES |= {"pow": "power", "permute_dims": "transpose", "concat": "concatenate"}
_NAMES["cumulative_sum"] = "cumsum"
_REDUCTIONS = "sum", "mean", "prod", "max", "min", "argmax", "argmin"


class Tensor(Array, Protocol):
    """An array as code for every engine sees it: with a shape, slices and NumPy's operators."""

    @property
    def ndim(self) -> int: ...
    def __getitem__(self, key: object, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __add__(self, other: Self | float, /) -> Self: ...
    def __radd__(self, other: float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __rsub__(self, other: float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __rmul__(self, other: float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...
    def __rtruediv__(self, other: float, /) -> Self: ...
    def __pow__(self, other: Self | float, /) -> Self: ...
    def __rpow__(self, other: float, /) -> Self: ...
    def __matmul__(self, other: Self, /) -> Self: ...
    def __le__(self, other: Self | float, /) -> Self: ...
    def __eq__(self, other: object, /) -> Self: ...  # type: ignore[override]
    def __ne__(self, other: object, /) -> Self: ...  # type: ignore[override]


class Arrays(ABC):
    """Has a method for each operation of `uf.ops` that the core does not make from others.

    An operation whose method is missing is refused by name. The methods take their arguments by
    position:

    - `(x)`: abs, negative, exp, expm1, log, log1p, sqrt, sin, cos, tanh, sign, floor, ceil, isnan,
      isfinite, logical_not, relu, sigmoid, silu, stop_gradient, normal, uniform.
    - `(x1, x2)`, of which one may be a number: add, subtract, multiply, divide, floor_divide,
      remainder, pow, maximum, minimum, equal, not_equal, less, less_equal, greater, greater_equal,
      logical_and, logical_or, matmul.
    - `(x, axis, keepdims)`: sum, mean, prod, max, min, argmax, argmin.
    - `(x, axis)`: softmax, log_softmax, cumulative_sum, expand_dims, squeeze, flip.
    - `(x, shape)`, or an order of axes: reshape, broadcast_to, permute_dims.
    - `(x, indices, axis)`: take, take_along_axis.
    - `where(condition, x1, x2)`, `concat(arrays, axis)`, `repeat(x, repeats, axis)`,
      `astype(x, name)`, `full_like(x, number)`, `one_hot(x, count)`, `gelu(x, approximate)`
      and `arange(count, like)`.
    - `topk(x, k, axis, largest)` gives only the indices. The earlier of equal elements comes
      first, and NaN counts as the largest.
    - `positions(ids)` numbers the tokens of each sequence from 0.
    - `masked_mean(x, mask)` is the mean over axis 1.
    - `attention((query, key, value), heads, padding, mask, causal, scale, dropout)`. `dropout` is
      None or a `Child` to call. For a fused kernel, `native_of` gives the engine's layer behind it.

    Within `Stepper.step`, normal and uniform must follow the step's seed, in the loss too.

    `softplus(x)`, `logsumexp(x, axes, keepdims)` and `einsum(equation, *operands)` are optional.
    That equation has an arrow and no "...", and its operands need no broadcasting.
    So is `after(result, x)`, which gives `x` and keeps a compiler from making it before `result`.
    """

    groups_heads = False  # `attention` takes keys of fewer heads, so the core need not repeat them

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether it is one of this engine's arrays, or stands for one in a trace."""

    @abstractmethod
    def convert(self, array: NDArray[np.generic], like: Any) -> object:
        """A NumPy array as the engine's constant, on the device and in the float type of `like`."""


Floats = NDArray[np.floating[Any]]
Dropout = Callable[[Floats], Floats]


class NumpyArrays(Arrays):
    """The operations in NumPy, or in a library `xp` that has its functions, such as `jax.numpy`."""

    def __init__(self, xp: ModuleType = np) -> None:
        self.xp = xp

    def __getattr__(self, name: str) -> Callable[..., Floats]:
        if name in _REDUCTIONS:
            return lambda x, axis, keepdims: getattr(self.xp, name)(x, axis=axis, keepdims=keepdims)
        if name in _NAMES:
            return getattr(self.xp, _NAMES[name])
        raise AttributeError(name)

    def owns(self, array: object) -> bool:
        return isinstance(array, np.ndarray | np.generic)

    def convert(self, array: NDArray[np.generic], like: Array) -> Array:
        return array

    def astype(self, x: Array, dtype: str) -> Array:
        return self.xp.asarray(x).astype(dtype)

    def arange(self, count: int, like: Array) -> Array:
        return self.xp.arange(count)

    def positions(self, ids: Array) -> Array:
        return self.xp.broadcast_to(self.xp.arange(ids.shape[1]), ids.shape)

    def one_hot(self, x: Array, count: int) -> Array:
        return (self.xp.asarray(x)[..., None] == self.xp.arange(count)).astype("float32")

    def masked_mean(self, x: Floats, mask: Floats) -> Floats:
        weights = (mask != 0)[..., None].astype(x.dtype)
        return (x * weights).sum(1) / self.xp.maximum(weights.sum(1), 1)

    def topk(self, x: Floats, k: int, axis: int, largest: bool) -> Array:
        xp = self.xp
        if not largest:
            return xp.take(self._stable_argsort(x, axis), xp.arange(k), axis)
        # Sorted from the far end and read backwards, equal elements keep their order.
        last = np.shape(x)[axis] - 1
        order = self._stable_argsort(xp.flip(x, axis), axis)
        return last - xp.take(order, last - xp.arange(k), axis)

    def _stable_argsort(self, x: Floats, axis: int) -> Array:
        return np.argsort(x, axis, kind="stable")

    def normal(self, like: Floats) -> Floats:
        return np.asarray(np.random.standard_normal(np.shape(like)), _float_type(like))

    def uniform(self, like: Floats) -> Floats:
        dtype = _float_type(like)
        steps = 2 ** (np.finfo(dtype).nmant + 1)  # a finer number could be rounded up to 1
        return (np.floor(np.random.random(np.shape(like)) * steps) / steps).astype(dtype)

    def stop_gradient(self, x: Array) -> Array:
        return x

    def relu(self, x: Floats) -> Floats:
        return np.maximum(x, 0)

    def sigmoid(self, x: Floats) -> Floats:
        return np.exp(-np.logaddexp(0, np.negative(x)))

    def silu(self, x: Floats) -> Floats:
        return x * self.sigmoid(x)

    def gelu(self, x: Floats, approximate: str) -> Floats:
        x = np.asarray(x)
        if approximate == "tanh":
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return (x / 2 * np.vectorize(math.erfc, "d")(-x / math.sqrt(2))).astype((x / 2).dtype)

    def softmax(self, x: Floats, axis: int) -> Floats:
        return np.exp(self.log_softmax(x, axis))

    def log_softmax(self, x: Floats, axis: int) -> Floats:
        shifted = x - np.max(x, axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

    def attention(
        self,
        parts: Sequence[Floats],
        heads: int | None,
        padding: Floats | None,
        mask: Floats | None,
        causal: bool,
        scale: float | None,
        dropout: Dropout | None,
    ) -> Floats:
        # jax.nn.dot_product_attention takes no dropout, and XLA fuses these lines as it does those.
        q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) if heads else x for x in parts)
        q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
        masks = []
        if padding is not None:
            masks.append(padding[:, None, None] != 0)
        if mask is not None:
            masks.append(mask != 0)
        if causal:  # it counts twice, so that a query among left padding sees no later keys either
            masks.append(2 * np.tri(q.shape[-2], k.shape[-2]) - 1)
        # Made before the ways for long and short texts part, since a frozen prefix may end at one
        # of these, and what it gives for a short text must also serve a wide batch.
        penalties = [(1 - allowed.astype("float32")) * MASKED for allowed in masks]
        mixed = self._attend(q, k, v, penalties, causal, dropout)
        return mixed.swapaxes(1, 2).reshape(*parts[0].shape[:2], -1) if heads else mixed

    def _attend(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        penalties: list[Floats],
        causal: bool,
        drop: Dropout | None,
    ) -> Floats:
        weights = self.softmax(self._scores(q, k, penalties), -1).astype(v.dtype)
        return (drop(weights) if drop else weights) @ v

    def _scores(self, q: Floats, k: Floats, penalties: list[Floats]) -> Floats:
        scores = q @ k.swapaxes(-1, -2)
        scores = scores.astype(self.xp.promote_types(scores.dtype, "float32"))
        for penalty in penalties:
            scores = scores + penalty
        return scores


def _float_type(like: Floats) -> np.dtype[np.floating[Any]]:
    dtype = np.asarray(like).dtype
    return dtype if dtype.kind == "f" else numpy_type("float32")


# For each type of operand, the name and the `Arrays` of its engine. Plain numbers have none.
# `uf.ops` adds the types that it meets.
array_owners: dict[type, tuple[str, Arrays] | None] = dict.fromkeys((bool, int, float, type(None)))
