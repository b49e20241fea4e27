"""How far a trainer has come, as plain data that a saved run holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Mean:
    """A weighted mean that grows."""

    total: float = 0.0
    weight: float = 0.0
    count: int = 0

    def add(self, number: float, weight: float) -> None:
        self.total += number * float(weight)
        self.weight += float(weight)
        self.count += 1

    @property
    def value(self) -> float:
        if not self.count:
            return float("nan")
        return self.total / self.weight if self.weight else 0.0


def add_each(means: dict[str, Mean], numbers: Mapping[str, float], weight: float) -> None:
    """Adds each number to the mean of its name."""
    for name, number in numbers.items():
        means.setdefault(name, Mean()).add(number, weight)


def values_of(means: Mapping[str, Mean]) -> dict[str, float]:
    return {name: mean.value for name, mean in means.items()}


@dataclass
class Position:
    """The progress over all calls of `fit`. An epoch is finished once it has been scored."""

    step: int = 0
    epoch: int = 0  # finished epochs
    staged: int = -1  # the schedule's stages up to here have applied

    # The update that is under way.
    pending: int = 0  # batches that await it
    weight: float = 0.0  # their number of targets
    update_loss: Mean = field(default_factory=Mean)
    update_parts: dict[str, Mean] = field(default_factory=dict)  # of a loss that gives a dict

    # The epoch that is under way.
    data: str = ""  # the fingerprint of what it reads
    batch: int = 0  # batches done
    marks: list[str] = field(default_factory=list)  # digests of some of those
    trained: bool = False  # all are done, and only the scoring is left
    epoch_loss: Mean = field(default_factory=Mean)
    epoch_parts: dict[str, Mean] = field(default_factory=dict)

    # The last finished epoch.
    closing: bool = False  # its `fit` has not yet gone on from it, nor ended
    uncalled: list[str] = field(default_factory=list)  # names of callbacks that are yet to get it

    def restart_epoch(self) -> None:
        self.batch = 0
        self.marks = []
        self.trained = False
        self.epoch_loss = Mean()
        self.epoch_parts = {}
