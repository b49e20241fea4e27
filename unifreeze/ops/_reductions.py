"""Operations over axes. `axis=None` means all of them."""

import math
from typing import Any

from unifreeze._errors import DataError
from unifreeze.ops import _elementwise as each
from unifreeze.ops._dispatch import run

Axes = int | tuple[int, ...] | None


def _several(axis: Any) -> Any:
    if axis in ((), []):
        raise DataError("Engines differ on an empty tuple of axes. Name one, or None for all.")
    return axis if axis is None else tuple(axis) if isinstance(axis, tuple | list) else (axis,)


def sum(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """The sum."""
    return run("sum", (x,), _several(axis), keepdims)


def mean(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """The mean."""
    return run("mean", (x,), _several(axis), keepdims)


def prod(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """The product."""
    return run("prod", (x,), _several(axis), keepdims)


def max(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """The largest element."""
    return run("max", (x,), _several(axis), keepdims)


def min(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """The smallest element."""
    return run("min", (x,), _several(axis), keepdims)


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """Where the largest element lies."""
    return run("argmax", (x,), axis, keepdims)


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """Where the smallest element lies."""
    return run("argmin", (x,), axis, keepdims)


def var(x: Any, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Any:
    """The variance, as a sum of squares over the number of elements less `correction`."""
    squares = each.square(each.subtract(x, mean(x, axis=axis, keepdims=True)))
    spread = mean(squares, axis=axis, keepdims=keepdims)
    if not correction:
        return spread
    count = math.prod(x.shape if axis is None else (x.shape[at] for at in _several(axis)))
    return each.multiply(spread, count / (count - correction) if count > correction else math.nan)


def std(x: Any, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Any:
    """The square root of `var`. Where that is 0, so is its gradient, as in PyTorch."""
    spread = var(x, axis=axis, correction=correction, keepdims=keepdims)
    flat = each.equal(spread, 0)
    return each.where(flat, 0.0, each.sqrt(each.where(flat, 1.0, spread)))


def any(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """Whether some element is not zero."""
    return each.greater(sum(each.not_equal(x, 0), axis=axis, keepdims=keepdims), 0)


def all(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """Whether no element is zero."""
    return each.equal(sum(each.equal(x, 0), axis=axis, keepdims=keepdims), 0)


def cumulative_sum(x: Any, /, *, axis: int = -1) -> Any:
    """The sums up to each element."""
    return run("cumulative_sum", (x,), axis)


def softmax(x: Any, /, axis: int = -1) -> Any:
    """`exp(x)`, scaled to sum to 1."""
    return run("softmax", (x,), axis)


def log_softmax(x: Any, /, axis: int = -1) -> Any:
    """The logarithm of `softmax`, without its overflow."""
    return run("log_softmax", (x,), axis)
