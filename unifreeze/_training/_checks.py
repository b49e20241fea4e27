"""What a trainer looks for in batches and losses, so that the wrong thing does not train."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError, warn
from unifreeze._training._losses import (
    check_not_copying,
    check_target,
    check_whole_set,
    count_targets,
    takes_classes,
)
from unifreeze._tree._commit import layers_in
from unifreeze._tree._place import Place
from unifreeze.backend import Batch, Work
from unifreeze.backend._refusals import lone_example
from unifreeze.data._batches import Arrays, BatchIndices, Stream, arrays_in, reads_labels
from unifreeze.losses._causal import CausalLM
from unifreeze.nn._module import module_of

_UNREAD_LOSSES = 32


class Targets:
    """Checks and counts targets."""

    def __init__(self, place: Place, loss: Any) -> None:
        self._place, self._loss = place, loss
        self._causal = any(x.causal or module_of(x)._causal for x in layers_in(place.layer()))
        self._sets: list[NDArray[Any]] = []
        self._may_copy = takes_classes(loss) and not isinstance(loss, CausalLM)

    def check(self, shape: tuple[int, ...], y: Any) -> None:
        """For a stepper, which calls it once it knows the output's shape and before any update."""
        check_target(self._loss, shape, y)
        sets, self._sets = self._sets, []
        for whole in sets:
            check_whole_set(self._loss, shape, whole)

    @contextmanager
    def expecting(self, *data: Arrays | Stream | None) -> Iterator[None]:
        """The next check also covers all the targets that these hold in memory."""
        held = (d.whole.target for d in data if isinstance(d, Arrays) and reads_labels(self._loss))
        readable = (y for y in held if hasattr(y, "__array__") or hasattr(y, "asnumpy"))
        self._sets = [self._place.backend.to_numpy(y) for y in readable]
        try:
            yield
        finally:
            self._sets = []

    def vet(self, indices: BatchIndices, work: Work, alone: bool) -> None:
        """For the first batch of its shapes. `alone` says that no other process brings more."""
        batch = indices.source
        if not indices.size:
            raise DataError("The batch holds no example. Pass at least one.")
        if alone and indices.size == 1 and _norms_move(work) and _are_vectors(batch):
            raise lone_example()
        ids = batch.named.get("input_ids", next(iter(batch.inputs), None))
        shapes = {tuple(getattr(each, "shape", ())) for each in (ids, batch.target)}
        if self._may_copy and len(shapes) == 1 and len(shapes.pop()) == 2:
            fed = indices.batch
            pair = fed.named.get("input_ids", next(iter(fed.inputs), None)), fed.target
            ids, y = map(self._place.backend.to_numpy, pair)
            if ids.dtype.kind in "iu":
                check_not_copying(ids, y, self._causal)
            self._may_copy = False

    def count(self, indices: BatchIndices) -> float:
        labels = indices.labels(self._loss)
        y = self._place.backend.to_numpy(labels) if hasattr(labels, "shape") else None
        return count_targets(self._loss, y, indices.size, self._causal)


def must_merge_last_batch(place: Place, data: Arrays, released: bool) -> bool:
    """Whether a norm that moves would get one number for each channel from a batch of one.

    `released` says that the epoch's first step may yet let frozen norms move.
    """
    uses = place.scope().uses
    moving = [use for use in uses if use.role == "statistic" and (released or use.entry.state.free)]
    layers = [use.node.layer for use in moving if use.kind == "norm"]
    flat = any("1d" in type(layer.notes.spec).__name__ + layer.type_name for layer in layers)
    return flat or (bool(layers) and _are_vectors(data.whole))


def _norms_move(work: Work) -> bool:
    statistics = (item for item in work.items if item.role == "statistic" and item.state.free)
    return any(item.value.operation or item.layer.kind == "norm" for item in statistics)


def _are_vectors(batch: Batch) -> bool:
    arrays = arrays_in(Batch(batch.inputs, batch.named))
    return all(len(x.shape) < 3 and "int" not in str(getattr(x, "dtype", "")) for x in arrays)


class Finiteness:
    """Warns of the first step whose loss is infinite or NaN."""

    def __init__(self) -> None:
        self._warned = False
        self._unread: deque[tuple[int, SupportsFloat]] = deque()

    def read(self, step: int, loss: SupportsFloat) -> float:
        number = float(loss)
        if not (math.isfinite(number) or self._warned):
            self._warned = True
            warn(
                f"The loss is {number} at step {step}, counted from 0, and what trains may be too. "
                "Look for NaN or infinite inputs in that batch, or lower the learning rate."
            )
        self._warned &= not math.isfinite(number)
        return number

    def glance(self, step: int, loss: SupportsFloat, batch: Batch) -> None:
        """Reading a loss waits for the engine, so that is rare unless an input looks wrong."""
        self._unread.append((step, loss))
        parts: Sequence[Any] = (*batch.inputs, *batch.named.values())
        floats = (x for x in parts if type(x) is np.ndarray and x.dtype.kind == "f")
        if all(math.isfinite(x.max(initial=0)) for x in floats):
            if len(self._unread) < _UNREAD_LOSSES:
                return
            if math.isfinite(self._unread[-3][1]):
                self._unread = deque(list(self._unread)[-2:])
                return
        while self._unread:
            self.read(*self._unread.popleft())
