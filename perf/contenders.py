"""The sides of a comparison: unifreeze's steps and fits, and the baselines' own."""

import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import unifreeze as uf
from perf.baselines import Loop
from unifreeze.backend import Cost, Profile
from unifreeze.backend._kernels import plain_kernels
from unifreeze.bench._counts import Counts, count, counting, meter_for, waiter
from unifreeze.bench._timing import sampler

Batches = Sequence[tuple[Any, Any]]

CHECKED_STEPS = 3
EPOCHS, FIT_LR = 10, 1e-3


class Contender(ABC):
    """Something to time, which notes its first losses: one for each step, or for each epoch."""

    losses: list[float]
    compile_seconds: float | None = None  # where it is logged, rather than told from a first run

    @abstractmethod
    def sample(self, repeats: int) -> float:
        """Do the work so many times, and give the seconds for each step or epoch."""

    def counts(self, detour: bool) -> Counts | None:
        return None

    def cost(self) -> tuple[Cost, Profile] | None:
        """Of one step of a baseline, which unifreeze's counts are held to."""
        return None

    def faults(self) -> list[str]:
        """What has gone wrong in its samples, other than their time."""
        return []

    def _timed(self, run: Callable[[], Any], repeats: int) -> float:
        """The seconds of a run that returns when it is done. The first one may compile."""
        with _Logged() as logged:
            seconds = sampler(run, lambda: None)(repeats)
        if self.compile_seconds is None:
            self.compile_seconds = logged.compiling
        return seconds


@dataclass(frozen=True)
class Group:
    """The sides of some cases, which share a process."""

    setting: str
    make: Callable[[str, str], Contender]  # from the "who" and the "what" of a side's name
    seconds: float  # of sampling, at most; but every side gets six samples
    warm_runs: int = 3
    detour: bool = False  # whether to count compilations for a change of policy too
    units: int | None = None  # steps in a sample, if not chosen by their time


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

    @counting()
    def cost(self) -> tuple[Cost, Profile]:
        loop: Any = self._loop
        meter, batch = meter_for(self._engine), next(self._batches)
        step, args = loop.program(*batch) if hasattr(loop, "program") else (loop.step, batch)
        meter.bind(step, args)()
        return meter.observe_loop(getattr(loop, "native", None), step, args)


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
        return count(
            self._training.block, self._training.trainer._train_state, self.step, detour=detour
        )


class Fits(Contender):
    """Calls of `fit` on an empty cache, less the tracing and compiling that they log."""

    _with_tracing = False

    def __init__(self, trainer: uf.Trainer, data: Any, batch_size: int, epochs: int) -> None:
        self.losses, self._epochs = [], epochs
        self._trainer, self._data, self._batch_size = trainer, data, batch_size
        self._cache = trainer._runners.caching.cache
        self._sample = sampler(self._run, waiter(trainer))

    def sample(self, repeats: int) -> float:
        with _Logged() as logged:
            seconds = self._sample(repeats)
        if self.compile_seconds is None:
            self.compile_seconds = logged.compiling
        return (seconds - (0 if self._with_tracing else logged.compiling) / repeats) / self._epochs

    def _run(self) -> None:
        self._forget()
        self._fit()

    def _forget(self) -> None:
        if self._cache is not None:
            self._cache.clear()

    def _fit(self) -> None:
        options: Any = {"epochs": self._epochs, "batch_size": self._batch_size, "progress": False}
        history = self._trainer.fit(self._data, **options)
        self.losses += [metrics["loss"] for metrics in history]


class WholeFits(Fits):
    """With all that a `fit` after the first does, its tracing too."""

    _with_tracing = True

    def counts(self, detour: bool) -> Counts:
        train_state, batch = self._trainer._train_state, [a[: self._batch_size] for a in self._data]
        step = partial(self._trainer.step, *batch)
        return count(uf.Block(train_state.place), train_state, step, detour=detour)


class Plain(Contender):
    """Another contender, on the engine's plain kernels."""

    def __init__(self, inner: Contender) -> None:
        self._inner, self.losses = inner, inner.losses

    def sample(self, repeats: int) -> float:
        with plain_kernels("this side is the reference"):
            return self._inner.sample(repeats)


class Epochs(Contender):
    """A baseline's epochs, in `fit`'s order. Its steps all cost the same, so a sample is a few."""

    def __init__(
        self,
        loop: Loop,
        data: Any,
        batch_size: int,
        steps_per_sample: int,
        counted: Callable[[], Contender] | None = None,
    ) -> None:
        """`counted` makes a copy to take counts from, which would else disturb the losses."""
        self.losses, self._steps, self._counted = [], steps_per_sample, counted
        self._per_epoch = len(data[1]) // batch_size
        steps = self._run(loop, *data)
        self._sample = sampler(lambda: next(steps), loop.wait)

    def sample(self, repeats: int) -> float:
        if self.compile_seconds is None:
            self.compile_seconds = max(self._sample(1) - self._sample(1), 0)
        return self._sample(repeats * self._steps) * self._per_epoch

    def cost(self) -> tuple[Cost, Profile] | None:
        return self._counted().cost() if self._counted else None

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


class _Logged(logging.Handler):
    """Adds up the seconds that unifreeze logs inside a `with`."""

    compiling = 0.0
    _logger = logging.getLogger("unifreeze")

    def emit(self, record: logging.LogRecord) -> None:
        self.compiling += getattr(record, "compile_seconds", 0.0)

    def __enter__(self) -> "_Logged":
        self._level = self._logger.level
        self._logger.setLevel(logging.DEBUG)
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(self._level)
