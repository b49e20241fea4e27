"""Parquet files, with the class names and the images that Hugging Face's `datasets` saves."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from unifreeze._cli._data._images import Spool, is_image_data
from unifreeze._cli._data._table import ImageCell, Records, check_shape
from unifreeze._errors import DataError

_BATCH = 64  # rows, each of which may hold a photo
_BUFFER = 2**20  # bytes; without a buffer, a whole row group is read at once


def parquet_records(path: Path, spool: Spool) -> Records:
    """The rows of a file, with classes by their names. Images go to the `spool`."""
    with _opened(path) as file:
        header = file.schema_arrow.names
        check_shape(path, file.metadata.num_rows, len(header))
        if len(set(header)) < len(header):
            raise DataError(f'"{path}" has two columns of one name. Rename one.')
        features = _features(file)
        classes = _classes(features)
        images = {name for name, feature in features.items() if feature.get("_type") == "Image"}
        batches = file.iter_batches(_BATCH, use_threads=False)
        rows = (row for batch in batches for row in zip(*map(_values, batch.columns), strict=True))
        for number, row in enumerate(rows, 1):
            record = dict(zip(header, row, strict=True))
            place = f"{path}, row {number}"
            for name, value in record.items():
                if name in classes:
                    record[name] = _named(value, classes[name], place)
                elif isinstance(value, bytes | dict):
                    record[name] = _unpacked(value, name in images, place, spool)
            yield number, record


def class_names(path: Path) -> dict[str, list[str]]:
    """The classes that a file declares, by column, in the order of their numbers."""
    with _opened(path) as file:
        return _classes(_features(file))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Given a path, pyarrow might take it for a URL.
        with path.open("rb") as raw:
            yield pq.ParquetFile(raw, buffer_size=_BUFFER, pre_buffer=False)
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise DataError(
            f'Cannot read "{path}" as Parquet: {cause}. Check the path, or fetch or save it again.'
        ) from None


def _features(file: pq.ParquetFile) -> dict[str, dict[str, object]]:
    """What `datasets` says of each column, or of the items of a column of lists."""
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    try:
        features = about.get("info", {}).get("features") or {}
        items = {name: f[0] if isinstance(f, list) else f for name, f in features.items()}
        return {name: dict(item.get("feature", item)) for name, item in items.items()}
    except (AttributeError, LookupError, TypeError):
        raise ValueError('its "huggingface" metadata is damaged') from None


def _classes(features: dict[str, dict[str, object]]) -> dict[str, list[str]]:
    classes = {}
    for column, feature in features.items():
        if feature.get("_type") == "ClassLabel" and isinstance(names := feature.get("names"), list):
            names = [str(name).strip() for name in names]
            counts = Counter(names)  # ImageNet has a bird and a machine named "crane"
            classes[column] = [
                name if name and counts[name] == 1 else f"{name} ({number})".lstrip()
                for number, name in enumerate(names)
            ]
    return classes


def _values(column: pa.Array) -> list[object]:
    if pa.types.is_float32(column.type):  # so that 0.2 does not become 0.200000003
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_timestamp(column.type):  # Python's own cannot hold nanoseconds
        column = column.cast(pa.string())
    return column.to_pylist()


def _named(value: object, names: Sequence[str], place: str) -> object:
    """The name for a class's number, or for each in a list. -1 stands for no label."""
    if isinstance(value, list):
        return [_named(item, names, place) for item in value if item != -1]
    if not isinstance(value, int):
        return value
    if not -1 <= value < len(names):
        raise DataError(
            f"The label {value} in {place} has no name: the file names {len(names)} classes. "
            "Save it again with all of their names."
        )
    return None if value == -1 else names[value]


def _unpacked(value: object, is_image: bool, place: str, spool: Spool) -> object:
    """The cell for bytes, or for a file as `datasets` stores one: its bytes, its path or both."""
    data, name = value, None
    if isinstance(value, dict):
        if "bytes" not in value or not value.keys() <= {"bytes", "path"}:
            return value
        data, name = value["bytes"], value.get("path")
    if isinstance(data, bytes) and (is_image or is_image_data(data)):
        cell = ImageCell(name or place)
        cell.image = spool.add(place, data)
        return cell
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # some databases store all text as bytes
            return value.decode()
    return name
