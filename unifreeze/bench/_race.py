"""Interleaved timing: short samples of every side, in a new random order each round."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unifreeze.bench._ratios import FEWEST_PAIRS, Ratio, judge, paired_ratio

# Does its unit of work so many times, and gives the seconds that one took.
Sample = Callable[[int], float]

_SHORTEST_SAMPLE = 0.008  # seconds; long enough to refill the caches that the last side took
_FIRST_LOOK = 8  # the fewest pairs that have 99% bounds


def sampler(step: Callable[[], Any], wait: Callable[[], Any]) -> Sample:
    """Times steps up to the end of `wait`, since an engine may return before it has done them."""

    def sample(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        wait()
        return (time.perf_counter() - start) / repeats

    return sample


@dataclass(frozen=True)
class Lane:
    """One side of a race. The lanes of one heat run next to each other."""

    sample: Sample
    seconds: float  # roughly what one unit takes
    heat: str = ""


@dataclass(frozen=True)
class Question:
    """Whether one lane takes at most `limit` times as long as another."""

    subject: str
    reference: str
    limit: float | None
    precision: float = math.inf  # sampling goes on until the bounds are this close to the median


class Times:
    """Each lane's seconds by round. Samples of one round make a pair."""

    def __init__(self, names: Collection[str]) -> None:
        self.by_round: dict[str, dict[int, float]] = {name: {} for name in names}

    def ratio(self, subject: str, reference: str, confidence: float = 0.95) -> Ratio:
        first, second = self.by_round[subject], self.by_round[reference]
        return paired_ratio([(first[n], second[n]) for n in first if n in second], confidence)

    def median(self, name: str) -> float:
        return statistics.median(self.by_round[name].values())


def race(
    lanes: Mapping[str, Lane],
    questions: Sequence[Question],
    control: tuple[str, str],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    units: int | None = None,
) -> Times:
    """Sample until every question is settled or the time is up, but for six rounds at least.

    A sample is so many `units` of work, or by default as many as take a few milliseconds.
    """
    heats: dict[str, list[str]] = {}
    for name, lane in lanes.items():
        heats.setdefault(lane.heat, []).append(name)
    repeats = {
        heat: units or math.ceil(_SHORTEST_SAMPLE / max(lanes[name].seconds for name in names))
        for heat, names in heats.items()
    }
    times, shuffler = Times(lanes), random.Random()
    gc.collect()
    gc.freeze()  # or a full collection over every side's objects lands in one side's sample
    try:
        deadline, rounds, look = clock() + seconds, 0, _FIRST_LOOK
        while questions and (rounds < FEWEST_PAIRS or clock() < deadline):
            running = {*control, *(name for q in questions for name in (q.subject, q.reference))}
            for heat in shuffler.sample(list(heats), len(heats)):
                for name in shuffler.sample(heats[heat], len(heats[heat])):
                    if name in running:
                        times.by_round[name][rounds] = lanes[name].sample(repeats[heat])
            rounds += 1
            if rounds == look:
                look *= 2
                questions = [q for q in questions if not _settled(q, times, control)]
    finally:
        gc.unfreeze()
    return times


def _settled(question: Question, times: Times, control: tuple[str, str]) -> bool:
    # Each look is another chance to stop on a fluke, so looks are few and ask for 99%.
    ratio = times.ratio(question.subject, question.reference, 0.99)
    if math.sqrt(ratio.high / ratio.low) - 1 > question.precision:
        return False
    limit = question.limit
    return limit is None or judge(ratio, limit, times.ratio(*control)) != "inconclusive"
