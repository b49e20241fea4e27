"""Where the frozen prefix of one call ends and why, and how its work divides."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from unifreeze.backend import Boundary, Cause, Stop
from unifreeze.backend._observed import Phase
from unifreeze_torch._prefix._model_info import ModelInfo
from unifreeze_torch._prefix._op_table import KnownOp, name_of
from unifreeze_torch._prefix._provenance import Origin

_CAUSES = {
    Origin.MIXED: Cause.MIXING,
    Origin.DROPPED: Cause.DROPOUT,
    Origin.RANDOM: Cause.RANDOM,
    Origin.FLAGGED: Cause.FLAGGED,
    Origin.MOVING: Cause.MOVING_NORM,
    Origin.UNFROZEN: Cause.UNFROZEN,
    Origin.TRAINED: Cause.TRAINABLE,
}
_MOST_PLACED = 4  # ends of one call whose layer is looked for on the stack


class Reader(NamedTuple):
    """An operation that runs at once, and so needs the elements of its operands."""

    func: object
    origin: Origin  # of its result
    known: KnownOp | None
    operands: Sequence[Tensor]

    def cause(self) -> Cause:
        if self.origin in _CAUSES:
            return _CAUSES[self.origin]
        if self.known is None:
            return Cause.UNKNOWN
        if self.known.writes:
            return Cause.WRITE
        return Cause.MIXING if self.known.rule else Cause.READ


class BoundaryTracker:
    """Notes where one call's frozen prefix ends. Work is counted in multiplications.

    Attributes:
        reader: The operation that is asking for elements now. None stands for any other reader.
        traced: The work that was recorded, to be done only if the cache misses.
        eager: The work that ran at once, by what its result depends on.
        spared: The part of that which was left out, as padding or as a shared beginning.
        returned: The share of the batch that was computed only because the output shows it.
    """

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self.reader: Reader | None = None
        self.traced = 0
        self.eager: Counter[Origin] = Counter()
        self.spared = 0.0
        self.returned = 0.0
        self._ends: dict[tuple[str, Stop | None], None] = {}
        self._first_stop: Stop | None = None

    @property
    def work(self) -> int:
        return self.traced + self.eager.total()

    def ended(self, after: str) -> None:
        """Notes that frozen work is needed now, the last of which used the value at this path."""
        self._ends[after, self._stop()] = None

    def stopped(self) -> None:
        """Notes that the batch has met something that ends a prefix, perhaps an empty one."""
        self._first_stop = self._first_stop or self._stop()

    def add_to(self, phase: Phase, computed: float) -> None:
        """Adds the call to what was observed. `computed` is the traced work that was done."""
        if not (self.work and (self._ends or self._first_stop)):
            return
        (after, stop), *others = self._ends or [("", self._first_stop)]
        gains = {_CAUSES[o]: work / self.work for o, work in self.eager.items() if o in _CAUSES}
        if self.returned:
            gains[Cause.PADDING] = self.returned
        share = self.traced / self.work if self._ends else 0
        skipped = (max(self.traced - computed, 0) + self.spared) / self.work
        phase.add_call(self.work, Boundary(share, stop, gains, after), skipped)
        for end in others:
            phase.ends[end] += self.work

    def _stop(self) -> Stop | None:
        reader = self.reader
        if reader is None:
            return None
        cause = reader.cause()
        if cause in (Cause.TRAINABLE, Cause.UNFROZEN):
            paths = (self._info.path_of(each) for each in reader.operands if each.requires_grad)
            return Stop(cause, next(filter(None, paths), ""))
        layer = self._info.running() if len(self._ends) < _MOST_PLACED else ""
        return Stop(cause, name_of(reader.func), layer)
