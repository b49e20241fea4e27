"""JSON Lines: a file with one object to a line."""

import json
from contextlib import closing
from pathlib import Path

from unifreeze._cli._data._lines import lines_of
from unifreeze._cli._data._table import Records
from unifreeze._errors import DataError

_FORM = (
    'Write one object to a line, as in {"text": "Fine", "label": "good"}. '
    'pandas does so with to_json(path, orient="records", lines=True).'
)


def json_records(path: Path, encoding: str | None) -> Records:
    decoder = json.JSONDecoder(object_pairs_hook=_unique, strict=False)  # allows a tab in a text
    with closing(lines_of(path, encoding)) as lines:
        for number, line in enumerate(lines, 1):
            line = line.strip()
            if not line:
                continue
            if not line.startswith("{"):
                found = "a list, not an object" if line.startswith("[") else "no JSON object"
                raise DataError(f'Line {number} of "{path}" starts {found}. {_FORM}')
            try:
                record = decoder.decode(line)
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 column", "column")
                raise DataError(
                    f'Cannot read line {number} of "{path}": {cause}. {_FORM}'
                ) from None
            yield number, record


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a key that is given twice. JSON would keep the last without a word."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record
