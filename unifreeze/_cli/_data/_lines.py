"""The lines of a text file, one at a time, so that a file over a limit is never held whole."""

import io
import json
from collections.abc import Generator
from pathlib import Path

from unifreeze._cli._data._table import MAX_BYTES, refuse_size
from unifreeze._errors import DataError

_MAX_LINES = 10_000_000  # a cell may hold many
_MAX_LINE = 10_000_000  # characters


def lines_of(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """Without an `encoding`, the file is UTF-8, or what its byte-order mark says."""
    number = 0
    try:
        if path.stat().st_size > MAX_BYTES:
            refuse_size(path, f"{MAX_BYTES // 2**20} MiB")
        if not path.is_file():
            raise DataError(f'"{path}" cannot be read twice, as a table must. Save it to a file.')
        with path.open("rb") as raw:
            encoding = encoding or json.detect_encoding(raw.peek()[:4])
            with io.TextIOWrapper(raw, encoding) as file:
                while line := file.readline(_MAX_LINE + 1):
                    number += 1
                    if len(line) > _MAX_LINE:
                        refuse_size(path, f"{_MAX_LINE:,} characters in line {number}")
                    if number > _MAX_LINES:
                        refuse_size(path, f"{_MAX_LINES:,} lines")
                    yield line.lstrip("\ufeff")  # files that were joined repeat the mark
    except OSError as error:
        raise DataError(f'Cannot read "{path}": {error.strerror}. Check the path.') from None
    except LookupError:
        raise DataError(
            f'There is no encoding "{encoding}". Give --encoding one such as cp1252 or shift_jis.'
        ) from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # it is about a chunk of many lines
            number += error.object.count(b"\n", 0, error.start)
        name = str(encoding).upper().removesuffix("-SIG")
        raise DataError(
            f'Line {number + 1} of "{path}" is not {name}. Save the table as UTF-8, or name its '
            "encoding, as in --encoding cp1252 for Excel's CSV in Western Europe and America."
        ) from None
