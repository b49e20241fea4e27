"""Timing a few steps, to tell how long a trial will take."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unifreeze._cache._store import Cache
from unifreeze._training._loop import train_epoch
from unifreeze._training._trainer import Trainer


@dataclass(frozen=True)
class StepTimes:
    """Seconds.

    Attributes:
        setup: What making a trainer, and its first step, take beyond a step.
        prefix: The frozen prefix on one batch.
        rest: A step whose prefix is in the cache.
    """

    setup: float
    prefix: float
    rest: float


def time_steps(
    make_trainer: Callable[[Cache], Trainer], data: object, batch_size: int
) -> StepTimes:
    """Trains a trainer of its own on one batch three times: to warm up, uncached, and cached."""
    cache = Cache()
    start = time.perf_counter()
    trainer = make_trainer(cache)
    state = trainer._train_state
    state.finiteness.silent = True
    examples = trainer._read(data, batch_size, 1, scored=False)
    batch = next(examples.batches(np.random.default_rng(0)))
    with state.targets.expecting(examples), trainer._runners.for_fit(examples, None) as (runner, _):

        def step() -> float:
            before = time.perf_counter()
            train_epoch(state, runner, [batch], None)
            return time.perf_counter() - before

        step()
        first = time.perf_counter() - start
        cache.clear()
        uncached = step()
        cached = min(step(), uncached)
    return StepTimes(setup=max(first - uncached, 0), prefix=uncached - cached, rest=cached)
