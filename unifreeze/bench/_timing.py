"""Interleaved timing: short samples of every variant, in a new random order each round."""

import ctypes
import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from unifreeze._tree._scan import cheap_collections
from unifreeze.bench._result import Side
from unifreeze.bench._statistics import FEWEST_PAIRS, Ratio, judge, paired_ratio

# Does its unit of work so many times, and gives the seconds that one took.
Sample = Callable[[int], float]

_SHORTEST_SAMPLE = 0.008  # seconds; long enough to refill the caches that the last side took
_FIRST_LOOK = 8  # the fewest pairs that have 99% bounds


def sampler(step: Callable[[], object], wait: Callable[[], object]) -> Sample:
    """Times steps up to the end of `wait`, since an engine may return before it has done them."""

    def sample(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        wait()
        return (time.perf_counter() - start) / repeats

    return sample


@dataclass(frozen=True)
class Variant:
    """One of the things that are timed. The variants of one group run next to each other."""

    sample: Sample
    seconds: float  # roughly what one unit takes
    group: str = ""


@dataclass(frozen=True)
class Question:
    """Whether one variant takes at most `limit` times as long as another."""

    subject: str
    reference: str
    limit: float | None
    precision: float = math.inf  # sampling goes on until the bounds are this close to the median


class Times:
    """Each variant's seconds by round. Samples of one round make a pair."""

    def __init__(self, names: Collection[str]) -> None:
        self.by_round: dict[str, dict[int, float]] = {name: {} for name in names}

    def ratio(self, subject: str, reference: str, confidence: float = 0.95) -> Ratio:
        first, second = self.by_round[subject], self.by_round[reference]
        return paired_ratio([(first[n], second[n]) for n in first if n in second], confidence)

    def median(self, name: str) -> float:
        return statistics.median(self.by_round[name].values())


def time_interleaved(
    variants: Mapping[str, Variant],
    questions: Sequence[Question],
    control: tuple[str, str],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    units: int | None = None,
) -> Times:
    """Sample until every question is settled or the time is up, but for six rounds at least.

    A sample is so many `units` of work, or by default as many as take a few milliseconds.
    """
    groups: dict[str, list[str]] = {}
    for name, variant in variants.items():
        groups.setdefault(variant.group, []).append(name)
    repeats = {
        group: units or math.ceil(_SHORTEST_SAMPLE / max(variants[name].seconds for name in names))
        for group, names in groups.items()
    }
    times = Times(variants)
    shuffler = random.Random()
    with cheap_collections():  # or a full collection lands in one side's sample
        deadline = clock() + seconds
        rounds = 0
        look = _FIRST_LOOK
        while questions and (rounds < FEWEST_PAIRS or clock() < deadline):
            running = {*control, *(name for q in questions for name in (q.subject, q.reference))}
            for group in shuffler.sample(list(groups), len(groups)):
                for name in shuffler.sample(groups[group], len(groups[group])):
                    if name in running:
                        times.by_round[name][rounds] = variants[name].sample(repeats[group])
            rounds += 1
            if rounds == look:
                look *= 2
                questions = [q for q in questions if not _settled(q, times, control)]
    return times


def _settled(question: Question, times: Times, control: tuple[str, str]) -> bool:
    # Each look is another chance to stop on a fluke, so looks are few and ask for 99%.
    ratio = times.ratio(question.subject, question.reference, 0.99)
    if math.sqrt(ratio.high / ratio.low) - 1 > question.precision:
        return False
    limit = question.limit
    return limit is None or judge(ratio, limit, times.ratio(*control)) != "inconclusive"


class Sampled(Protocol):
    def sample(self, repeats: int, /) -> float: ...


S = TypeVar("S", bound=Sampled)


@dataclass(frozen=True)
class WarmedUp(Generic[S]):
    """A side that is ready to be timed."""

    name: str
    runs: S
    first_seconds: float
    warm_seconds: float
    peak_bytes: int | None

    def variant(self, group: str = "") -> Variant:
        return Variant(self.runs.sample, self.warm_seconds, group)

    def side(self, label: str, times: Times | None, work: int | None = None) -> Side:
        """Its entry in a row. Compilation is what the first run took beyond a later one."""
        if times is None or not times.by_round.get(self.name):
            return Side(label, work=work)
        seconds = times.median(self.name)
        return Side(label, seconds, max(self.first_seconds - seconds, 0), self.peak_bytes, work)


def warm_up(name: str, make: Callable[[], S], runs: int = 3, *, memory: bool = True) -> WarmedUp[S]:
    """Make a side and run it. Given more than one run, the peak leaves the first one out."""
    footprint = Footprint() if memory else None
    side = make()
    seconds = [side.sample(1)]
    if footprint and runs > 1:
        footprint.forget_peak()
    seconds += [side.sample(1) for _ in range(runs - 1)]
    return WarmedUp(name, side, seconds[0], min(seconds), footprint.peak() if footprint else None)


class Footprint:
    """How far this process grows from now on, leaving out mapped files such as libraries."""

    def __init__(self) -> None:
        self._works = self.forget_peak()
        self._before = _status("RssAnon") if self._works else 0

    def forget_peak(self) -> bool:
        """Start the peak again from what is in use, say once compilation is over."""
        gc.collect()
        try:
            # Freed memory that the allocator kept would be reused without showing as growth.
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            _status("RssAnon")
        except (OSError, KeyError):
            return False
        return True

    def peak(self) -> int | None:
        if not self._works:
            return None
        return max(_status("VmHWM") - _status("RssFile") - _status("RssShmem") - self._before, 0)


def _status(field: str) -> int:
    lines = (line.partition(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int({name: rest for name, _, rest in lines}[field].split()[0]) * 1024
