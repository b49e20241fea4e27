"""What users pass as data, turned into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError
from unifreeze.backend import Batch, leaves_in, map_leaves


def make_batch(x: Any, y: Any, loss: Any) -> Batch:
    """One batch from `x` (an array, a tuple or a dict of named inputs) and its targets."""
    if loss == "model" and y is not None:
        raise DataError('loss="model" takes no y. Put the targets in x, often as "labels".')
    if y is None and loss != "model" and isinstance(loss, str):
        if not (isinstance(x, Mapping) and "labels" in x):
            raise DataError(f'The loss "{loss}" needs targets. Pass them as y, or (x, y) pairs.')
        x, y = {name: value for name, value in x.items() if name != "labels"}, x["labels"]
    target = y if isinstance(y, Mapping) or _is_several(y) else _array(y)
    if isinstance(x, Mapping):
        return Batch((), {name: _array(value) for name, value in x.items()}, target)
    return Batch(tuple(map(_array, x)) if _is_several(x) else (_array(x),), {}, target)


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The `x` and `y` of one batch that was given as one argument."""
    if isinstance(batch, Mapping):
        return batch, None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise DataError("batch must be an (x, y) pair, or a dict that holds the targets too.")
    return batch[0], batch[1]


def arrays_in(batch: Batch) -> list[Any]:
    """The arrays that have one row for each example."""
    return [leaf for leaf in leaves_in(batch) if getattr(leaf, "shape", ())]


def size_of(batch: Batch) -> int:
    for first in (*batch.inputs, *batch.named.values()):
        if shape := getattr(first, "shape", ()):
            return int(shape[0])
    return next((int(array.shape[0]) for array in arrays_in(batch)), 1)


def take(tree: Any, rows: NDArray[Any]) -> Any:
    return map_leaves(lambda leaf: leaf[rows] if getattr(leaf, "shape", ()) else leaf, tree)


@dataclass
class BatchIndices:
    """One batch: given whole, or as rows of a data set that are read only if they are needed."""

    source: Batch
    rows: NDArray[Any] | None = None
    stand_in: bool = False  # it only keeps a process busy, and counts for nothing

    @property
    def size(self) -> int:
        return size_of(self.source) if self.rows is None else len(self.rows)

    @cached_property
    def batch(self) -> Batch:
        if self.rows is None:
            return self.source
        return Batch(self.pick(self.source.inputs), self.pick(self.source.named), self.target)

    @cached_property
    def target(self) -> Any:
        return self.pick(self.source.target)

    def labels(self, loss: Any) -> Any:
        """The targets, also where the model takes them as an input."""
        return self.pick(self.source.named.get("labels")) if loss == "model" else self.target

    def pick(self, part: Any) -> Any:
        return part if self.rows is None else take(part, self.rows)


@dataclass(frozen=True)
class Arrays:
    """A data set that is held whole."""

    whole: Batch
    size: int
    batch_size: int

    def count(self) -> int | None:
        return -(-self.size // self.batch_size)

    def batches(self, order: np.random.Generator | None) -> Iterator[BatchIndices]:
        rows = np.arange(self.size) if order is None else order.permutation(self.size)
        for at in range(0, self.size, self.batch_size):
            yield BatchIndices(self.whole, rows[at : at + self.batch_size])


@dataclass(frozen=True)
class Stream:
    """Batches as an iterable gives them."""

    source: Iterable[Any]
    loss: Any

    def count(self) -> int | None:
        try:
            return len(self.source) if isinstance(self.source, Sized) else None
        except TypeError:  # a DataLoader over a data set without a length
            return None

    def batches(self, order: np.random.Generator | None) -> Iterator[BatchIndices]:
        empty = True
        for batch in self.source:
            empty = False
            yield BatchIndices(make_batch(*_split(batch, self.loss), self.loss))
        if empty:
            raise DataError("The data gave no batch. Pass at least one.")


def read_data(data: Any, loss: Any, batch_size: int, passes: int = 1) -> Arrays | Stream:
    if isinstance(data, Mapping):
        return _arrays(make_batch(data, None, loss), batch_size)
    if isinstance(data, tuple | list) and len(data) == 2 and _is_pair(data, loss):
        return _arrays(make_batch(data[0], data[1], loss), batch_size)
    if hasattr(data, "shape") or isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise DataError(
            f"Cannot train or evaluate on a bare {type(data).__name__}. "
            "Pass an (x, y) pair of arrays, or an iterable of such batches."
        )
    if passes > 1 and isinstance(data, Iterator):
        raise DataError(
            "This iterator can be read only once, but every epoch needs it. "
            "Pass a list or a DataLoader, or call fit once for each epoch."
        )
    return Stream(data, loss)


def _arrays(whole: Batch, batch_size: int) -> Arrays:
    sizes = [int(array.shape[0]) for array in arrays_in(whole)]
    if len(set(sizes)) > 1:
        raise DataError(f"The arrays hold different numbers of examples: {sizes}. Make them equal.")
    if not sizes or not sizes[0]:
        raise DataError("The data holds no example. Pass at least one.")
    return Arrays(whole, sizes[0], batch_size)


def _is_pair(data: Any, loss: Any) -> bool:
    """Whether two things are inputs and targets, rather than two batches."""
    x, y = data
    if hasattr(x, "shape") or hasattr(y, "shape"):
        return True
    if isinstance(y, Mapping):
        return loss != "model" and isinstance(x, Mapping) and x.keys() != y.keys()
    return isinstance(y, list | tuple) and not any(hasattr(part, "shape") for part in y[-1:])


def _split(batch: Any, loss: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list):
        return batch, None
    if loss == "model" or len(batch) < 2:
        return (batch[0] if len(batch) == 1 else tuple(batch)), None
    return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]


def _is_several(x: Any) -> bool:
    # A DataLoader turns a tuple of inputs into a list.
    return isinstance(x, tuple) or (isinstance(x, list) and bool(x) and _has_rows(x[0]))


def _has_rows(x: Any) -> bool:
    return bool(getattr(x, "shape", ()))


def _array(x: Any) -> Any:
    if not (isinstance(x, list) or hasattr(x, "to_numpy")):  # lists, and pandas
        return x
    try:
        return np.asarray(x)
    except ValueError:
        raise DataError("The examples differ in length. Pad them to one length.") from None
