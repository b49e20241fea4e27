"""CSV and TSV files: reading them as people save them, and writing one that stays text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from unifreeze._errors import DataError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
_MAX_CELL = 1_000_000  # characters
_HEADER_WITHIN = 50  # rows
_SEPARATORS = "\t,;|"  # a tab first, so that a single column may hold commas
_FORMULA = re.compile(r"(?!-?[\d.]+\Z)(\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r\n])")


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: list[str]


class _Header(NamedTuple):
    """A row that may be the header, if the table has this separator."""

    separator: str
    number: int
    last_line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    start: int  # the header's row
    rows: list[Row]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_table(path: Path, rate: Callable[[list[str]], int]) -> Table:
    """Reads a table whose header is the row in which `rate` counts the most wanted columns.

    That finds the separator too, and passes over any title above the table.
    """
    lines = _lines(path)
    csv.field_size_limit(_MAX_CELL)
    found = [row for separator in _SEPARATORS for row in _headers(lines, separator)]
    if not found:
        raise DataError(
            f'"{path}" is empty. Give a table with a header and a row for each example.'
        )
    best = max(found, key=lambda row: (rate(row.cells), len(row.cells), -row.number))
    separator, number, last_line, header = best
    if not rate(header):  # the caller will name the columns that there are
        return Table(path, header, number, [])
    rows = partial(_rows, path, lines[last_line:], number, header, separator)
    if separator != "\t":
        return Table(path, header, number, rows(csv.QUOTE_MINIMAL))
    # Some programs write a TSV with quotes, and others without. There, two would swallow rows.
    with suppress(DataError):
        quoted = rows(csv.QUOTE_MINIMAL)
        if not any("\t" in cell and "\n" in cell for _, cells in quoted for cell in cells):
            return Table(path, header, number, quoted)
    return Table(path, header, number, rows(csv.QUOTE_NONE))


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_as_text, row) for row in (header, *rows))


def _as_text(cell: str | float) -> str | float:
    """Escapes a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1) if path.stat().st_size <= MAX_BYTES else None
    except OSError as error:
        raise DataError(f'Cannot read "{path}": {error.strerror}. Check the path.') from None
    if raw is None or len(raw) > MAX_BYTES:
        raise DataError(
            f'"{path}" is larger than {MAX_BYTES // 2**20} MiB, the limit for a table. '
            "Use a part of it."
        )
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, or what a byte-order mark says
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(
            f'Line {line} of "{path}" is not UTF-8. Save the table as "CSV UTF-8".'
        ) from None
    return list(io.StringIO(text, newline=None))


def _headers(lines: list[str], separator: str) -> Iterator[_Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # under the wrong separator, a quote may seem never to end
        for number, row in enumerate(islice(reader, _HEADER_WITHIN), 1):
            if cells := _trimmed(row):
                yield _Header(separator, number, reader.line_num, cells)


def _rows(
    path: Path, lines: list[str], above: int, header: list[str], separator: str, quoting: int
) -> list[Row]:
    options = {"delimiter": separator, "skipinitialspace": True, "quoting": quoting}
    reader = csv.reader(lines, strict=True, **options)  # type: ignore[arg-type]
    rows: list[Row] = []
    number = above
    try:
        for number, row in enumerate(reader, above + 1):
            cells = _trimmed(row)
            if len(cells) > len(header):
                raise DataError(
                    f'Row {number} of "{path}" has {len(cells)} cells, and its header '
                    f"{len(header)}. Put quotes around a text that holds {separator!r}, and name "
                    "every column."
                )
            if cells and cells != header:  # tables that were joined repeat their header
                rows.append(Row(number, cells + [""] * (len(header) - len(cells))))
            if len(rows) > MAX_ROWS:
                raise DataError(
                    f'"{path}" has over {MAX_ROWS:,} rows, the limit for a table. Use a part of it.'
                )
    except csv.Error as error:
        raise DataError(
            f'Cannot read row {number + 1} of "{path}": {error}. A cell that starts with a quote '
            f"must end with one, double those inside it, and stay within {_MAX_CELL:,} characters."
        ) from None
    return rows


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
