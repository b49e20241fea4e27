"""`Block.predict`: on one batch, or batch by batch in memory that follows their size."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from unifreeze._engines import runner_of
from unifreeze._errors import DataError, require_whole
from unifreeze._tree._place import Place
from unifreeze._tree._shape_check import IndexCheck, shape_check
from unifreeze.backend import Batch, Layer, leaves_in, map_leaves
from unifreeze.data._batches import (
    Arrays,
    arrays_in,
    in_native_order,
    make_batch,
    no_example,
    split_pair,
)
from unifreeze.data._datasets import columns_of, is_data_set
from unifreeze.nn._module import Code

_USUAL_SIZE = 32


def predict(place: Place, inputs: tuple[object, ...], named: dict[str, object]) -> Any:
    """The model's output at inference, as NumPy arrays. `named` may hold a `batch_size`."""
    layer = place.runnable()
    runner = runner_of(place.backend)
    check_indices = IndexCheck(place)
    size: Any = None
    if "batch_size" in named and not _declares_batch_size(layer):
        size = named.pop("batch_size")

    def run(batch: Batch) -> object:
        check_indices(batch)
        if not batch.size:
            raise no_example()
        with shape_check(place, batch):
            return runner.predict(layer, batch)

    data = inputs[0] if len(inputs) == 1 else None
    if _is_loader(data):
        return _joined(run, (_inputs_of(each, named) for each in data), None)
    whole = _inputs_of(columns_of(data), named) if is_data_set(data) else Batch(inputs, named)
    if size is None and not is_data_set(data):
        return run(map_leaves(in_native_order, whole) if _is_swapped(whole) else whole)
    if size is None:
        size = _USUAL_SIZE
    require_whole("batch_size", size, 1)
    counts = {array.shape[0] for array in arrays_in(whole)}
    if len(counts) != 1 or 0 in counts:
        raise DataError(
            f"batch_size needs inputs with one number of examples, not {sorted(counts)}. "
            "Give each array a row for each example."
        )
    examples = Arrays(whole, counts.pop(), size)
    return _joined(run, (indices.batch for indices in examples.batches(None)), examples.size)


def _is_swapped(batch: Batch) -> bool:
    return any(isinstance(x, np.ndarray) and not x.dtype.isnative for x in leaves_in(batch))


def _declares_batch_size(layer: Layer) -> bool:
    """Whether the model takes an input named "batch_size" itself."""
    if layer.sequential:
        return any(map(_declares_batch_size, layer.children().values()))
    wiring = getattr(layer.notes.spec, "_wiring", None)
    return "batch_size" in (wiring.names if isinstance(wiring, Code) else layer.inputs)


def _is_loader(data: object) -> TypeGuard[Iterable[object]]:
    """Whether it gives batches. What can be indexed too, as a graph can, is one input."""
    streams = any(cls.__name__ == "IterableDataset" for cls in type(data).__mro__)
    return isinstance(data, Iterable) and (streams or not hasattr(data, "__getitem__"))


def _inputs_of(given: object, named: Mapping[str, object]) -> Batch:
    """A batch without the targets that a loader or a data set for training brings along."""
    x, _ = split_pair(given, None)
    x = {name: x[name] for name in x if name != "labels"} if isinstance(x, Mapping) else x
    batch = make_batch(x, None, None)
    return Batch(batch.inputs, {**batch.named, **named})


def _joined(run: Callable[[Batch], object], batches: Iterator[Batch], total: int | None) -> object:
    """The outputs as one. Where the number of examples is known, they are never held twice."""
    form = None
    joined: list[object] = []  # the room for each leaf of the output
    at = 0
    for batch in batches:
        output = run(batch)
        leaves = leaves_in(output)
        size = batch.size
        if not at:
            form = output
            joined = [_room_for(leaf, total) for leaf in leaves]
        for room, leaf in zip(joined, leaves, strict=True):
            if isinstance(leaf, np.ndarray):
                _fill(room, at, size, leaf)
        at += size
    if not at:
        raise DataError("The data gave no batch. Pass at least one.")
    whole = (np.concatenate(room) if isinstance(room, list) else room for room in joined)
    return map_leaves(lambda _: next(whole), form)


def _room_for(leaf: object, total: int | None) -> object:
    """Where a leaf of all batches goes: an array, or a list while their number is unknown."""
    if isinstance(leaf, np.ndarray):
        return [] if total is None else np.empty((total, *leaf.shape[1:]), leaf.dtype)
    return leaf if isinstance(leaf, str | int | float) else None  # a cache serves one batch only


def _fill(room: Any, at: int, size: int, leaf: NDArray[np.generic]) -> None:
    first = room[0] if isinstance(room, list) and room else room
    if leaf.shape != (size, *getattr(first, "shape", leaf.shape)[1:]):
        raise DataError(
            f"An output of shape {leaf.shape} for {size} examples cannot be joined with the other "
            "batches'. It needs a row for each example, and one length. Call predict on each batch."
        )
    if isinstance(room, list):
        room.append(leaf)
    else:
        room[at : at + size] = leaf
