"""One freeze or unfreeze, and its `rows=`: indices, a range, a slice or a boolean mask."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Literal, cast

import numpy as np

from unifreeze._errors import SelectionError
from unifreeze._policy._selectors import Selector, select

Rows = slice | tuple[int, ...] | tuple[bool, ...]
Axis = int | Literal["out", "in"] | None


@dataclass(frozen=True)
class Rule:
    """One freeze or unfreeze."""

    free: bool
    selector: Selector | None  # None covers the whole block
    rows: Rows | None = None
    origin: str = field(default="", compare=False)  # where it came from, such as a schedule stage
    axis: Axis = None
    # A rule from a file, or from an older pickle, means the first axis wherever it names none.
    strict: bool = field(default=False, compare=False)

    @staticmethod
    def of(free: bool, selectors: tuple[object, ...], rows: object, axis: object = None) -> Rule:
        """The rule for the arguments of a call of `freeze` or `unfreeze`."""
        selector = select(*selectors) if selectors else None
        parsed = None if rows is None else parse_rows(rows)
        return Rule(free, selector, parsed, axis=parse_axis(axis), strict=True)

    def __post_init__(self) -> None:
        if self.rows is None and self.axis is not None:
            raise SelectionError("axis says along which axis the rows lie. Give rows too.")

    def __str__(self) -> str:
        arguments = [] if self.selector is None else [repr(self.selector)]
        if self.rows is not None:
            arguments.append("rows=...")
        if self.axis is not None:
            arguments.append(f"axis={self.axis!r}".replace("'", '"'))
        return f"{'unfreeze' if self.free else 'freeze'}({', '.join(arguments)})"


def parse_axis(axis: object) -> Axis:
    if isinstance(axis, int | np.integer) and not isinstance(axis, bool):
        return int(axis)
    if axis is None or (isinstance(axis, str) and axis in ("out", "in")):
        return cast(Axis, axis)
    raise SelectionError(f'axis takes a whole number, "out" or "in", not {axis!r:.60}.')


def parse_rows(rows: object) -> Rows:
    """An immutable copy of what the user gave, before any value is known."""
    if isinstance(rows, slice):
        return _plain_slice(rows)
    if isinstance(rows, set | frozenset):
        rows = sorted(rows)
    elif hasattr(rows, "tolist"):  # also reads arrays that live on an accelerator
        rows = rows.tolist()
    if isinstance(rows, list | tuple) and len({isinstance(r, bool | np.bool_) for r in rows}) > 1:
        raise SelectionError("rows mixes numbers and booleans. Give either indices or a mask.")
    try:
        array = np.atleast_1d(np.asarray(rows))
    except ValueError:
        array = np.empty((0, 0))
    if array.shape == (0,):
        raise SelectionError("rows is empty. List some rows, or leave it out to cover them all.")
    if array.ndim != 1 or array.dtype.kind not in "biu":
        raise SelectionError(
            "rows takes a flat list of whole numbers, a range, a slice or a boolean mask, "
            f"not {str(rows)[:60]}."
        )
    return tuple(array.tolist())


def pick_rows(rows: Rows, path: str, count: int) -> frozenset[int]:
    """The indices that `rows` picks among a value's `count` rows, none of them negative."""
    if isinstance(rows, slice):
        picked = frozenset(range(count)[rows])
    elif isinstance(rows[0], bool):
        if len(rows) != count:
            raise SelectionError(
                f'The mask has {len(rows)} entries, but "{path}" has {count} rows. '
                "Give one entry for each row."
            )
        picked = frozenset(index for index, on in enumerate(rows) if on)
    elif outside := [row for row in rows if not -count <= row < count]:
        raise SelectionError(
            f'Row {outside[0]} is out of range: "{path}" has {count} rows. '
            "Add rows first with parameter.grow(n)."
        )
    else:
        picked = frozenset(row % count for row in rows)
    if not picked:
        raise SelectionError(f'rows picks none of the {count} rows of "{path}". Pick at least one.')
    return picked


def _plain_slice(rows: slice) -> slice:
    bounds = (rows.start, rows.stop, rows.step)
    try:
        plain = slice(*(None if bound is None else operator.index(bound) for bound in bounds))
        plain.indices(0)
    except (TypeError, ValueError):
        raise SelectionError(
            f"A slice of rows takes whole numbers and a step other than 0, not {rows}."
        ) from None
    return plain
