"""What users pass as data, turned into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Protocol, TypeGuard

import numpy as np

from unifreeze._digests import array_digest, joined_digest
from unifreeze._errors import DataError
from unifreeze.backend import Array, Batch, Rows, leaves_in, map_leaves
from unifreeze.backend._step import Loss
from unifreeze.backend._structure import is_records
from unifreeze.data._datasets import columns_of, is_data_set
from unifreeze.losses import CrossEntropy
from unifreeze.losses._causal import CausalLM


def make_batch(x: object, y: object, loss: Loss | None) -> Batch:
    """One batch from `x` (an array, a tuple or a dict of named inputs) and its targets."""
    if loss == "model" and y is not None:
        raise DataError('loss="model" takes no y. Put the targets in x, often as "labels".')
    if y is None and reads_labels(loss):
        if not (isinstance(x, Mapping) and "labels" in x):
            raise _no_targets(x, loss)
        y = x["labels"]
        x = {name: value for name, value in x.items() if name != "labels"}
    elif y is None and callable(loss) and isinstance(x, Mapping):
        y = x.get("labels")  # the model gets them too, since the function may read its loss
    nested = isinstance(y, Mapping) or (_is_nest(y) if is_own_loss(loss) else _is_several(y))
    if nested and reads_labels(loss):
        raise DataError(
            f"This loss needs its targets as one array, not a {type(y).__name__} of several. "
            "Stack them, or pass a function: loss=lambda outputs, y: ..."
        )
    target = y if nested else _array(y)
    if isinstance(loss, CausalLM) and len(shape := getattr(target, "shape", ())) != 2:
        raise no_labels_by_token(tuple(shape))
    if isinstance(x, Mapping):
        return Batch((), {name: _array(value) for name, value in x.items()}, target)
    inputs = x if _is_several(x) else (x,)
    return Batch(tuple(map(_array, inputs)), {}, target)


def _no_targets(x: object, loss: Loss | None) -> DataError:
    fix = "Pass them as y, or (x, y) pairs."
    if isinstance(x, Mapping):
        names = ", ".join(f'"{name}"' for name in x)
        fix = f'The data holds {names}. Name the targets "labels", or pass (x, y) pairs.'
    return DataError(f'The loss "{loss}" needs targets. {fix}')


def no_labels_by_token(shape: tuple[int, ...]) -> DataError:
    return DataError(
        f"causal_lm needs a label for each token, not labels of shape {shape}. Pass the input_ids "
        'as the labels. To classify texts, use loss="cross_entropy" and a model that pools them.'
    )


def reads_labels(loss: Loss | None) -> bool:
    """Whether it is one of the library's losses on logits and targets."""
    return isinstance(loss, CrossEntropy) or (isinstance(loss, str) and loss != "model")


def is_own_loss(loss: Loss | None) -> bool:
    """Whether it is a function of the user's."""
    return callable(loss) and not reads_labels(loss)


def split_batch(batch: object) -> tuple[object, object]:
    """The `x` and `y` of one batch that was given as one argument."""
    if isinstance(batch, Mapping):
        return batch, None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise DataError("batch must be an (x, y) pair, or a dict that holds the targets too.")
    return batch[0], batch[1]


def arrays_in(batch: Batch) -> list[Array]:
    """The arrays that have one row for each example."""
    parts = (*batch.inputs, *batch.named.values(), batch.target)
    leaves = (leaf for part in parts if not is_records(part) for leaf in leaves_in(part))
    return [leaf for leaf in leaves if getattr(leaf, "shape", ())]


def no_example() -> DataError:
    return DataError("The batch holds no example. Pass at least one.")


def take(tree: object, rows: Rows) -> Any:
    """Some examples of a nest of arrays, in the same containers."""
    if isinstance(tree, Batch):
        return Batch(*(take(part, rows) for part in (tree.inputs, tree.named, tree.target)))
    if type(tree) is dict:
        return {name: take(part, rows) for name, part in tree.items()}
    if is_records(tree):
        return [tree[row] for row in rows]
    return map_leaves(lambda leaf: _rows_of(leaf, rows) if _has_rows(leaf) else leaf, tree)


def in_native_order(leaf: object) -> object:
    """An array in the machine's byte order, since no engine takes the other."""
    if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
        return leaf.astype(leaf.dtype.newbyteorder("="))
    return leaf


class _Indexable(Protocol):
    """An array of any library, or a column of a data set."""

    def __getitem__(self, rows: Rows, /) -> "_Indexable": ...


def _rows_of(array: _Indexable, rows: Rows) -> object:
    if type(array).__module__.startswith("h5py"):  # which reads rows only in rising order
        rising, places = np.unique(rows, return_inverse=True)
        return _array(array[rising][places])
    return in_native_order(array[rows])


@dataclass
class BatchIndices:
    """One batch: given whole, or as rows of a data set that are read only if they are needed."""

    source: Batch
    rows: Rows | None = None
    stand_in: bool = False  # it only keeps a process busy, and counts for nothing

    @property
    def size(self) -> int:
        return self.source.size if self.rows is None else len(self.rows)

    @cached_property
    def batch(self) -> Batch:
        if self.rows is None:
            return self.source
        return Batch(self.pick(self.source.inputs), self.pick(self.source.named), self.target)

    @cached_property
    def target(self) -> object:
        return self.pick(self.source.target)

    def labels(self, loss: Loss | None) -> object:
        """The targets, also where the model takes them as an input."""
        return self.pick(self.source.named.get("labels")) if loss == "model" else self.target

    def pick(self, part: object) -> Any:
        """This batch's rows of a part of the source."""
        return part if self.rows is None else take(part, self.rows)


@dataclass(frozen=True)
class Arrays:
    """A data set that is held whole."""

    whole: Batch
    size: int
    batch_size: int
    merges_last: bool = False  # a last example that would be alone joins the batch before it

    def count(self) -> int | None:
        """The number of batches."""
        count = -(-self.size // self.batch_size)
        return count - 1 if self.merges_last and self.leaves_one else count

    @property
    def leaves_one(self) -> bool:
        """Whether the last of several batches would hold one example."""
        return self.size > self.batch_size and self.size % self.batch_size == 1

    def fingerprint(self) -> str:
        """A digest that tells it from other data, made of what is cheap to read."""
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

    source: Iterable[object]
    loss: Loss | None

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


def read_data(data: object, loss: Loss | None, batch_size: int, passes: int = 1) -> Arrays | Stream:
    """What the user passed as data, to be read so many times."""
    if is_data_set(data):
        columns = columns_of(data, nested_targets=is_own_loss(loss))
        return _arrays(make_batch(*split_pair(columns, loss), loss), batch_size)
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
    sizes += [len(part) for part in (*whole.named.values(), whole.target) if is_records(part)]
    if len(set(sizes)) > 1:
        raise DataError(f"The arrays hold different numbers of examples: {sizes}. Make them equal.")
    if not sizes or not sizes[0]:
        raise DataError("The data holds no example. Pass at least one.")
    return Arrays(whole, sizes[0], batch_size)


def _with_arrays(nest: object) -> object:
    """A nest whose lists of numbers are arrays, so that each batch gets its own rows of them."""
    if isinstance(nest, Mapping):
        return {name: _with_arrays(part) for name, part in nest.items()}
    if _is_nest(nest):
        parts = [_with_arrays(part) for part in nest]
        return nest._make(parts) if hasattr(nest, "_make") else type(nest)(parts)
    return _array(nest)


def _is_pair(data: Sequence[object], loss: Loss | None) -> bool:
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
    sizes = {leaf.shape[0] for leaf in leaves_in(data) if _has_rows(leaf)}
    if is_own_loss(loss) and isinstance(data, tuple) and len(sizes) == 1:
        raise DataError(
            "This tuple could be inputs and targets, or two batches. Pass batches in a list. "
            'Or give the targets names of their own, as in (x, {"first": y1, "second": y2}).'
        )
    return False


def _form(nest: object) -> object:
    """How it nests arrays, and their numbers of axes. None where it holds no array."""
    if hasattr(nest, "shape"):
        return len(nest.shape)
    if isinstance(nest, Mapping) or is_records(nest):
        return "named"
    parts = nest if isinstance(nest, tuple | list) else ()
    forms = tuple(map(_form, parts))
    return forms if any(form is not None for form in forms) else None


def split_pair(batch: object, loss: Loss | None) -> tuple[object, object]:
    """The inputs and the targets of what a loader or a data set gives."""
    if not isinstance(batch, tuple | list):
        return batch, None
    if loss == "model" or len(batch) < 2:
        return (batch[0] if len(batch) == 1 else tuple(batch)), None
    return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]


def _is_several(x: object) -> TypeGuard[tuple[object, ...] | list[object]]:
    """Whether it is several arrays, and not one that is written as a list."""
    # A DataLoader turns a tuple of inputs into a list.
    return isinstance(x, tuple) or (isinstance(x, list) and bool(x) and _has_rows(x[0]))


def _is_nest(y: object) -> TypeGuard[tuple[object, ...] | list[object]]:
    """Like `_is_several`, for targets, whose arrays may lie deeper in a list."""
    if isinstance(y, list) and not is_records(y):
        return any(map(_has_rows, leaves_in(y[:1])))
    return isinstance(y, tuple)


def _has_rows(x: object) -> bool:
    return bool(getattr(x, "shape", ()))


def _array(x: object) -> object:
    """A list or a pandas column as a NumPy array of numbers. An engine's array stays."""
    if (isinstance(x, list) or hasattr(x, "to_numpy")) and not is_records(x):  # and pandas
        try:
            x = np.asarray(x)
        except ValueError:
            raise DataError(
                "The examples differ in length. Pad them to one length, or pass "
                "uf.data.Sequences(**columns)."
            ) from None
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
