"""Which reader a table's file takes, and a table that is stored as one file for each part."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from unifreeze._cli._data._csv import read_csv
from unifreeze._cli._data._examples import HELD_OUT_NAMES, TRAINING_NAMES
from unifreeze._cli._data._images import Spool
from unifreeze._cli._data._json_lines import json_records
from unifreeze._cli._data._table import Records, Table, table_of
from unifreeze._errors import DataError

_CSV = (".csv", ".tsv", ".tab", ".txt")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_CSV, *_JSON_LINES, *_PARQUET)
_SHARD = re.compile(r"-\d+-of-\d+.*")  # as in train-00000-of-00004


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_table(path: Path, rate: Callable[[list[str]], int], encoding: str | None) -> Table:
    """Reads a file, or the `part_files` of a folder. `rate` finds a CSV's header."""
    spool = Spool()
    if path.is_dir():
        parts = part_files(path)
        first = next(iter(parts))
        path /= f"*{first.suffix}"
        records = _joined(parts, encoding, spool)
    elif path.suffix.lower() in _CSV:
        return read_csv(path, rate, encoding)
    else:
        first = path
        records = _records(path, encoding, spool)
    with closing(records):
        table = table_of(path, records)
    if first.suffix.lower() not in _PARQUET:
        return table
    from unifreeze._cli._data._parquet import class_names  # pyarrow is optional

    return replace(table, classes=class_names(first))


def part_files(folder: Path) -> dict[Path, str]:
    """A folder's Parquet or JSON Lines files to train on and to hold out, each with its part."""
    if (folder / "train.csv").exists() or (folder / "train.tsv").exists():
        return {}
    for suffix in (".parquet", ".jsonl"):
        found = {file: _SHARD.sub("", file.stem).lower() for file in folder.glob(f"*{suffix}")}
        if suffix == ".parquet":  # as in train/0000.parquet
            found |= {file: file.parent.name.lower() for file in folder.glob("*/[0-9]*.parquet")}
        if training := _first_part(found, TRAINING_NAMES):
            return training | _first_part(found, HELD_OUT_NAMES)
    return {}


def _first_part(files: dict[Path, str], names: Sequence[str]) -> dict[Path, str]:
    first = next((name for name in names if name in files.values()), None)
    return {file: part for file, part in sorted(files.items()) if part == first}


def _joined(parts: dict[Path, str], encoding: str | None, spool: Spool) -> Records:
    """The rows of all files, numbered through, with each one's part in the first column."""
    above = 0
    for file, part in parts.items():
        number = 0
        for number, record in _records(file, encoding, spool):
            rest = {name: value for name, value in record.items() if name != "split"}
            yield above + number, {"split": part, **rest}
        above += number


def _records(path: Path, encoding: str | None, spool: Spool) -> Records:
    if path.suffix.lower() in _JSON_LINES:
        return json_records(path, encoding)
    try:
        from unifreeze._cli._data._parquet import parquet_records
    except ImportError as error:
        raise DataError(
            f'Reading "{path}" needs pyarrow ({error}). '
            'Install unifreeze with its "parquet" extra, or run: pip install "pyarrow<26"'
        ) from None
    return parquet_records(path, spool)
