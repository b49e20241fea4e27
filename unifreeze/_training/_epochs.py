"""One pass over a data set, for training or for evaluation."""

import itertools
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any, SupportsFloat

from unifreeze._dry_run import fitting
from unifreeze._training._data import Portion
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._losses import score
from unifreeze._training._routes import Direct


def train_epoch(route: Direct, portions: Iterable[Portion]) -> float:
    """Trains on what is left of the present epoch, and gives the mean loss of its examples."""
    position = route.steering.position
    total, examples = 0.0, 0
    waiting: deque[tuple[SupportsFloat, int]] = deque()
    for portion in itertools.islice(portions, position.batch, None):
        # Arrays are checked whole, with their first batch.
        checked = bool(examples) and portion.rows is not None
        with uninterrupted(), fitting(route.steering.place, portion.source, checked=checked):
            waiting.append((route.steering.step(partial(route.step, portion)), portion.size))
            position.batch += 1
        examples += portion.size
        # Reading losses late keeps an asynchronous engine busy, and bounds its queue.
        if len(waiting) > 2:
            loss, size = waiting.popleft()
            total += float(loss) * size
    total += sum(float(loss) * size for loss, size in waiting)
    position.epoch += 1
    position.batch = 0
    return total / examples if examples else float("nan")


def evaluate(route: Direct, loss: Any) -> dict[str, float]:
    backend = route.steering.place.backend
    total, weights, hits, counted = 0.0, 0, 0, 0
    for index, portion in enumerate(route.data.portions(None)):
        checked = bool(index) and portion.rows is not None
        with fitting(route.steering.place, portion.source, checked=checked):
            mean, logits = route.evaluate(portion)
        labels = portion.source.named.get("labels")
        target = portion.pick(labels) if loss == "model" else portion.target
        scored = score(loss, logits, backend.to_numpy(target) if hasattr(target, "shape") else None)
        # Weighting by the targets that count makes the result independent of the batch size.
        weight = scored[1] if scored else portion.size
        total, weights = total + mean * weight, weights + weight
        if scored:
            hits, counted = hits + scored[0], counted + scored[1]
    return {"loss": total / max(weights, 1)} | ({"accuracy": hits / counted} if counted else {})
