"""Ratios of paired times, their bounds, and what they say about a limit."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from unifreeze._errors import UnifreezeError

Verdict = Literal["pass", "regression", "inconclusive"]

# 1 is a crash, and 2 a user's mistake.
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "regression": 3, "inconclusive": 4}
FEWEST_PAIRS = 6  # with fewer, even the whole range misses the median more than 5% of the time


@dataclass(frozen=True)
class Ratio:
    """One time over another: the median over pairs of samples, with its bounds."""

    median: float
    low: float
    high: float
    pairs: int

    def __post_init__(self) -> None:
        if not 0 < self.low <= self.median <= self.high < math.inf:
            raise ValueError(f"{self.median} within {self.low} and {self.high} is no ratio")

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.low:.3f} to {self.high:.3f})"


def paired_ratio(pairs: Sequence[tuple[float, float]], confidence: float = 0.95) -> Ratio:
    """The median ratio of some pairs of times.

    The bounds are the sign test's, so they hold however skewed or spiky the noise is.
    """
    ratios = sorted(first / second for first, second in pairs)
    count = len(ratios)
    rank = 0
    ways = 1  # in which exactly `rank` ratios can lie below the median
    tail = 1  # in which at most so many can
    while tail / 2**count <= (1 - confidence) / 2:
        rank += 1
        ways = ways * (count - rank + 1) // rank
        tail += ways
    if not rank:
        raise ValueError(f"{count} pairs are too few for {confidence:.0%} bounds")
    return Ratio(statistics.median(ratios), ratios[rank - 1], ratios[-rank], count)


def quotient(now: Ratio, before: Ratio) -> Ratio:
    """How a ratio moved between two runs, whose errors are independent."""
    median = now.median / before.median
    down = math.hypot(math.log(now.median / now.low), math.log(before.high / before.median))
    up = math.hypot(math.log(now.high / now.median), math.log(before.median / before.low))
    return Ratio(median, median / math.exp(down), median * math.exp(up), now.pairs)


def judge(ratio: Ratio, limit: float, control: Ratio | None = None) -> Verdict:
    """Whether the bounds lie within the limit, beyond it, or across it.

    Where the same code differed from itself in the control, the bounds widen by that much.
    """
    bias = 1.0 if control is None else max(control.low, 1 / control.high, 1.0)
    if ratio.low / bias > limit:
        return "regression"
    return "pass" if ratio.high * bias <= limit else "inconclusive"


def require_share(tolerance: object) -> None:
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise UnifreezeError(f"tolerance is a share, such as 0.05 for 5%, not {tolerance!r}.")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    order: list[Verdict] = ["pass", "inconclusive", "regression"]
    return max(verdicts, key=order.index, default="pass")
