"""One pass over a data set, for training or for evaluation, and its progress bar."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import SupportsFloat, TypeVar

from unifreeze._cache._forward import Forward
from unifreeze._data import Arrays, BatchIndices, Stream
from unifreeze._training._distributed import EPOCH_END, EVALUATION, EVALUATION_END
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._losses import score
from unifreeze._training._train_state import TrainState
from unifreeze._tree._shape_check import IndexCheck, shape_check


def train_epoch(state: TrainState, forward: Forward, batches: Iterable[BatchIndices]) -> float:
    """Trains on what is left of the present epoch, and gives the mean loss of its examples."""
    position, processes = state.position, state.processes
    total, examples = 0.0, 0
    waiting: deque[tuple[SupportsFloat, int]] = deque()
    for indices in itertools.islice(batches, position.batch, None):
        own = processes.part(indices, True)
        with uninterrupted(), shape_check(state.place, indices.source):
            with state.step(own) as step:
                waiting.append((forward.train(own, step.work, step.rates, step.seed), indices.size))
            position.batch += 1
        examples += indices.size
        # Reading losses late keeps an asynchronous engine busy, and bounds its queue.
        if len(waiting) > 2:
            loss, size = waiting.popleft()
            total += float(loss) * size
    total += sum(float(loss) * size for loss, size in waiting)
    total, count = map(sum, zip(*processes.meet(EPOCH_END, (total, examples)), strict=True))
    state.end_epoch()
    return total / count if count else float("nan")


def evaluate(state: TrainState, forward: Forward, data: Arrays | Stream) -> dict[str, float]:
    backend, processes, loss = state.place.backend, state.processes, state.loss
    total, weights, hits, counted = 0.0, 0, 0, 0
    check_indices = IndexCheck(state.place)
    for whole in data.batches(None):
        processes.meet(EVALUATION)
        indices = processes.part(whole, False)
        check_indices(whole.source)
        with shape_check(state.place, whole.source):
            mean, logits = forward.evaluate(indices, state.work)
        if indices.stand_in:
            continue
        labels = indices.labels(loss)
        scored = score(loss, logits, backend.to_numpy(labels) if hasattr(labels, "shape") else None)
        # Weighting by the targets that count makes the result independent of the batch size.
        weight = scored[1] if scored else indices.size
        total, weights = total + mean * weight, weights + weight
        if scored:
            hits, counted = hits + scored[0], counted + scored[1]
    heard = processes.meet(EVALUATION_END, (total, weights, hits, counted))
    sums = [sum(each) for each in zip(*heard, strict=True)]
    return {"loss": sums[0] / max(sums[1], 1)} | (
        {"accuracy": sums[2] / sums[3]} if sums[3] else {}
    )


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
