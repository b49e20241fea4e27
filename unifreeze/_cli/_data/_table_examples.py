"""Examples from the rows of a table: texts or image files, and their labels."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._examples import (
    DataSet,
    Example,
    Kind,
    make_data_set,
    make_multi_label_set,
    make_regression_set,
    names_in,
)
from unifreeze._cli._data._images import SUFFIXES, Embedded, ImageFile
from unifreeze._cli._data._labels import (
    clean,
    in_order,
    read_classes,
    read_label_sets,
    read_numbers,
)
from unifreeze._cli._data._table import ImageCell, Table
from unifreeze._cli._data._table_parts import divided
from unifreeze._cli._tasks import Label, MultiLabel, Regression
from unifreeze._errors import DataError, listing

_SEPARATOR = re.compile(r"[,;|\t]")
_SAMPLE = 20  # rows, by which the folder of the images is found

Content = str | tuple[str, str] | ImageFile  # a text, a pair of texts, or an image file


def read_labelled(path: Path, columns: Columns, wanted: Kind | None) -> DataSet:
    table = columns.read(path, labelled=True)
    label_at = columns.find(table, "label")
    kind, at = columns.inputs(table, wanted)
    second = columns.second(table, kind, at)
    read = [at] if second is None else [at, second]
    if label_at in read:
        name = table.header[label_at]
        raise DataError(f'"{name}" cannot hold both {kind}s and labels. Name another.')
    unused = columns.unused(table, kind, {*read, label_at})
    numeric = columns.task == Regression.name
    table, held, notes = divided(table, columns.parts(table), label_at, numeric)
    empty = [str(number) for number, cells in table.rows if not all(cells[n] for n in read)]
    if kind == "text" and 0 < len(empty) < len(table.rows):
        lacking = "hold no text" if second is None else "lack a text"
        notes.append(f"Passed over, as they {lacking}: rows {listing(empty)}.")
        table = replace(table, rows=[r for r in table.rows if all(r.cells[n] for n in read)])
    contents = contents_in(table, kind, at, second)
    labels, remarks = _labels(table, label_at, columns.task)
    names = (name for label in labels for name in names_in(label))
    order = in_order(names, table.classes.get(table.header[label_at], ()))
    notes += [*_glued(table, set(order)), *remarks, *unused]
    training: list[Example] = []
    held_out: list[Example] = []
    for (number, _), content, label in zip(table.rows, contents, labels, strict=True):
        part = held_out if number in held else training
        part.append(Example(label, _key(content), content, f"row\u00a0{number}"))
    if numeric:
        name = table.header[label_at]
        return make_regression_set(str(path), kind, training, held_out, name, notes)
    make = make_multi_label_set if columns.task == MultiLabel.name else make_data_set
    return make(str(path), kind, training, held_out, order, notes)


def contents_in(table: Table, kind: Kind, at: int, second: int | None) -> Sequence[Content]:
    """Each row's input, which is a pair if there is a `second` column of texts."""
    firsts = inputs_in(table, kind, at)
    if second is None:
        return firsts
    seconds = inputs_in(table, kind, second)
    return [(str(one), str(other)) for one, other in zip(firsts, seconds, strict=True)]


def inputs_in(table: Table, kind: Kind, at: int) -> Sequence[str | ImageFile]:
    """The texts in a column, or the image files that it holds or names."""
    if not any(cells[at] for _, cells in table.rows):
        raise DataError(
            f'"{table.path}" has nothing below "{table.header[at]}". Give each {kind} a row.'
        )
    if kind == "text":
        return [clean(cells[at]) for _, cells in table.rows]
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


def _glued(table: Table, labels: set[str]) -> list[str]:
    """A note on cells that seem to hold several rows, as two stray quotes make them."""

    def holds_rows(cell: str) -> bool:
        lines = [_SEPARATOR.split(line) for line in cell.split("\n") if line]
        rows = sum(len(line) > 1 and not labels.isdisjoint(map(str.strip, line)) for line in lines)
        return rows >= max(len(lines) - 1, 1)

    found = [str(n) for n, cells in table.rows if any("\n" in c and holds_rows(c) for c in cells)]
    if not (found and table.start):  # only a CSV has quotes that can stray
        return []
    return [
        f"A cell seems to hold several rows, in row {listing(found)}. If a text there starts with "
        "a quote of its own, put quotes around the text, and double those inside it."
    ]


def _file(folder: Path, name: str) -> ImageFile | None:
    if isinstance(name, ImageCell):
        return name.image
    paths = (folder / spelling for spelling in _spellings(name))
    return next(filter(os.path.isfile, paths), None) if name else None  # which never raises


def _spellings(name: str) -> Iterator[str]:
    """The names that a cell may mean: with other slashes, other accents, or a suffix added."""
    yield name
    name = name.replace("\\", "/")
    yield from (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    yield from (name + suffix for suffix in SUFFIXES)


def _labels(table: Table, at: int, task: str | None) -> tuple[Sequence[Label], list[str]]:
    """Each row's label as the task takes it, and notes."""
    if task == Regression.name:
        return read_numbers(table, at), []
    if task == MultiLabel.name:
        return read_label_sets(table, at)
    return read_classes(table, at, chosen=task is not None)


def _key(content: Content) -> str:
    if isinstance(content, tuple):
        return repr(content)
    if isinstance(content, Embedded):
        return content.key
    return content if isinstance(content, str) else f"{content.name} {content.stat().st_size}"
