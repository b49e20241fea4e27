"""Operations that make, move or pick elements."""

from collections.abc import Sequence

from unifreeze._errors import DataError, require_whole
from unifreeze.backend import Array
from unifreeze.ops import _elementwise as each
from unifreeze.ops._dispatch import A, prepared, run


def reshape(x: A, /, shape: Sequence[int]) -> A:
    """The same elements in another shape, of which one size may be -1."""
    return run("reshape", (x,), tuple(shape))


def permute_dims(x: A, /, axes: Sequence[int]) -> A:
    """`x` with its axes in another order."""
    return run("permute_dims", (x,), tuple(axis % len(axes) for axis in axes))


def matrix_transpose(x: A, /) -> A:
    """`x` with its last two axes swapped."""
    return permute_dims(x, (*range(len(x.shape) - 2), -1, -2))


def expand_dims(x: A, /, axis: int = 0) -> A:
    """`x` with a new axis of size 1."""
    return run("expand_dims", (x,), axis)


def squeeze(x: A, /, axis: int | tuple[int, ...]) -> A:
    """`x` without some axes of size 1."""
    return run("squeeze", (x,), axis)


def broadcast_to(x: A, /, shape: Sequence[int]) -> A:
    """`x`, repeated to a larger shape."""
    return run("broadcast_to", (x,), tuple(shape))


def concat(arrays: Sequence[A], /, *, axis: int = 0) -> A:
    """Arrays joined along an axis that they have."""
    method, arrays = prepared("concat", arrays)
    return method(arrays, axis)


def stack(arrays: Sequence[A], /, *, axis: int = 0) -> A:
    """Arrays joined along a new axis."""
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


def flip(x: A, /, *, axis: int | tuple[int, ...]) -> A:
    """`x` in reverse order along some axes."""
    for one in axis if isinstance(axis, tuple | list) else (axis,):
        x = run("flip", (x,), one)
    return x


def repeat(x: A, repeats: int, /, *, axis: int) -> A:
    """Each element so many times in a row."""
    return run("repeat", (x,), repeats, axis)


def take(x: A, indices: Array, /, *, axis: int = 0) -> A:
    """The rows along an axis that a vector of indices names."""
    return run("take", (x, indices), axis)


def take_along_axis(x: Array, indices: A, /, *, axis: int = -1) -> A:
    """For each place of `indices`, which has as many axes as `x`, the element that it names."""
    return run("take_along_axis", (x, indices), axis)


def topk(x: A, /, k: int, *, axis: int = -1, largest: bool = True) -> tuple[A, A]:
    """The `k` largest or smallest elements along an axis, in order, and their indices.

    Of equal elements the earlier comes first, and NaN counts as the largest.
    """
    shape = tuple(x.shape)
    require_whole("k", k, 1, DataError)
    if axis not in range(-len(shape), len(shape)) or k > shape[axis]:
        raise DataError(f"uf.ops.topk cannot take {k} elements along axis {axis} of {shape}.")
    indices = run("topk", (x,), int(k), int(axis) % len(shape), bool(largest))
    return take_along_axis(x, indices, axis=axis), indices


def arange(n: int, /, *, like: A) -> A:
    """The whole numbers from 0 to below `n`, on the engine and device of `like`."""
    method, (like,) = prepared("arange", (like,))
    return method(n, like)


def one_hot(x: A, /, num_classes: int) -> A:
    """A new last axis in float32, which is 1 at each index. Other indices give zeros."""
    return run("one_hot", (x,), num_classes)


def tril(x: A, /, *, k: int = 0) -> A:
    """`x` with zeros above the `k`-th diagonal of its last two axes."""
    return each.where(each.less_equal(_diagonals(x), k), x, each.zeros_like(x))


def triu(x: A, /, *, k: int = 0) -> A:
    """`x` with zeros below the `k`-th diagonal of its last two axes."""
    return each.where(each.greater_equal(_diagonals(x), k), x, each.zeros_like(x))


def _diagonals(x: A) -> A:
    """For each place of a matrix, its column minus its row."""
    rows, columns = (arange(size, like=x) for size in x.shape[-2:])
    return each.subtract(columns, expand_dims(rows, 1))


def positions(ids: A) -> A:
    """0, 1, 2, ... along each sequence. Unlike `arange`, it reads no shape."""
    return run("positions", (ids,))
