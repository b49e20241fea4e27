"""What users pass as data, turned into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._digests import array_digest, joined_digest
from unifreeze._errors import DataError
from unifreeze.backend import Batch, leaves_in, map_leaves
from unifreeze.data._datasets import columns_of, is_data_set
from unifreeze.losses import CrossEntropy


def make_batch(x: Any, y: Any, loss: Any) -> Batch:
    """One batch from `x` (an array, a tuple or a dict of named inputs) and its targets."""
    if loss == "model" and y is not None:
        raise DataError('loss="model" takes no y. Put the targets in x, often as "labels".')
    if y is None and reads_labels(loss):
        if not (isinstance(x, Mapping) and "labels" in x):
            raise DataError(f'The loss "{loss}" needs targets. Pass them as y, or (x, y) pairs.')
        x, y = {name: value for name, value in x.items() if name != "labels"}, x["labels"]
    elif y is None and callable(loss) and isinstance(x, Mapping):
        y = x.get("labels")  # the model gets them too, since the function may read its loss
    nested = isinstance(y, Mapping) or _is_several(y)
    if nested and reads_labels(loss):
        raise DataError(
            f"This loss needs its targets as one array, not a {type(y).__name__} of several. "
            "Stack them, or pass a function: loss=lambda outputs, y: ..."
        )
    target = y if nested else _array(y)
    if isinstance(x, Mapping):
        return Batch((), {name: _array(value) for name, value in x.items()}, target)
    return Batch(tuple(map(_array, x)) if _is_several(x) else (_array(x),), {}, target)


def reads_labels(loss: Any) -> bool:
    """Whether it is one of the library's losses on logits and targets."""
    return isinstance(loss, CrossEntropy) or (isinstance(loss, str) and loss != "model")


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The `x` and `y` of one batch that was given as one argument."""
    if isinstance(batch, Mapping):
        return batch, None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise DataError("batch must be an (x, y) pair, or a dict that holds the targets too.")
    return batch[0], batch[1]


def arrays_in(batch: Batch) -> list[Any]:
    """The arrays that have one row for each example."""
    parts = (*batch.inputs, *batch.named.values(), batch.target)
    leaves = (leaf for part in parts if not _is_records(part) for leaf in leaves_in(part))
    return [leaf for leaf in leaves if getattr(leaf, "shape", ())]


def size_of(batch: Batch) -> int:
    for first in (*batch.inputs, *batch.named.values()):
        if shape := getattr(first, "shape", ()):
            return int(shape[0])
    return next((int(array.shape[0]) for array in arrays_in(batch)), 1)


def take(tree: Any, rows: NDArray[Any]) -> Any:
    if isinstance(tree, Batch):
        return Batch(*(take(part, rows) for part in (tree.inputs, tree.named, tree.target)))
    if type(tree) is dict:
        return {name: take(part, rows) for name, part in tree.items()}
    if _is_records(tree):
        return [tree[row] for row in rows]
    return map_leaves(lambda leaf: _rows_of(leaf, rows) if _has_rows(leaf) else leaf, tree)


def in_native_order(leaf: Any) -> Any:
    """No engine takes an array of the other byte order."""
    swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative
    return leaf.astype(leaf.dtype.newbyteorder("=")) if swapped else leaf


def _rows_of(array: Any, rows: NDArray[Any]) -> Any:
    if type(array).__module__.startswith("h5py"):  # which reads rows only in rising order
        rising, places = np.unique(rows, return_inverse=True)
        return _array(array[rising][places])
    return in_native_order(array[rows])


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
    joins: bool = False  # a last example that would be alone joins the batch before it

    def count(self) -> int | None:
        return -(-self.size // self.batch_size) - (self.joins and self.leaves_one)

    @property
    def leaves_one(self) -> bool:
        return self.size > self.batch_size and self.size % self.batch_size == 1

    def fingerprint(self) -> str:
        """Tells it from other data, by what is cheap to read."""
        held = [array for array in arrays_in(self.whole) if isinstance(array, np.ndarray)]
        sampled = [array[:: max(len(array) // 8, 1)] for array in held]
        sampled += [array for array in held if array.ndim == 1]
        shapes = [tuple(array.shape) for array in arrays_in(self.whole)]
        return joined_digest([str((self.batch_size, shapes)), *map(array_digest, sampled)]).hex()

    def batches(self, order: "np.random.Generator | None") -> Iterator[BatchIndices]:
        rows = np.arange(self.size) if order is None else order.permutation(self.size)
        starts = range(0, self.size, self.batch_size)[: self.count()]
        for at, end in zip(starts, [*starts[1:], self.size], strict=True):
            yield BatchIndices(self.whole, rows[at:end])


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

    def fingerprint(self) -> str:
        listed = self.source[:1] if isinstance(self.source, list | tuple) else ()
        held = (leaf for leaf in leaves_in(listed) if isinstance(leaf, np.ndarray))
        return joined_digest([str(self.count()), *map(array_digest, held)]).hex()

    def batches(self, order: "np.random.Generator | None") -> Iterator[BatchIndices]:
        empty = True
        for batch in self.source:
            empty = False
            yield BatchIndices(make_batch(*split_pair(batch, self.loss), self.loss))
        if empty:
            raise DataError("The data gave no batch. Pass at least one.")


def read_data(data: Any, loss: Any, batch_size: int, passes: int = 1) -> Arrays | Stream:
    if is_data_set(data):
        return _arrays(make_batch(*split_pair(columns_of(data), loss), loss), batch_size)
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
    whole = Batch(whole.inputs, whole.named, _with_arrays(whole.target))
    sizes = [int(array.shape[0]) for array in arrays_in(whole)]
    sizes += [len(part) for part in (*whole.named.values(), whole.target) if _is_records(part)]
    if len(set(sizes)) > 1:
        raise DataError(f"The arrays hold different numbers of examples: {sizes}. Make them equal.")
    if not sizes or not sizes[0]:
        raise DataError("The data holds no example. Pass at least one.")
    return Arrays(whole, sizes[0], batch_size)


def _with_arrays(nest: Any) -> Any:
    """A nest whose lists of numbers are arrays, so that each batch gets its own rows of them."""
    if isinstance(nest, Mapping):
        return {name: _with_arrays(part) for name, part in nest.items()}
    if _is_several(nest):
        parts = [_with_arrays(part) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    return _array(nest)


def _is_pair(data: Sequence[Any], loss: Any) -> bool:
    """Whether two things are inputs and targets, rather than two batches, which look alike."""
    x, y = data
    if hasattr(x, "shape") or hasattr(y, "shape"):
        return True
    if isinstance(x, Mapping) and isinstance(y, Mapping):
        alike = loss == "model" or x.keys() == y.keys()
    else:
        alike = _form(x) == _form(y) and _form(y) is not None
    if not alike:
        return isinstance(y, Mapping | list | tuple)
    takes_nests = callable(loss) and not reads_labels(loss)
    sizes = {leaf.shape[0] for leaf in leaves_in(data) if _has_rows(leaf)}
    if takes_nests and isinstance(data, tuple) and len(sizes) == 1:
        raise DataError(
            "This tuple could be inputs and targets, or two batches. Pass batches in a list. "
            'Or give the targets names of their own, as in (x, {"first": y1, "second": y2}).'
        )
    return False


def _form(nest: Any) -> object:
    """How it nests arrays, and their numbers of axes. None where it holds no array."""
    if hasattr(nest, "shape"):
        return len(nest.shape)
    if isinstance(nest, Mapping) or _is_records(nest):
        return "named"
    parts = nest if isinstance(nest, tuple | list) else ()
    forms = tuple(map(_form, parts))
    return forms if any(form is not None for form in forms) else None


def split_pair(batch: Any, loss: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list):
        return batch, None
    if loss == "model" or len(batch) < 2:
        return (batch[0] if len(batch) == 1 else tuple(batch)), None
    return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]


def _is_several(x: Any) -> bool:
    # A DataLoader turns a tuple of inputs into a list.
    return isinstance(x, tuple) or (isinstance(x, list) and bool(x) and _has_rows(x[0]))


def _is_records(x: Any) -> bool:
    """A dict for each example, as a detector's labels are."""
    return isinstance(x, list) and bool(x) and isinstance(x[0], Mapping)


def _has_rows(x: Any) -> bool:
    return bool(getattr(x, "shape", ()))


def _array(x: Any) -> Any:
    if (isinstance(x, list) or hasattr(x, "to_numpy")) and not _is_records(x):  # and pandas
        try:
            x = np.asarray(x)
        except ValueError:
            raise DataError("The examples differ in length. Pad them to one length.") from None
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype.kind == "O" and all(isinstance(each, Real | np.bool_) for each in x.flat):
        x = np.array(x.tolist())
    if x.dtype.kind in "OSUMm":
        raise DataError(
            f"The data holds {x.flat[0] if x.size else x.dtype!r:.40}, where numbers are needed. "
            "Tokenize texts, and number the classes from 0, as with "
            "np.unique(y, return_inverse=True)."
        )
    return x if isinstance(x, np.memmap) else in_native_order(x)
