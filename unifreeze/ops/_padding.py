"""`pad`, made of operations that every backend has."""

from collections.abc import Sequence
from numbers import Real
from typing import Literal

import numpy as np

from unifreeze._errors import DataError
from unifreeze.ops import _elementwise as each
from unifreeze.ops._dispatch import A
from unifreeze.ops._shapes import arange, concat, take

_MODES = "constant", "edge", "reflect", "wrap"


def pad(
    x: A,
    /,
    pad_width: Sequence[tuple[int, int]],
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    constant_values: float = 0,
) -> A:
    """`x` made longer by one `(before, after)` for each axis, as by NumPy's `pad`.

    The modes "edge" and "wrap" are PyTorch's "replicate" and "circular".
    """
    if mode not in _MODES:
        raise DataError(f"uf.ops.pad takes one of the modes {', '.join(_MODES)}, not {mode!r}.")
    if not isinstance(constant_values, Real | np.bool_):
        raise DataError(
            f"uf.ops.pad takes one number as constant_values, not {constant_values!r:.40}. "
            "For another number on each side, pad twice."
        )
    if constant_values and mode != "constant":
        raise DataError(f'uf.ops.pad has no use for constant_values in the mode "{mode}".')
    for axis, (before, after) in enumerate(_pairs(pad_width, x.shape)):
        if not (before or after):
            continue
        if mode == "constant":
            head = [_filler(x, before, axis, constant_values)] if before else []
            tail = [_filler(x, after, axis, constant_values)] if after else []
            x = concat([*head, x, *tail], axis=axis)
        else:
            size = x.shape[axis]
            places = each.subtract(arange(before + size + after, like=x), before)
            x = take(x, _within(places, size, mode), axis=axis)
    return x


def _pairs(pad_width: Sequence[tuple[int, int]], shape: tuple[int, ...]) -> list[list[int]]:
    """The widths, checked. NumPy and PyTorch read a flat list differently, so that is refused."""
    widths = np.asarray(pad_width, object)
    whole = all(isinstance(width, int | np.integer) and width >= 0 for width in widths.flat)
    if widths.shape != (len(shape), 2) or not whole:
        example = [(0, 0)] * (len(shape) - 1) + [(1, 2)]
        raise DataError(
            "uf.ops.pad takes a pair of whole numbers, 0 or more, for each axis of "
            f"{tuple(shape)}, not {pad_width!r:.60}. For the last axis only, write {example}."
        )
    return widths.astype(int).tolist()


def _filler(x: A, width: int, axis: int, number: float) -> A:
    """One number, in the type and shape of `x` but for the width along an axis."""
    return each.full_like(take(x, each.zeros_like(arange(width, like=x)), axis=axis), number)


def _within(places: A, size: int, mode: str) -> A:
    """For each place on a longer axis, the index from which a mode fills it."""
    if mode == "wrap":
        return each.remainder(places, size)
    if mode == "edge" or size == 1:
        return each.clip(places, 0, size - 1)
    period = 2 * (size - 1)
    backwards = each.negative(places)
    return each.minimum(each.remainder(places, period), each.remainder(backwards, period))
