"""A table whose cells are all text, whatever file it came from, and the limits of its size."""

import json
import math
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from unifreeze._cli._data._images import Embedded
from unifreeze._errors import DataError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 20_000_000
MAX_CELL = 1_000_000  # characters
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON's escapes allow them, tokenizers do not

# Each row's number, and its values by column.
Records = Generator[tuple[int, Mapping[str, object]], None, None]


class Row(NamedTuple):
    number: int  # as a spreadsheet or an editor shows it
    cells: list[str]


class ImageCell(str):
    """A cell that holds an image itself. As text, it is the image's name."""

    image: Embedded


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    start: int  # the header's row, or 0 if it has none
    rows: list[Row]
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # that a column declares


def table_of(path: Path, records: Records) -> Table:
    """Makes a table of typed values. A key that a record lacks gives an empty cell."""
    header: dict[str, None] = {}
    rows: list[Row] = []
    size = 0
    for number, record in records:
        named = {name: _text(value) for name, value in _flattened(record)}
        header.update(dict.fromkeys(named))
        lengths = list(map(len, named.values()))
        if any(lengths):
            rows.append(Row(number, [named.get(name, "") for name in header]))
        check_shape(path, len(rows), len(header))
        if max(lengths, default=0) > MAX_CELL:
            refuse_size(path, f"{MAX_CELL:,} characters in a cell of row {number}")
        size += sum(lengths)
        if size > MAX_BYTES:
            refuse_size(path, f"{MAX_BYTES // 2**20} MiB of text")
    if not rows:
        raise DataError(f'"{path}" is empty. Give a table with a row for each example.')
    for _, cells in rows:
        cells.extend([""] * (len(header) - len(cells)))
    return Table(path, list(header), 0, rows)


def check_shape(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        refuse_size(path, f"{MAX_COLUMNS:,} columns")
    if rows > MAX_ROWS:
        refuse_size(path, f"{MAX_ROWS:,} rows")
    if rows * columns > MAX_CELLS:
        refuse_size(path, f"{MAX_CELLS:,} cells")


def refuse_size(path: Path, limit: str) -> NoReturn:
    raise DataError(f'"{path}" has over {limit}, the limit for a table. Use a part of it.')


def _flattened(record: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """A record's values, with those of an object inside it under names such as "meta.source"."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _text(value: object) -> str:
    """A value as a CSV would hold it. A list is written as JSON."""
    if isinstance(value, ImageCell):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = str(value).strip().replace("\r\n", "\n").replace("\r", "\n")
    return _HALF_A_CHARACTER.sub("\ufffd", text)
