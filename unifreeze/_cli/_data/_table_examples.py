"""Examples from the rows of a table: texts or image files, and their labels."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._csv import Table
from unifreeze._cli._data._examples import (
    HELD_OUT_NAMES,
    TRAINING_NAMES,
    DataSet,
    Example,
    Kind,
    make_data_set,
)
from unifreeze._cli._data._images import SUFFIXES
from unifreeze._errors import DataError, listing

_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?")  # as pandas and spreadsheets write whole numbers
# What pandas, databases and spreadsheets put in an empty cell. "NA" may be a class among words.
_MISSING = re.compile(r"|nan|NaN|NULL|#N/A|#[A-Z/0]+[!?]")
_MISSING_NUMBER = ("na", "n/a", "none", "null", "inf")
_SEPARATOR = re.compile(r"[,;|\t]")
_SAMPLE = 20  # rows, by which the folder of the images is found


def read_labelled(path: Path, columns: Columns, wanted: Kind | None) -> DataSet:
    table = columns.read(path, labelled=True)
    label_at = columns.find(table, "label")
    kind, at = columns.inputs(table, wanted)
    if at == label_at:
        raise DataError(f'"{table.header[at]}" cannot hold both {kind}s and labels. Name another.')
    table, held, notes = _divided(table, columns.parts(table))
    empty = [str(number) for number, cells in table.rows if not cells[at]]
    if kind == "text" and 0 < len(empty) < len(table.rows):
        notes.append(f"Passed over, as they hold no text: rows {listing(empty)}.")
        table = replace(table, rows=[row for row in table.rows if row.cells[at]])
    contents = inputs_in(table, kind, at)
    labels = _labels(table, label_at)
    notes += _glued(table, set(labels))
    training: list[Example] = []
    held_out: list[Example] = []
    for (number, _), content, label in zip(table.rows, contents, labels, strict=True):
        part = held_out if number in held else training
        part.append(Example(label, _key(content), content, f"row\u00a0{number}"))
    order = sorted(set(labels))
    if all(map(_WHOLE.fullmatch, order)):
        order.sort(key=lambda label: float(label.replace(",", ".")))
    return make_data_set(str(path), kind, training, held_out, order, notes)


def inputs_in(table: Table, kind: Kind, at: int) -> Sequence[str | Path]:
    """The texts in a column, or the image files that it names."""
    if not any(cells[at] for _, cells in table.rows):
        raise DataError(
            f'"{table.path}" has nothing below "{table.header[at]}". Give each {kind} a row.'
        )
    if kind == "text":
        return [_clean(cells[at]) for _, cells in table.rows]
    names = [cells[at] for _, cells in table.rows]
    home = table.path.parent
    stem = table.path.stem
    below = (stem, f"{stem}_images", f"{stem}/{stem}", "images", "train")
    folders = [home, *(home / name for name in below), Path()]
    folder = max(folders, key=lambda f: sum(bool(_file(f, name)) for name in names[:_SAMPLE]))
    files = [_file(folder, name) for name in names]
    missing = [
        f'"{cells[at]:.200}" in row {number}'
        for (number, cells), file in zip(table.rows, files, strict=True)
        if file is None
    ]
    if missing:
        raise DataError(
            f'"{table.path}" names files that are not in "{folder}": {listing(missing)}. '
            "Give paths from the table's own folder, or remove those rows."
        )
    return [file for file in files if file]


def _divided(table: Table, at: int | None) -> tuple[Table, set[int], list[str]]:
    """The rows to use, the numbers of those among them that are held out, and notes."""
    if at is None:
        return table, set(), []
    column = table.header[at]
    parts = {number: cells[at].lower() for number, cells in table.rows}
    found = set(parts.values())
    held = next((name for name in HELD_OUT_NAMES if name in found), None)
    if held is None or found.isdisjoint(TRAINING_NAMES):
        note = f'"{column}" is not used, as it does not mark rows as "train" and "val" or "test".'
        return table, set(), [note]
    notes = [f'The rows with "{held}" under "{column}" are held out.']
    if unused := found - {held, *TRAINING_NAMES}:
        names = listing([f'"{name}"' for name in sorted(unused)])
        notes.append(f"Passed over, as neither the training part nor the held-out one: {names}.")
    rows = [row for row in table.rows if parts[row.number] not in unused]
    return replace(table, rows=rows), {n for n, part in parts.items() if part == held}, notes


def _glued(table: Table, labels: set[str]) -> list[str]:
    """A note on cells that seem to hold several rows, as two stray quotes make them."""

    def holds_rows(cell: str) -> bool:
        lines = [_SEPARATOR.split(line) for line in cell.split("\n") if line]
        rows = sum(len(line) > 1 and not labels.isdisjoint(map(str.strip, line)) for line in lines)
        return rows >= max(len(lines) - 1, 1)

    found = [str(n) for n, cells in table.rows if any("\n" in c and holds_rows(c) for c in cells)]
    if not found:
        return []
    return [
        f"A cell seems to hold several rows, in row {listing(found)}. If a text there starts with "
        "a quote of its own, put quotes around the text, and double those inside it."
    ]


def _file(folder: Path, name: str) -> Path | None:
    paths = (folder / spelling for spelling in _spellings(name))
    return next(filter(os.path.isfile, paths), None) if name else None  # which never raises


def _spellings(name: str) -> Iterator[str]:
    """The names that a cell may mean: with other slashes, other accents, or a suffix added."""
    yield name
    name = name.replace("\\", "/")
    yield from (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    yield from (name + suffix for suffix in SUFFIXES)


def _labels(table: Table, at: int) -> list[str]:
    labels = [_clean(cells[at]) for _, cells in table.rows]
    missing = set(filter(_MISSING.fullmatch, set(labels)))
    vague = {label for label in set(labels) if label.lower() in _MISSING_NUMBER}
    rest = set(labels) - missing - vague
    if rest and all(map(_WHOLE.fullmatch, rest)):
        labels = [_WHOLE.sub(r"\1", label) for label in labels]
        missing |= vague
    if empty := [str(number) for number, cells in table.rows if cells[at] in missing]:
        rows = "rows" if len(empty) > 1 else "row"
        raise DataError(
            f'"{table.path}" has no label in {rows} {listing(empty)}. '
            f'Put a class under "{table.header[at]}" there, or remove what has none.'
        )
    first: dict[str, tuple[str, int]] = {}
    for label, (number, _) in zip(labels, table.rows, strict=True):
        likeness = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".\0").split())
        other, row = first.setdefault(likeness, (label, number))
        if other != label:
            raise DataError(
                f'"{table.path}" has the label "{other}" in row {row}, and "{label}" in row '
                f"{number}. Spell them alike, or if they are two classes, further apart."
            )
    return labels


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\u00a0", " ")


def _key(content: str | Path) -> str:
    return content if isinstance(content, str) else f"{content.name} {content.stat().st_size}"
