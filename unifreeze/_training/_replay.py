"""Finding the place in the data at which an epoch was interrupted."""

import itertools
import math
from collections.abc import Callable, Iterator

from unifreeze._digests import array_digest, joined_digest
from unifreeze._errors import DataError, warn
from unifreeze._training._distributed import Doing, ProcessGroup
from unifreeze._training._position import Position
from unifreeze.backend import Array, Backend
from unifreeze.data._batches import Arrays, BatchIndices, Stream, arrays_in

Batches = Iterator[BatchIndices]

_MOST_ELEMENTS = 2**27  # a sparse array may stand for more than would fit in memory


def is_marked(number: int) -> bool:
    """Whether this batch of an epoch, counted from 1, gets a digest. All would cost too much."""
    return number <= 4 or number.bit_count() == 1


class Replay:
    """Passes over the batches that have trained, if the data gives the same ones again."""

    def __init__(self, backend: Backend, processes: ProcessGroup) -> None:
        self._backend, self._processes = backend, processes
        self.source: object = None  # the iterable that was read last
        self.ahead: BatchIndices | None = None  # a batch that it has given, which has not trained
        self._restored = False  # and no batch has been read since

    def note_restore(self) -> None:
        """Forgets the data that was being read, since the run is now a saved one."""
        self.source = None
        self._restored = True

    def note(self, position: Position, indices: BatchIndices) -> None:
        """Marks the batch that has just trained, unless the epoch began without marks."""
        if position.marks or position.batch == 1:
            position.marks.append(self._mark(indices))

    def _mark(self, indices: BatchIndices) -> str:
        """A digest that tells a batch from the others."""
        if indices.rows is not None:
            return array_digest(indices.rows).hex()
        arrays = map(self._backend.to_numpy, filter(_is_readable, arrays_in(indices.source)))
        return joined_digest([array_digest(array) for array in arrays]).hex()

    def batches_left(
        self, position: Position, data: Arrays | Stream, read: Callable[[], Batches]
    ) -> Batches:
        """The batches that are left of the epoch, or all of them if it has to start again."""
        source = data.source if isinstance(data, Stream) else None
        once = isinstance(source, Iterator)
        is_same = source is self.source
        ahead = self.ahead
        self.source = source
        self.ahead = None
        if position.trained or 0 < position.batch == data.count():
            return iter(())
        if self._restored and position.step and not position.batch and _shuffles_itself(source):
            warn(
                "This DataLoader shuffles with random numbers that a saved run does not hold, so "
                f"from epoch {position.epoch + 1} on its order is not the unbroken run's. To "
                "resume exactly, pass its Dataset, which the Trainer shuffles itself."
            )
        self._restored = False
        if once and is_same:  # it has already given up the batches that were done
            return itertools.chain([ahead] if ahead else [], read())
        batches = read()
        if not position.batch:
            return batches
        first = next(batches)
        batches = itertools.chain([first], batches)
        began_alike = position.marks[:1] in ([], [self._mark(first)])
        # Runs that release 0.2 saved have no marks. Only an order of our own is known there.
        known = bool(position.marks) or isinstance(source, list | tuple | None)
        if self._as_in_first_process(known and began_alike):
            if self._as_in_first_process(self._passes_over(batches, position)):
                return batches
            if once:
                position.restart_epoch()
                raise DataError(
                    "This iterator gives other batches than the interrupted epoch had, so the "
                    "epoch must start again. Call fit with a new iterator."
                )
            batches = read()
        start_again(position, "the data now comes in another order, or with other contents")
        return batches

    def _passes_over(self, batches: Batches, position: Position) -> bool:
        """Reads the batches that have trained, and says whether they are the same as then."""
        marks = []
        number = 0
        for number, indices in enumerate(itertools.islice(batches, position.batch), 1):
            if is_marked(number):
                marks.append(self._mark(indices))
        return number == position.batch and position.marks in ([], marks)

    def _as_in_first_process(self, answer: bool) -> bool:
        """The first process's answer, since a saved run holds the marks of that one only."""
        (first,), *_ = self._processes.all_gather(Doing.RESUME, (answer,))
        return bool(first)


def _shuffles_itself(loader: object) -> bool:
    """Whether it is a torch `DataLoader` with one of the samplers that draw at random."""
    holders = loader, getattr(loader, "batch_sampler", None)
    samplers = (getattr(holder, "sampler", None) for holder in holders)
    return any(type(sampler).__name__.endswith("RandomSampler") for sampler in samplers)


def _is_readable(array: Array) -> bool:
    converts = hasattr(array, "__array__") or hasattr(array, "asnumpy")
    return converts and math.prod(array.shape) <= _MOST_ELEMENTS


def start_again(position: Position, reason: str) -> None:
    """Puts the position back to the start of the epoch, with a warning."""
    epoch, done = position.epoch + 1, position.batch
    position.restart_epoch()
    warn(
        f"Epoch {epoch} was interrupted after {done} batches, and starts again: {reason}. To go "
        "on from that batch, pass the same arrays or Dataset, which the Trainer shuffles itself."
    )
