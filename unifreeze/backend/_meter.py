"""Metering: what a step was seen to cost. Only benchmarks need it."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from unifreeze.backend._view import Value


@dataclass(frozen=True)
class Held:
    """An array that a step holds for a value: its gradient, or some of its optimizer state."""

    owner: Hashable | None  # the value's `identity`, where the engine tells it
    shape: tuple[int, ...]
    nbytes: int  # for a sparse gradient, those of the dense one


@dataclass(frozen=True)
class Cost:
    """What the engine did in one step, observed and never derived from the policy."""

    work: int
    unit: str  # what `work` counts, such as "backward FLOPs"
    gradient_bytes: int
    compilations: int
    gradients: Sequence[Held] | None = None  # one for each of the model's values that got any
    optimizer_state: Sequence[Held] | None = None  # of the engine's own optimizers, if one ran


@dataclass(frozen=True)
class Profile:
    """The arithmetic and memory of one step. What the engine cannot tell is None."""

    forward_work: int | None = None  # FLOPs of the products outside the backward pass
    activation_bytes: int | None = None  # kept for the backward pass
    peak_tensor_bytes: int | None = None  # the most at one time, beyond what was there before
    notes: tuple[str, ...] = ()  # why a count is missing or partial, a sentence each


class Meter(ABC):
    """Watches an engine at work."""

    @abstractmethod
    def observe(self, native: Any, step: Callable[[], object]) -> Cost:
        """Run one step that trains this native model, and say what it cost."""

    @abstractmethod
    def wait(self, values: Sequence[Value]) -> None:
        """Return once every update of these values that was asked for is done."""

    def profile(self, native: Any, step: Callable[[], object]) -> Profile:
        """Like `observe`, for the counts that take a look at every operation."""
        return Profile()

    def observe_loop(
        self, native: Any, step: Callable[..., Any], args: Sequence[Any]
    ) -> tuple[Cost, Profile]:
        """Both kinds of count for `step(*args)`, a step of the user's own that uses no Trainer."""
        call = partial(step, *args)
        return self.observe(native, call), self.profile(native, call)

    def bind(self, step: Callable[..., Any], args: Sequence[Any]) -> Callable[[], object]:
        """One call of `step(*args)` that leaves `args` usable and waits for what it returns."""
        return partial(step, *args)


@contextmanager
def compiling(what: str) -> Iterator[None]:
    """Logs the time of work that is done once, so that a benchmark can tell it from steps."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    logger = logging.getLogger("unifreeze")
    logger.debug("%s took %.2f s.", what, seconds, extra={"compile_seconds": seconds})
