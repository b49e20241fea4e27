"""The epochs of a `fit`, and their progress bar."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, SupportsFloat, TypeVar

from unifreeze._cache._forward import Forward
from unifreeze._data import BatchIndices
from unifreeze._training._distributed import EPOCH_END
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._logs import Log
from unifreeze._training._train_state import Step, TrainState
from unifreeze._tree._shape_check import shape_check


def train_epoch(
    state: TrainState, forward: Forward, batches: Iterable[BatchIndices], log: Log | None
) -> float:
    """Trains on what is left of the present epoch, and gives the mean loss of its targets."""
    position, processes, losses = state.position, state.processes, _Losses(state, log)
    left = itertools.islice(batches, position.batch, None)
    # Only where batches add up does a step need to know that it is the last, by reading ahead.
    pairs = itertools.pairwise(itertools.chain(left, [None])) if state.accumulate > 1 else None
    try:
        for indices, following in pairs or zip(left, itertools.repeat(None)):
            assert indices is not None
            own = processes.part(indices, True)
            with uninterrupted(), shape_check(state.place, indices.source):
                with state.step(own, following is None) as step:
                    loss = forward.train(own, step.work, step.rates, step.seed)
                position.batch += 1
                losses.waiting.append(_Waiting(loss, _weight(state, indices, step), step))
            # Reading losses late keeps an asynchronous engine busy, and bounds its queue.
            if len(losses.waiting) > state.stepper.unread:
                losses.read(leaving=2)
    finally:
        losses.read(leaving=0)
    heard = processes.meet(EPOCH_END, (losses.total, losses.examples))
    total, count = map(sum, zip(*heard, strict=True))
    state.end_epoch()
    return total / count if count else 0.0 if losses.seen else float("nan")


def _weight(state: TrainState, indices: BatchIndices, step: Step) -> float:
    """What a batch's loss is a mean over, unless finding that out would stall a device."""
    if step.targets is not None:
        return step.targets
    labels = indices.source.named.get("labels", indices.source.target)
    on_device = state.stepper.unread and not getattr(labels, "is_cpu", True)
    return indices.size if on_device else state.targets.count(indices)


class _Waiting(NamedTuple):
    loss: SupportsFloat
    examples: float  # or targets
    step: Step


class _Losses:
    def __init__(self, state: TrainState, log: Log | None) -> None:
        self._state, self._log = state, log
        self.waiting: deque[_Waiting] = deque()
        self.total, self.examples, self.seen = 0.0, 0.0, False
        self._update: list[tuple[float, float]] = []  # the batches since the last one

    def read(self, leaving: int) -> None:
        while len(self.waiting) > leaving:
            loss, examples, step = self.waiting.popleft()
            number = self._state.finiteness.read(step.number, loss)
            self.total, self.examples = self.total + number * examples, self.examples + examples
            self.seen = True
            if self._log:
                self._update.append((number, examples))
            if self._log and step.final:
                batches, self._update = self._update, []
                mean = sum(n * size for n, size in batches) / (
                    sum(size for _, size in batches) or 1
                )
                figures = {"loss": mean} | dict(zip(["lr"], step.rates, strict=False))
                self._log.write(step.number + 1, self._state.position.epoch + 1, figures)


T = TypeVar("T")


class Progress:
    def __init__(self, wanted: bool | None, last_epoch: int) -> None:
        self._shown = sys.stderr.isatty() if wanted is None else wanted
        self._last_epoch = last_epoch

    def track(self, batches: Iterable[T], epoch: int, count: int | None) -> Iterator[T]:
        if not (self._shown and sys.stderr.isatty()):
            yield from batches
            return
        from rich.console import Console  # slow to import
        from rich.progress import track

        title = f"epoch {epoch}/{self._last_epoch}"
        yield from track(batches, title, count, console=Console(stderr=True), transient=True)

    def report(self, metrics: Mapping[str, float]) -> None:
        if self._shown:
            figures = "  ".join(f"{k} {v:.4f}" for k, v in metrics.items() if k != "epoch")
            print(f"epoch {metrics['epoch']}/{self._last_epoch}  {figures}", file=sys.stderr)
