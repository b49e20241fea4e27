"""What was seen of a frozen prefix during a run, as data from which a `plan` is worded."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from unifreeze.backend._boundary import Boundary, Cause, Stop


class Miss(Enum):
    """Why an example was not in the cache."""

    NEW = auto()
    CHANGED = auto()  # it was computed before, with other frozen values or operations
    NO_ROOM = auto()  # it was computed before, just as now, and the cache has been full
    LOST = auto()  # the same with room to spare, as when a folder was deleted
    DISTRUSTED = auto()  # its graph has failed the check of first hits
    UNTOLD = auto()  # there were too many examples to remember


@dataclass
class Phase:
    """The sums over all calls of training, or of evaluation. Work is in any one unit."""

    work: float = 0.0
    in_prefix: float = 0.0
    skipped: float = 0.0
    hits: int = 0
    misses: Counter[Miss] = field(default_factory=Counter)
    gains: dict[Cause, float] = field(default_factory=partial(defaultdict, float))
    # The work of the calls in which the prefix ended so, by its last layer and what stopped it.
    ends: dict[tuple[str, Stop | None], float] = field(default_factory=partial(defaultdict, float))

    def add_call(self, work: float, boundary: Boundary, skipped: float) -> None:
        """Adds a forward pass, of whose work the share `skipped` was not done."""
        self.work += work
        self.in_prefix += work * boundary.share
        self.skipped += work * skipped
        self.ends[boundary.after, boundary.stop] += work
        for cause, share in boundary.gains.items():
            self.gains[cause] += work * share

    def add_examples(self, hits: int, misses: Iterable[Miss]) -> None:
        self.hits += hits
        self.misses.update(misses)

    def add(self, other: "Phase") -> None:
        self.work += other.work
        self.in_prefix += other.in_prefix
        self.skipped += other.skipped
        self.add_examples(other.hits, other.misses.elements())
        for cause, work in other.gains.items():
            self.gains[cause] += work
        for end, work in other.ends.items():
            self.ends[end] += work


@dataclass
class Observed:
    """What one `fit`, or one `with uf.fast`, has seen."""

    training: Phase = field(default_factory=Phase)
    evaluation: Phase = field(default_factory=Phase)

    def add(self, other: "Observed") -> None:
        self.training.add(other.training)
        self.evaluation.add(other.evaluation)
