"""Operations that make, move or pick elements."""

from collections.abc import Sequence
from typing import Any

from unifreeze.ops import _elementwise as each
from unifreeze.ops._dispatch import prepared, run


def reshape(x: Any, /, shape: Sequence[int]) -> Any:
    """The same elements in another shape, of which one size may be -1."""
    return run("reshape", (x,), tuple(shape))


def permute_dims(x: Any, /, axes: Sequence[int]) -> Any:
    """`x` with its axes in another order."""
    return run("permute_dims", (x,), tuple(axis % len(axes) for axis in axes))


def matrix_transpose(x: Any, /) -> Any:
    """`x` with its last two axes swapped."""
    return permute_dims(x, (*range(x.ndim - 2), -1, -2))


def expand_dims(x: Any, /, axis: int = 0) -> Any:
    """`x` with a new axis of size 1."""
    return run("expand_dims", (x,), axis)


def squeeze(x: Any, /, axis: int | tuple[int, ...]) -> Any:
    """`x` without some axes of size 1."""
    return run("squeeze", (x,), axis)


def broadcast_to(x: Any, /, shape: Sequence[int]) -> Any:
    """`x`, repeated to a larger shape."""
    return run("broadcast_to", (x,), tuple(shape))


def concat(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    """Arrays joined along an axis that they have."""
    method, arrays = prepared("concat", arrays)
    return method(arrays, axis)


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    """Arrays joined along a new axis."""
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


def flip(x: Any, /, *, axis: int | tuple[int, ...]) -> Any:
    """`x` in reverse order along some axes."""
    for one in axis if isinstance(axis, tuple | list) else (axis,):
        x = run("flip", (x,), one)
    return x


def repeat(x: Any, repeats: int, /, *, axis: int) -> Any:
    """Each element so many times in a row."""
    return run("repeat", (x,), repeats, axis)


def take(x: Any, indices: Any, /, *, axis: int = 0) -> Any:
    """The rows along an axis that a vector of indices names."""
    return run("take", (x, indices), axis)


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    """For each place of `indices`, which has as many axes as `x`, the element that it names."""
    return run("take_along_axis", (x, indices), axis)


def arange(n: int, /, *, like: Any) -> Any:
    """The whole numbers from 0 to below `n`, on the engine and device of `like`."""
    method, (like,) = prepared("arange", (like,))
    return method(n, like)


def one_hot(x: Any, /, num_classes: int) -> Any:
    """A new last axis in float32, which is 1 at each index. Other indices give zeros."""
    return run("one_hot", (x,), num_classes)


def tril(x: Any, /, *, k: int = 0) -> Any:
    """`x` with zeros above the `k`-th diagonal of its last two axes."""
    return each.where(each.less_equal(_diagonals(x), k), x, each.zeros_like(x))


def triu(x: Any, /, *, k: int = 0) -> Any:
    """`x` with zeros below the `k`-th diagonal of its last two axes."""
    return each.where(each.greater_equal(_diagonals(x), k), x, each.zeros_like(x))


def _diagonals(x: Any) -> Any:
    """For each place of a matrix, its column less its row."""
    rows, columns = (arange(size, like=x) for size in x.shape[-2:])
    return each.subtract(columns, expand_dims(rows, 1))


def positions(ids: Any) -> Any:
    """0, 1, 2, ... along each sequence. Unlike `arange`, it reads no shape."""
    return run("positions", (ids,))
