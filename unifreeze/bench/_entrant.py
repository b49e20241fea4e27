"""Warming a side up, which is when its compilation and its memory are seen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from unifreeze.bench._memory import Footprint
from unifreeze.bench._race import Lane, Times
from unifreeze.bench._result import Side


class Sampled(Protocol):
    def sample(self, repeats: int, /) -> float: ...


S = TypeVar("S", bound=Sampled)


@dataclass(frozen=True)
class Entrant(Generic[S]):
    """A side that is ready to be timed."""

    name: str
    runs: S
    first_seconds: float
    warm_seconds: float
    peak_bytes: int | None

    def lane(self, heat: str = "") -> Lane:
        return Lane(self.runs.sample, self.warm_seconds, heat)

    def side(self, label: str, times: Times | None, work: int | None = None) -> Side:
        """Compilation is what the first run took beyond a later one."""
        if times is None or not times.by_round.get(self.name):
            return Side(label, work=work)
        seconds = times.median(self.name)
        return Side(label, seconds, max(self.first_seconds - seconds, 0), self.peak_bytes, work)


def enter(name: str, make: Callable[[], S], runs: int = 3, *, memory: bool = True) -> Entrant[S]:
    """Make a side and run it. Given more than one run, the peak leaves the first one out."""
    footprint = Footprint() if memory else None
    side = make()
    seconds = [side.sample(1)]
    if footprint and runs > 1:
        footprint.forget_peak()
    seconds += [side.sample(1) for _ in range(runs - 1)]
    return Entrant(name, side, seconds[0], min(seconds), footprint.peak() if footprint else None)
