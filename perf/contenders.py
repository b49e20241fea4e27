"""The sides of a comparison: unifreeze's steps and fits, and the baselines' own."""

import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import unifreeze as uf
from perf.baselines import Loop
from unifreeze.bench._counts import Counts, count, meter_for, waiter
from unifreeze.bench._race import sampler

Batches = Sequence[tuple[Any, Any]]

CHECKED_STEPS = 3


class Contender(ABC):
    """Something to time, which notes its first losses: one for each step, or for each epoch."""

    losses: list[float]
    compile_seconds: float | None = None  # where it is logged, rather than told from a first run

    @abstractmethod
    def sample(self, repeats: int) -> float:
        """Do the work so many times, and give the seconds for each step or epoch."""

    def counts(self, detour: bool) -> Counts | None:
        return None

    def work(self) -> int | None:
        """What `Counts.work` is for unifreeze's side."""
        return None


class Steps(Contender):
    """Steps of a loop, over a few batches in turn."""

    def __init__(self, loop: Loop, batches: Batches) -> None:
        self.losses = []
        self._loop, self._batches = loop, itertools.cycle(batches)
        self._sample = sampler(self.step, loop.wait)

    def step(self) -> None:
        loss = self._loop.step(*next(self._batches))
        if len(self.losses) < CHECKED_STEPS:
            self.losses.append(float(loss))

    def sample(self, repeats: int) -> float:
        return self._sample(repeats)


class ExpertSteps(Steps):
    """A baseline's steps, whose work is counted as unifreeze's is."""

    def __init__(self, loop: Loop, batches: Batches, engine: str) -> None:
        super().__init__(loop, batches)
        self._engine = engine

    def work(self) -> int:
        loop: Any = self._loop
        if hasattr(loop, "flops"):
            return loop.flops(*next(self._batches))
        return meter_for(self._engine).observe(loop.native, self.step).work


@dataclass
class Training:
    """A trainer as a loop. `block` shows the policy that the trainer is held to."""

    block: uf.Block
    trainer: uf.Trainer

    def __post_init__(self) -> None:
        self.step: Callable[[Any, Any], Any] = self.trainer.step
        self.wait: Callable[[], None] = waiter(self.trainer)


class TrainerSteps(Steps):
    def __init__(self, training: Training, batches: Batches) -> None:
        loop: Any = training
        super().__init__(loop, batches)
        self._training = training

    def counts(self, detour: bool) -> Counts:
        return count(self._training.block, self._training.trainer, self.step, detour=detour)


class Fits(Contender):
    """Whole calls of `fit`, less the tracing and compiling that they log."""

    def __init__(self, trainer: uf.Trainer, data: Any, batch_size: int, epochs: int) -> None:
        self.losses, self._epochs = [], epochs
        self._sample = sampler(lambda: self._fit(trainer, data, batch_size), waiter(trainer))

    def sample(self, repeats: int) -> float:
        with _Compilations() as compiled:
            seconds = self._sample(repeats)
        if self.compile_seconds is None:
            self.compile_seconds = compiled.seconds
        return (seconds - compiled.seconds / repeats) / self._epochs

    def _fit(self, trainer: uf.Trainer, data: Any, batch_size: int) -> None:
        history = trainer.fit(data, epochs=self._epochs, batch_size=batch_size, progress=False)
        self.losses += [metrics["loss"] for metrics in history]


class Epochs(Contender):
    """A baseline's epochs, in `fit`'s order. Its steps all cost the same, so a sample is a few."""

    def __init__(self, loop: Loop, data: Any, batch_size: int, steps_per_sample: int) -> None:
        self.losses, self._steps = [], steps_per_sample
        self._per_epoch = len(data[1]) // batch_size
        steps = self._run(loop, *data)
        self._sample = sampler(lambda: next(steps), loop.wait)

    def sample(self, repeats: int) -> float:
        if self.compile_seconds is None:
            self.compile_seconds = max(self._sample(1) - self._sample(1), 0)
        return self._sample(repeats * self._steps) * self._per_epoch

    def _run(self, loop: Loop, x: Any, y: Any) -> Iterator[None]:
        for epoch in itertools.count(1):
            order, losses = np.random.default_rng([0, epoch]).permutation(len(y)), []
            for rows in np.split(order, self._per_epoch):
                inputs = {n: a[rows] for n, a in x.items()} if isinstance(x, dict) else x[rows]
                losses.append(loop.step(inputs, y[rows]))
                if len(losses) == self._per_epoch:
                    self.losses.append(sum(map(float, losses)) / len(losses))
                yield


class Slowed(Contender):
    """Another contender, which burns a share of its time again."""

    def __init__(self, inner: Contender, share: float) -> None:
        self._inner, self._share, self.losses = inner, share, inner.losses

    def sample(self, repeats: int) -> float:
        seconds, start = self._inner.sample(repeats), time.perf_counter()
        while (burnt := time.perf_counter() - start) < self._share * seconds * repeats:
            pass
        return seconds + burnt / repeats

    def counts(self, detour: bool) -> Counts | None:
        return self._inner.counts(detour)


class _Compilations(logging.Handler):
    """Adds up the `compile_seconds` that unifreeze logs inside a `with`."""

    seconds = 0.0
    _logger = logging.getLogger("unifreeze")

    def emit(self, record: logging.LogRecord) -> None:
        self.seconds += getattr(record, "compile_seconds", 0.0)

    def __enter__(self) -> "_Compilations":
        self._level = self._logger.level
        self._logger.setLevel(logging.DEBUG)
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(self._level)
