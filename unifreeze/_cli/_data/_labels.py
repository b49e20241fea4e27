"""A table's column of labels, read as classes, as numbers, or as several labels to a row."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from unifreeze._cli._data._table import Row, Table
from unifreeze._errors import DataError, listing

_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?")  # as pandas and spreadsheets write whole numbers
_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2},\d{3}")
_LARGEST = 1e30  # a head holds its numbers in float32
# What pandas, databases and spreadsheets put in an empty cell. "NA" may be a class among words.
_MISSING = re.compile(r"|nan|NaN|NULL|#N/A|#[A-Z/0]+[!?]")
_MISSING_NUMBER = ("na", "n/a", "none", "null")
_NO_CLASS = (*_MISSING_NUMBER, "inf")
_SEPARATORS = ";|,"  # between labels; a comma last, since a label may hold one
_LIST = re.compile(r"\[(.*)\]", re.DOTALL)
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")  # as Python and NumPy print lists
_YES, _NO = {"1", "1.0", "true"}, {"0", "0.0", "false", ""}
_MOST_CLASSES = 20  # with more, labels that look like another task's need a --task


def read_classes(table: Table, at: int, chosen: bool) -> tuple[list[str], list[str]]:
    """Each row's class, and notes. Unless `chosen` by --task, they may not look like another."""
    labels = _filled(table, at, _NO_CLASS)
    if all(map(_WHOLE.fullmatch, set(labels))):
        labels = [_WHOLE.sub(r"\1", label) for label in labels]
    declared = set(table.classes.get(table.header[at], ())).issuperset(labels)
    notes = [] if chosen or declared else _doubts(table, at, labels)
    _require_distinct(table, [(label,) for label in labels])
    return labels, notes


def read_numbers(table: Table, at: int) -> list[float]:
    """Each row's number, which may have a decimal comma."""
    cells = _filled(table, at, _MISSING_NUMBER)
    fix = "Give plain numbers, such as 1234.5."
    commas = [cell for cell in cells if "," in cell]
    if commas and (all(map(_THOUSANDS.fullmatch, commas)) or any("." in cell for cell in cells)):
        raise DataError(
            f'In "{commas[0]:.40}" under "{table.header[at]}" in "{table.path}", the comma may '
            f"mark thousands or decimals. {fix}"
        )
    numbers = []
    for cell, (row, _) in zip(cells, table.rows, strict=True):
        plain = cell.replace(",", ".").replace("\u2212", "-")
        if not (_NUMBER.fullmatch(cell) and abs(float(plain)) < _LARGEST):
            raise DataError(
                f'"{table.path}" has "{cell:.40}" under "{table.header[at]}" in row {row}, and '
                f"--task regression needs a number of less than {_LARGEST:g}. {fix}"
            )
        numbers.append(float(plain))
    return numbers


def read_label_sets(table: Table, at: int) -> tuple[list[tuple[str, ...]], list[str]]:
    """Each row's labels, and notes. A cell holds a list, or names with a separator between."""
    cells = [clean(cells[at]) for _, cells in table.rows]
    cells = ["" if _MISSING.fullmatch(cell) else cell for cell in cells]
    rows, note = _parted(cells)
    widths = set(map(len, rows))
    rows = [[_WHOLE.sub(r"\1", x) if _WHOLE.fullmatch(x) else x for x in row] for row in rows]
    if len(widths) == 1 and min(widths) > 1 and {x for row in rows for x in row} == {"0", "1"}:
        rows = [[str(place) for place, mark in enumerate(row) if mark == "1"] for row in rows]
        note = "Each row has a 0 or 1 for every label, so the labels are named by their places."
    sets = [tuple(sorted(set(row) - {""})) for row in rows]
    _require_distinct(table, sets)
    notes = [note] if note else []
    if bare := sets.count(()):
        notes.append(f"{bare:,} of {len(sets):,} rows have no label, and are examples of none.")
    return sets, notes


def with_marks_joined(table: Table, named: Sequence[int]) -> Table:
    """The table with one column "labels" in place of its columns of 0 and 1, if it has several.

    It stays as it is if a column that is `named` like one of labels holds something else.
    """
    cells = [{row.cells[at].lower() for row in table.rows} for at in range(len(table.header))]
    marks = [at for at, own in enumerate(cells) if own <= _YES | _NO and own & _YES]
    if len(marks) < 2 or not set(named) <= set(marks):
        return table
    spelt_out = [at for at in marks if cells[at] - _YES - {""}]  # in others, empty means 0
    rest = sorted(set(range(len(table.header))) - set(marks))
    rows = []
    for number, own in table.rows:
        names = [table.header[at] for at in marks if own[at].lower() in _YES]
        joined = json.dumps(names) if any(own[at] for at in marks) else ""
        if joined and (gaps := [table.header[at] for at in spelt_out if not own[at]]):
            raise DataError(
                f'"{table.path}" has nothing under "{gaps[0]}" in row {number}. Put 0 or 1 there, '
                "or remove the row."
            )
        rows.append(Row(number, [*(own[at] for at in rest), joined]))
    return replace(table, header=[*(table.header[at] for at in rest), "labels"], rows=rows)


def in_order(names: Iterable[str], declared: Sequence[str] = ()) -> list[str]:
    """The distinct names as the file declares them, or else sorted: whole numbers by size."""
    order = sorted(set(names))
    if all(map(_WHOLE.fullmatch, order)):
        order.sort(key=lambda label: float(label.replace(",", ".")))
    places = {clean(name): place for place, name in enumerate(declared)}
    return sorted(order, key=lambda name: places.get(name, len(places)))


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\u00a0", " ")


def _filled(table: Table, at: int, gaps: Sequence[str]) -> list[str]:
    """The cells of a column. None may be empty, or among whole numbers be one of `gaps`."""
    labels = [clean(cells[at]) for _, cells in table.rows]
    missing = set(filter(_MISSING.fullmatch, set(labels)))
    vague = {label for label in set(labels) if label.lower() in gaps}
    rest = set(labels) - missing - vague
    if rest and all(map(_WHOLE.fullmatch, rest)):
        missing |= vague
    if empty := [str(number) for number, cells in table.rows if cells[at] in missing]:
        rows = "rows" if len(empty) > 1 else "row"
        raise DataError(
            f'"{table.path}" has no label in {rows} {listing(empty)}. Put one under '
            f'"{table.header[at]}" there, or remove what has none. If a row may have any number '
            "of labels, pass --task multi-label."
        )
    return labels


def _doubts(table: Table, at: int, labels: Sequence[str]) -> list[str]:
    """Refuses classes that look like another task's labels, or notes it where they only may be."""
    distinct = dict.fromkeys(labels)
    many = len(distinct) > _MOST_CLASSES
    numbers = [label for label in distinct if label.lower() not in _NO_CLASS]
    numeric = all(map(_NUMBER.fullmatch, numbers))
    broken = [label for label in numbers if not _WHOLE.fullmatch(label)]
    parted = [label for label in labels if any(mark in label for mark in _SEPARATORS)]
    if numeric and (many or broken):
        sure, example = many and bool(broken), (broken or labels)[0]
        other = "To predict a number, pass --task regression"
    elif 5 * len(parted) > len(labels) or all(map(_LIST.fullmatch, distinct)):
        sure, example = many, (parted or labels)[0]
        other = "If a row may have several labels, pass --task multi-label"
    else:
        return []
    found = f'{len(distinct):,} different labels such as "{example:.40}"'
    if sure:
        raise DataError(
            f'"{table.path}" has {found} under "{table.header[at]}", which do not look like '
            f"classes. {other}. To take each as a class, pass --task classes."
        )
    return [f"The {found} are taken as classes. {other}."]


def _parted(cells: Sequence[str]) -> tuple[list[list[str]], str]:
    """The parts of each cell, and a note on what was taken to separate them."""
    if all(_LIST.fullmatch(cell) for cell in cells if cell):
        return [_items(cell) for cell in cells], ""
    found = (mark for mark in (*_SEPARATORS, " ") if any(mark in cell for cell in cells))
    mark = next(found, _SEPARATORS[0])
    rows = [[part.strip() for part in cell.split(mark)] for cell in cells]
    return rows, f'Labels are taken to be separated by "{mark}".'


def _items(cell: str) -> list[str]:
    """The items of a list in brackets."""
    with suppress(ValueError, RecursionError):
        return [clean(str(item)).strip() for item in json.loads(cell) if item is not None]
    inner = cell[1:-1]
    if "," in inner and not inner.lstrip().startswith(("'", '"')):
        return [part.strip() for part in inner.split(",")]
    return ["".join(groups).strip() for groups in _ITEM.findall(inner)]


def _require_distinct(table: Table, rows: Sequence[Sequence[str]]) -> None:
    """Refuses two labels that differ only as "Good" and "good." do."""
    first: dict[str, tuple[str, int]] = {}
    for labels, (number, _) in zip(rows, table.rows, strict=True):
        for label in labels:
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")
            other, row = first.setdefault(" ".join(plain.split()), (label, number))
            if other != label:
                raise DataError(
                    f'"{table.path}" has the label "{other}" in row {row}, and "{label}" in row '
                    f"{number}. Spell them alike, or if they are two classes, further apart."
                )
