"""`Block.predict`: on one batch, or batch by batch in memory that follows their size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from unifreeze._engines import runner_of
from unifreeze._errors import DataError, UnifreezeError, require_whole
from unifreeze._models._padding import Holds, Reader
from unifreeze._tree._place import Place
from unifreeze._tree._shape_check import IndexCheck, shape_check
from unifreeze.backend import Batch, Layer, Rows, leaves_in, map_leaves
from unifreeze.backend._kernels import fast_paths_off
from unifreeze.data._batches import (
    Arrays,
    arrays_in,
    in_native_order,
    make_batch,
    no_example,
    split_pair,
)
from unifreeze.data._datasets import columns_of, is_data_set
from unifreeze.data._padded import Padded, padded_for, sequences_in
from unifreeze.nn._module import Code

_USUAL_SIZE = 32
_OF_TOKENIZERS = "input_ids", "attention_mask", "token_type_ids"  # which give lists by default


def predict(place: Place, inputs: tuple[object, ...], named: dict[str, object]) -> Any:
    """The model's output at inference, as NumPy arrays. `named` may hold a `batch_size`."""
    layer = place.runnable()
    runner = runner_of(place.backend)
    check_indices = IndexCheck(place)
    size: Any = None
    if "batch_size" in named and not _declares(layer, "batch_size"):
        size = named.pop("batch_size")
    listed = {name: named[name] for name in _OF_TOKENIZERS if isinstance(named.get(name), list)}
    if listed and layer.notes.spec is not None:  # a wrapped model may want its lists
        named = {**named, **make_batch(listed, None, None).named}

    def run(batch: Batch) -> object:
        check_indices(batch)
        if not batch.size:
            raise no_example()
        with shape_check(place, batch):
            return runner.predict(layer, batch)

    data = inputs[0] if len(inputs) == 1 else None
    if sequences := sequences_in(data):
        size = _USUAL_SIZE if size is None else size
        require_whole("batch_size", size, 1)
        return _for_sequences(run, layer, padded_for(place, sequences, None, size), named)
    if isinstance(data, Mapping) and "input_ids" in data and _declares(layer, "input_ids"):
        tokenized = _inputs_of(data, named)  # as a `Trainer` takes it
        inputs, named = tokenized.inputs, dict(tokenized.named)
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


class _Part(NamedTuple):
    """One leaf of a batch's output. Its first rows are those of the examples at `rows`."""

    rows: Rows
    width: int
    leaf: Any


def _for_sequences(
    run: Callable[[Batch], object], layer: Layer, data: Padded, named: dict[str, object]
) -> object:
    """The outputs in the examples' order. Like lengths go together if padding is unread."""
    skips = named.pop("skip_padding", None)
    if not isinstance(skips, bool | None):
        raise UnifreezeError(f"skip_padding takes None, True or False, not {skips!r}.")
    gives = Reader("") if named else data.output_of(layer)
    batches: Iterator[tuple[Rows | None, Batch]]
    if isinstance(gives, Reader) or skips is False or fast_paths_off():
        batches = ((indices.rows, indices.batch) for indices in data.batches(None))
    else:
        batches = data.texts(spare=0).groups(np.arange(data.size))
    outputs = []
    for rows, batch in batches:
        assert rows is not None
        form = run(Batch((), {**batch.named, **named}))
        width = batch.named["attention_mask"].shape[1]
        outputs.append([_Part(rows, width, leaf) for leaf in leaves_in(form)])
    leaves = (_in_order(parts, data, gives) for parts in zip(*outputs, strict=True))
    return map_leaves(lambda _: next(leaves), form)


def _in_order(parts: Sequence[_Part], data: Padded, gives: Holds | Reader) -> object:
    """A leaf of all batches: one array, or if it is by token a list of arrays without padding."""
    room: Any = parts[0].leaf
    if not isinstance(room, np.ndarray):
        return _room_for(room, None)
    by_token = _follows_width(parts) if isinstance(gives, Reader) else gives is not Holds.POOLED
    room = [None] * data.size if by_token else _room_for(room, data.size)
    for rows, _, leaf in parts:
        if by_token:
            for row, example in zip(rows, leaf, strict=False):
                room[row] = example[: data.tokens.lengths[row]]
            continue
        own = leaf if isinstance(gives, Reader) else leaf[: len(rows)]  # a group has repeats
        if own.shape != (len(rows), *room.shape[1:]):
            raise _cannot_join(leaf, len(rows))
        room[rows] = own
    return room


def _follows_width(parts: Sequence[_Part]) -> bool:
    """Whether the second axis holds tokens. Classes may be as many as one width, but not as two."""
    shapes = {part.leaf.shape[2:] for part in parts}
    if len(shapes) > 1 or any(p.leaf.shape[:2] != (len(p.rows), p.width) for p in parts):
        return False
    return parts[0].leaf.ndim > 2 or len({part.width for part in parts}) > 1


def _is_swapped(batch: Batch) -> bool:
    return any(isinstance(x, np.ndarray) and not x.dtype.isnative for x in leaves_in(batch))


def _declares(layer: Layer, name: str) -> bool:
    """Whether the model takes an input of this name."""
    if layer.sequential:
        return any(_declares(child, name) for child in layer.children().values())
    wiring = getattr(layer.notes.spec, "_wiring", None)
    return name in (wiring.names if isinstance(wiring, Code) else layer.inputs)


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
        raise _cannot_join(leaf, size)
    if isinstance(room, list):
        room.append(leaf)
    else:
        room[at : at + size] = leaf


def _cannot_join(leaf: NDArray[np.generic], size: int) -> DataError:
    return DataError(
        f"An output of shape {leaf.shape} for {size} examples cannot be joined with the other "
        "batches'. It needs a row for each example, and one length. Call predict on each batch."
    )
