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


def columns_of(data: DataSet, nested_targets: bool = False) -> object:
    """The form of one example, with a `Column` in the place of each of its fields.

    With `nested_targets`, dicts and lists of arrays among the targets have a column for each part.
    """
    if not len(data):
        raise DataError("The data holds no example. Pass at least one.")
    first = data[0]
    augmentation = _augmentation_of(data, first)
    # Evaluation and prediction keep to the first view. Training turns to each epoch's.
    reader = _Reader(data._at(0) if isinstance(data, Views) else data, augmentation, first)
    target: tuple[object] | None = None  # the keys that lead to nested targets
    if nested_targets and isinstance(first, Mapping):
        target = ("labels",)
    elif nested_targets and isinstance(first, tuple | list) and len(first) > 1:
        target = (len(first) - 1,)

    def columns(part: object, keys: tuple[object, ...]) -> object:
        nests = keys[:1] == target
        # Any other dict describes one example, as a detector's labels do, and stays whole.
        if isinstance(part, Mapping) and (nests or keys in ((), (0,))):
            return {name: columns(part[name], (*keys, name)) for name in part}
        splits_list = not keys or (nests and not _is_numbers(part))
        if isinstance(part, tuple) or (isinstance(part, list) and splits_list):
            parts = tuple(columns(each, (*keys, at)) for at, each in enumerate(part))
            return part._make(parts) if nests and hasattr(part, "_make") else parts
        return Column(reader, keys, () if isinstance(part, Mapping) else _numbers(part).shape)

    return columns(first, ())


def _is_numbers(part: object) -> bool:
    """Whether it is plain numbers, in lists or tuples of any depth, which make one array."""
    if isinstance(part, list | tuple):
        return all(map(_is_numbers, part))
    return np.isscalar(part)


def _augmentation_of(data: DataSet, first: object) -> Augmentation:
    """How it augments, as further reads of its first example show."""
    if isinstance(data, Views):
        return Augmentation.VIEWS
    digest = example_digest(first)
    varies = any(example_digest(data[0]) != digest for _ in range(_REREADS))
    return Augmentation.FRESH if varies else Augmentation.NONE


class _Reader:
    """Reads each example once for a batch, so that its fields agree under random augmentation."""

    def __init__(self, data: DataSet, augmentation: Augmentation, first: Any) -> None:
        self.data = data
        self.first = first  # the example whose form all must have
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
        first = self._reader.first
        for key in self._keys:
            if isinstance(first, list):
                _require_length(len(first), fields, rows)
            fields = [field[key] for field in fields]
            first = first[key]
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


def _require_length(length: int, lists: list[Any], rows: Rows) -> None:
    for row, each in zip(rows, lists, strict=True):
        if len(each) != length:
            raise DataError(
                f"Example 0 has a list of {length} parts, and example {row} one of {len(each)}. "
                "Pad them to one length, or pass a loader that makes the batches."
            )


def _numbers(field: object) -> NDArray[np.generic]:
    array = field.asnumpy() if hasattr(field, "asnumpy") else np.asarray(field)
    if array.dtype.kind in "OSUMm":
        raise DataError(
            f"An example holds {field!r:.40}, where numbers are needed. Tokenize texts, number the "
            "classes from 0, and leave out what the model does not take."
        )
    return array
