"""Metering: what a step was seen to cost. Only benchmarks need it."""

import gc
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from unifreeze.backend._view import Value
from unifreeze.backend._work import Item

Key = TypeVar("Key")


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
class ByValue:
    """A step's counts by the path of a value, in the order in which the step came to them.

    A product counts for the value that it reads, and an array for the last value on its way.
    """

    forward_work: Counter[str] = field(default_factory=Counter)
    backward_work: Counter[str] = field(default_factory=Counter)
    needless_work: Counter[str] = field(default_factory=Counter)  # backward, for nothing trainable
    activation_bytes: Counter[str] = field(default_factory=Counter)
    largest_tensor_bytes: Counter[str] = field(default_factory=Counter)
    retained_bytes: Counter[str] = field(default_factory=Counter)
    retained_nodes: Counter[str] = field(default_factory=Counter)
    frozen_gradient_bytes: Counter[str] = field(default_factory=Counter)  # where no flag stops them


@dataclass(frozen=True)
class Profile:
    """The arithmetic and memory of one step. What the engine cannot tell is None."""

    forward_work: int | None = None  # FLOPs of the products outside the backward pass
    activation_bytes: int | None = None  # kept for the backward pass
    peak_tensor_bytes: int | None = None  # the most at one time, beyond what was there before
    notes: tuple[str, ...] = ()  # why a count is missing or partial, a sentence each
    retained_bytes: int | None = None  # what each further step leaves alive
    by_value: ByValue | None = None
    retained_nodes: int | None = None  # likewise, of autograd's graph
    needless_rows: tuple[int, ...] = ()  # of stacked layers, where the needless work is done


class Meter(ABC):
    """Watches an engine at work."""

    @abstractmethod
    def observe(self, native: Any, step: Callable[[], object]) -> Cost:
        """Run one step that trains this native model, and say what it cost."""

    @abstractmethod
    def wait(self, values: Sequence[Value]) -> None:
        """Return once every update of these values that was asked for is done."""

    def knowing(self, items: Sequence[Item]) -> "Meter":
        """A meter whose profiles also have retained bytes, and counts for each of these values."""
        return self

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


class Origin(NamedTuple):
    """The last value on an array's way. Of two origins, the greater was read later."""

    time: int
    path: str
    is_value: bool = False  # the array is that value, or is made of values alone, as a cast is


class Tally:
    """Follows the origins of arrays through a step's operations, and counts by them."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.counts = ByValue()
        self._latest = Origin(0, "")
        tables = (item for item in items if item.aliases and item.layer.kind == "embedding")
        self._heads = {table.path: table.aliases[-1] for table in tables}

    def in_product(self, path: str) -> str:
        """The path under which a product reads a value. That of a tied table is the head's."""
        return self._heads.get(path, path)

    def follow(self, operands: Sequence[Origin | None], flops: int) -> Origin:
        """The origin of an operation's results. An operand that no value has touched is None."""
        known = [origin for origin in operands if origin]
        values = [origin for origin in known if origin.is_value]
        if not values:
            return max(known, default=self._latest)
        if len(values) == len(operands) and not flops:
            return values[-1]
        path = self.in_product(values[-1].path) if flops else values[-1].path
        self._latest = Origin(self._latest.time + 1, path)
        return self._latest

    def count_forward(self, operands: Sequence[Origin | None], flops: int, nbytes: int) -> Origin:
        """Like `follow`, and counts the operation. Its largest result has `nbytes`."""
        origin = self.follow(operands, flops)
        if flops and (path := value_among(operands)):
            self.counts.forward_work[self.in_product(path)] += flops
        largest = self.counts.largest_tensor_bytes
        largest[origin.path] = max(largest[origin.path], nbytes)
        return origin


def value_among(operands: Sequence[Origin | None]) -> str:
    """The path of the value that an operation reads, or "". A weight comes after its input."""
    return next((each.path for each in reversed(operands) if each and each.is_value), "")


def growth(step: Callable[[], object], alive: Callable[[], Counter[Key]]) -> Counter[Key]:
    """By how much one more step changes each count of what is alive, if two in a row add to it.

    Garbage is slow to collect, so that is done only once a step seems to have left something.
    """
    before = alive()
    step()
    if alive().total() <= before.total():
        return Counter()
    gc.collect()
    before = alive()
    step()
    gc.collect()
    change = alive()
    change.subtract(before)
    return change if change.total() > 0 else Counter()


@contextmanager
def compiling(what: str) -> Iterator[None]:
    """Logs the time of work that is done once, so that a benchmark can tell it from steps."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    logger = logging.getLogger("unifreeze")
    logger.debug("%s took %.2f s.", what, seconds, extra={"compile_seconds": seconds})
