"""Operations over axes. `axis=None` means all of them."""

import math

import numpy as np

from unifreeze._errors import DataError
from unifreeze.ops import _elementwise as each
from unifreeze.ops._dispatch import A, offers, run

Axes = int | tuple[int, ...] | None


def _several(axis: Axes) -> tuple[int, ...] | None:
    if axis is None:
        return None
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes:
        raise DataError("Engines differ on an empty tuple of axes. Name one, or None for all.")
    return axes


def sum(x: A, /, *, axis: Axes = None, keepdims: bool = False) -> A:
    """The sum."""
    return run("sum", (x,), _several(axis), keepdims)


def mean(x: A, /, *, axis: Axes = None, keepdims: bool = False) -> A:
    """The mean."""
    return run("mean", (x,), _several(axis), keepdims)


def prod(x: A, /, *, axis: Axes = None, keepdims: bool = False) -> A:
    """The product."""
    return run("prod", (x,), _several(axis), keepdims)


def max(x: A, /, *, axis: Axes = None, keepdims: bool = False) -> A:
    """The largest element."""
    return run("max", (x,), _several(axis), keepdims)


def min(x: A, /, *, axis: Axes = None, keepdims: bool = False) -> A:
    """The smallest element."""
    return run("min", (x,), _several(axis), keepdims)


def argmax(x: A, /, *, axis: int | None = None, keepdims: bool = False) -> A:
    """Where the largest element lies."""
    return run("argmax", (x,), axis, keepdims)


def argmin(x: A, /, *, axis: int | None = None, keepdims: bool = False) -> A:
    """Where the smallest element lies."""
    return run("argmin", (x,), axis, keepdims)


def var(x: A, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> A:
    """The variance, as a sum of squares over the number of elements less `correction`."""
    squares = each.square(each.subtract(x, mean(x, axis=axis, keepdims=True)))
    spread = mean(squares, axis=axis, keepdims=keepdims)
    if not correction:
        return spread
    axes = _several(axis)
    count = math.prod(x.shape if axes is None else (x.shape[at] for at in axes))
    return each.multiply(spread, count / (count - correction) if count > correction else math.nan)


def std(x: A, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> A:
    """The square root of `var`. Where that is 0, so is its gradient, as in PyTorch."""
    spread = var(x, axis=axis, correction=correction, keepdims=keepdims)
    flat = each.equal(spread, 0)
    return each.where(flat, 0.0, each.sqrt(each.where(flat, 1.0, spread)))


def any(x: A, /, *, axis: Axes = None, keepdims: bool = False) -> A:
    """Whether some element is not zero."""
    return each.greater(sum(each.not_equal(x, 0), axis=axis, keepdims=keepdims), 0)


def all(x: A, /, *, axis: Axes = None, keepdims: bool = False) -> A:
    """Whether no element is zero."""
    return each.equal(sum(each.equal(x, 0), axis=axis, keepdims=keepdims), 0)


def cumulative_sum(x: A, /, *, axis: int = -1) -> A:
    """The sums up to each element."""
    return run("cumulative_sum", (x,), axis)


def softmax(x: A, /, axis: int = -1) -> A:
    """`exp(x)`, scaled to sum to 1."""
    return run("softmax", (x,), axis)


def log_softmax(x: A, /, axis: int = -1) -> A:
    """The logarithm of `softmax`, without its overflow."""
    return run("log_softmax", (x,), axis)


def logsumexp(x: A, /, axis: Axes = None, *, keepdims: bool = False) -> A:
    """`log(sum(exp(x)))`, without its overflow. As in PyTorch, -inf alone has a gradient of NaN."""
    if offers(x, "logsumexp"):
        return run("logsumexp", (x,), _several(axis), keepdims)
    fixed = each.stop_gradient(x)
    top = max(each.where(each.isfinite(fixed), fixed, -math.inf), axis=axis, keepdims=True)
    shift = each.where(each.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):  # -inf is a result, and no fault
        total = each.log(sum(each.exp(each.subtract(x, shift)), axis=axis, keepdims=keepdims))
    return each.add(total, shift if keepdims else sum(shift, axis=axis))


def masked_mean(x: A, mask: A) -> A:
    """Each sequence's mean over the tokens whose mask is not 0. It reads no shape and no type."""
    return run("masked_mean", (x, mask))
