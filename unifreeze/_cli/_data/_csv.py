"""CSV and TSV files: reading them as people save them, and writing one that stays text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from unifreeze._cli._data._lines import lines_of
from unifreeze._cli._data._table import MAX_CELL, MAX_COLUMNS, Row, Table, check_shape
from unifreeze._errors import DataError

_HEADER_WITHIN = 50  # rows
_SEPARATORS = "\t,;|"  # a tab first, so that a single column may hold commas
_NUMBER = r"-?[\d.,]+([eE][-+]?\d+)?\Z"
_FORMULA = re.compile(rf"(?!{_NUMBER})(\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r\n])")
_EXCEL_CELL = 32_000  # UTF-16 units; Excel spills what exceeds 32,767 into new rows


class _Header(NamedTuple):
    """A row that may be the header, if the table has this separator."""

    separator: str
    number: int
    last_line: int
    cells: list[str]


def read_csv(path: Path, rate: Callable[[list[str]], int], encoding: str | None) -> Table:
    """Reads a table whose header is the row in which `rate` counts the most wanted columns.

    That finds the separator too, and passes over any title above the table.
    """
    lines = partial(lines_of, path, encoding)
    csv.field_size_limit(MAX_CELL)
    found = [row for separator in _SEPARATORS for row in _headers(lines(), separator)]
    if not found:
        raise DataError(
            f'"{path}" is empty. Give a table with a header and a row for each example.'
        )
    best = max(found, key=lambda row: (rate(row.cells), len(row.cells), -row.number))
    separator, number, _, header = best
    check_shape(path, 0, len(header))
    if not rate(header):  # the caller will name the columns that there are
        return Table(path, header, number, [])

    def rows(quoting: int) -> list[Row]:
        with closing(lines()) as opened:
            return _rows(path, opened, best, quoting)

    if separator != "\t":
        return Table(path, header, number, rows(csv.QUOTE_MINIMAL))
    # Some programs write a TSV with quotes, and others without. There, two would swallow rows.
    with suppress(DataError):
        quoted = rows(csv.QUOTE_MINIMAL)
        if not any("\t" in cell and "\n" in cell for _, cells in quoted for cell in cells):
            return Table(path, header, number, quoted)
    return Table(path, header, number, rows(csv.QUOTE_NONE))


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Writes a CSV row by row, with the byte-order mark by which Excel knows it as UTF-8."""
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_as_text, row) for row in chain([header], rows))


def _as_text(cell: str | float) -> str | float:
    """Cuts a text that is too long for a spreadsheet, and escapes one that it would run."""
    if not isinstance(cell, str):
        return cell
    units = cell.encode("utf-16-le", "backslashreplace")
    if len(units) > 2 * _EXCEL_CELL:
        cell = units[: 2 * _EXCEL_CELL].decode("utf-16-le", "ignore") + "..."
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _headers(lines: Iterable[str], separator: str) -> Iterator[_Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # under the wrong separator, a quote may seem never to end
        for number, row in enumerate(islice(reader, _HEADER_WITHIN), 1):
            if cells := _trimmed(row):
                yield _Header(separator, number, reader.line_num, cells[: MAX_COLUMNS + 1])


def _rows(path: Path, lines: Iterable[str], top: _Header, quoting: int) -> list[Row]:
    separator, above, last_line, header = top
    lines = islice(lines, last_line, None)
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
                check_shape(path, len(rows), len(header))
    except csv.Error as error:
        raise DataError(
            f'Cannot read row {number + 1} of "{path}": {error}. A cell that starts with a quote '
            f"must end with one, double those inside it, and stay within {MAX_CELL:,} characters."
        ) from None
    return rows


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
