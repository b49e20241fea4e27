"""One pass over a data set, for training or for evaluation."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any, SupportsFloat

from unifreeze._training._data import size_of
from unifreeze._training._losses import score
from unifreeze._training._steering import Steering
from unifreeze.backend import Batch


def train_epoch(steering: Steering, batches: Iterable[Batch]) -> float:
    """Trains on what is left of the present epoch, and gives the mean loss of its examples."""
    position = steering.position
    total, examples = 0.0, 0
    waiting: deque[tuple[SupportsFloat, int]] = deque()
    for batch in itertools.islice(batches, position.batch, None):
        size = size_of(batch)
        waiting.append((steering.step(batch), size))
        position.batch += 1
        examples += size
        # Reading losses late keeps an asynchronous engine busy, and bounds its queue.
        if len(waiting) > 2:
            loss, size = waiting.popleft()
            total += float(loss) * size
    total += sum(float(loss) * size for loss, size in waiting)
    position.epoch += 1
    position.batch = 0
    return total / examples if examples else float("nan")


def evaluate(steering: Steering, loss: Any, batches: Iterable[Batch]) -> dict[str, float]:
    layer, backend = steering.place.runnable(), steering.place.backend
    total, weights, hits, counted = 0.0, 0, 0, 0
    for batch in batches:
        mean, logits = steering.stepper.evaluate(layer, batch)
        target = batch.named.get("labels") if loss == "model" else batch.target
        scored = score(loss, logits, backend.to_numpy(target) if hasattr(target, "shape") else None)
        # Weighting by the targets that count makes the result independent of the batch size.
        weight = scored[1] if scored else size_of(batch)
        total, weights = total + mean * weight, weights + weight
        if scored:
            hits, counted = hits + scored[0], counted + scored[1]
    return {"loss": total / max(weights, 1)} | ({"accuracy": hits / counted} if counted else {})
