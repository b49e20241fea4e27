"""The epochs of a `fit`, and their progress bar."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, SupportsFloat, TypeVar

from unifreeze._training._distributed import EPOCH_END
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._logs import Log
from unifreeze._training._position import Mean
from unifreeze._training._replay import Replay, is_marked
from unifreeze._training._train_state import Step, TrainState
from unifreeze._tree._shape_check import shape_check
from unifreeze.backend import PrefixRunner
from unifreeze.data._batches import BatchIndices


def train_epoch(
    state: TrainState, runner: PrefixRunner, batches: Iterable[BatchIndices], log: Log | None
) -> float:
    """Trains on the batches that are left of the present epoch, and gives its mean loss."""
    position, processes, losses = state.position, state.processes, _Losses(state, log)
    # Only where batches add up does a step need to know that it is the last, by reading ahead.
    if state.accumulate > 1:
        flagged = _flag_last(batches, state.replay)
    else:
        flagged = ((indices, False) for indices in batches)
    try:
        for indices, last in flagged:
            own = processes.part(indices, True)
            with uninterrupted():
                with shape_check(state.place, indices.source), state.step(own, last) as step:
                    loss = runner.train(step.work, own.batch, own.rows, step.rates, step.seed)
                position.batch += 1
                if is_marked(position.batch):
                    state.replay.note(position, indices)
                losses.waiting.append(_Waiting(loss, _weight(state, indices, step), step))
                # Reading losses late keeps an asynchronous engine busy, and bounds its queue.
                if len(losses.waiting) > state.stepper.unread:
                    losses.read(leaving=2)
        position.trained = True
    finally:
        with uninterrupted():
            losses.read(leaving=0)
    mean = position.epoch_loss
    heard = processes.all_gather(EPOCH_END, (mean.total, mean.weight))
    total, weight = map(sum, zip(*heard, strict=True))
    return Mean(total, weight, mean.count).value


def _flag_last(
    batches: Iterable[BatchIndices], replay: Replay
) -> Iterator[tuple[BatchIndices, bool]]:
    for indices, following in itertools.pairwise(itertools.chain(batches, [None])):
        assert indices is not None
        replay.ahead = following
        yield indices, following is None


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

    def read(self, leaving: int) -> None:
        position = self._state.position
        while len(self.waiting) > leaving:
            loss, examples, step = self.waiting.popleft()
            number = self._state.finiteness.read(step.number, loss)
            position.epoch_loss.add(number, examples)
            if self._log:
                self._add_row(self._log, number, examples, step)
        if self._log:
            self._log.flush()

    def _add_row(self, log: Log, loss: float, examples: float, step: Step) -> None:
        position = self._state.position
        position.update_loss.add(loss, examples)
        if step.final:
            figures = {"loss": position.update_loss.value}
            if step.rates:
                figures["lr"] = step.rates[0]
            log.add(step.number + 1, position.epoch + 1, figures)
            position.update_loss = Mean()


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
