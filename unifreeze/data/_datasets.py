"""A set of examples, such as a torch `Dataset`, as arrays that are read when they are indexed."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError
from unifreeze.backend import Rows
from unifreeze.data._augmented import Augmentation, DataSet, MayAugment, example_digest
from unifreeze.data._views import Views

_REREADS = 3  # of the first example, since an augmentation may leave it as it is by chance


def is_data_set(data: object) -> TypeGuard[DataSet]:
    """Whether it gives examples by number, and is neither an array nor an iterable."""
    cls = type(data)
    indexed = hasattr(cls, "__len__") and hasattr(cls, "__getitem__")
    return indexed and not hasattr(cls, "__iter__") and not hasattr(data, "shape")


def columns_of(data: DataSet) -> object:
    """The form of one example, with a `Column` in the place of each of its fields."""
    if not len(data):
        raise DataError("The data holds no example. Pass at least one.")
    first = data[0]
    augmentation = _augmentation_of(data, first)
    # Evaluation and prediction keep to the first view. Training turns to each epoch's.
    reader = _Reader(data._at(0) if isinstance(data, Views) else data, augmentation)

    def columns(part: object, keys: tuple[object, ...]) -> object:
        # A dict among the labels describes one example, as a detector's does, and stays whole.
        if isinstance(part, Mapping) and keys in ((), (0,)):
            return {name: columns(part[name], (*keys, name)) for name in part}
        if isinstance(part, tuple) or (isinstance(part, list) and not keys):
            return tuple(columns(each, (*keys, at)) for at, each in enumerate(part))
        return Column(reader, keys, () if isinstance(part, Mapping) else _numbers(part).shape)

    return columns(first, ())


def _augmentation_of(data: DataSet, first: object) -> Augmentation:
    """How it augments, as further reads of its first example show."""
    if isinstance(data, Views):
        return Augmentation.VIEWS
    digest = example_digest(first)
    varies = any(example_digest(data[0]) != digest for _ in range(_REREADS))
    return Augmentation.FRESH if varies else Augmentation.NONE


class _Reader:
    """Reads each example once for a batch, so that its fields agree under random augmentation."""

    def __init__(self, data: DataSet, augmentation: Augmentation) -> None:
        self.data = data
        self.augmentation = augmentation
        self._rows: Rows | None = None
        self._examples: list[Any] = []

    def examples(self, rows: Rows) -> list[Any]:
        if rows is not self._rows:
            self._examples = [self.data[int(row)] for row in rows]
            self._rows = rows
        return self._examples


class Column(MayAugment):
    """One field of all examples. It has a shape, and indexing it by rows reads them."""

    def __init__(self, reader: _Reader, keys: tuple[object, ...], shape: tuple[int, ...]) -> None:
        self._reader, self._keys = reader, keys
        self._shape = (len(reader.data), *shape)
        self.augmentation = reader.augmentation

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def begin_epoch(self, epoch: int) -> None:
        if isinstance(views := self._reader.data, Views):
            self._reader.data = views._at(epoch - 1)

    def __getitem__(self, rows: Rows) -> object:
        fields = self._reader.examples(rows)
        for key in self._keys:
            fields = [field[key] for field in fields]
        if isinstance(fields[0], Mapping):
            return fields
        arrays = [_numbers(field) for field in fields]
        if odd := [at for at, array in enumerate(arrays) if array.shape != arrays[0].shape]:
            raise DataError(
                f"Example {rows[0]} has the shape {arrays[0].shape}, and example {rows[odd[0]]} "
                f"has {arrays[odd[0]].shape}. Pad or resize them, or pass a loader that does. "
                "Pass texts as uf.data.Sequences itself, or a part of it such as texts[rows]."
            )
        return np.stack(arrays)


def _numbers(field: object) -> NDArray[np.generic]:
    array = field.asnumpy() if hasattr(field, "asnumpy") else np.asarray(field)
    if array.dtype.kind in "OSUMm":
        raise DataError(
            f"An example holds {field!r:.40}, where numbers are needed. Tokenize texts, number the "
            "classes from 0, and leave out what the model does not take."
        )
    return array
