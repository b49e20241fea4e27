"""One pass over a data set, for training or for evaluation."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import SupportsFloat

from unifreeze._dry_run import fitting
from unifreeze._training._crowd import EPOCH_END, EVALUATION, EVALUATION_END
from unifreeze._training._data import Portion
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._losses import score
from unifreeze._training._routes import Direct


def train_epoch(route: Direct, portions: Iterable[Portion]) -> float:
    """Trains on what is left of the present epoch, and gives the mean loss of its examples."""
    steering = route.steering
    position, crowd = steering.position, steering.crowd
    total, examples = 0.0, 0
    waiting: deque[tuple[SupportsFloat, int]] = deque()
    for portion in itertools.islice(portions, position.batch, None):
        checked = bool(examples) or portion.rows is None  # a step checks a batch given whole
        with uninterrupted(), fitting(steering.place, portion.source, checked=checked):
            waiting.append((steering.step(crowd.part(portion, True), route.step), portion.size))
            position.batch += 1
        examples += portion.size
        # Reading losses late keeps an asynchronous engine busy, and bounds its queue.
        if len(waiting) > 2:
            loss, size = waiting.popleft()
            total += float(loss) * size
    total += sum(float(loss) * size for loss, size in waiting)
    total, count = map(sum, zip(*crowd.meet(EPOCH_END, (total, examples)), strict=True))
    position.epoch += 1
    position.batch = 0
    return total / count if count else float("nan")


def evaluate(route: Direct) -> dict[str, float]:
    steering = route.steering
    backend, crowd, loss = steering.place.backend, steering.crowd, steering.loss
    total, weights, hits, counted = 0.0, 0, 0, 0
    for index, whole in enumerate(route.data.portions(None)):
        crowd.meet(EVALUATION)
        portion = crowd.part(whole, False)
        with fitting(steering.place, whole.source, checked=bool(index) and whole.rows is not None):
            mean, logits = route.evaluate(portion)
        if portion.stand_in:
            continue
        labels = portion.labels(loss)
        scored = score(loss, logits, backend.to_numpy(labels) if hasattr(labels, "shape") else None)
        # Weighting by the targets that count makes the result independent of the batch size.
        weight = scored[1] if scored else portion.size
        total, weights = total + mean * weight, weights + weight
        if scored:
            hits, counted = hits + scored[0], counted + scored[1]
    heard = crowd.meet(EVALUATION_END, (total, weights, hits, counted))
    sums = [sum(each) for each in zip(*heard, strict=True)]
    return {"loss": sums[0] / max(sums[1], 1)} | (
        {"accuracy": sums[2] / sums[3]} if sums[3] else {}
    )
