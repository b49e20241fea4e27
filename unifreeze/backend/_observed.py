"""What was seen of a frozen prefix during a run, as data from which a `plan` is worded."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from unifreeze._cache._cost_model import Caches
from unifreeze._cache._kinds import Kind
from unifreeze._cache._session import Miss
from unifreeze.backend._boundary import Boundary, Cause, Stop


@dataclass
class Phase:
    """The sums over all calls of training, or of evaluation. Work is in any one unit."""

    kind: Kind = Kind.TRAINING
    work: float = 0.0
    in_prefix: float = 0.0
    skipped: float = 0.0
    hits: int = 0
    misses: Counter[Miss] = field(default_factory=Counter)
    gains: dict[Cause, float] = field(default_factory=partial(defaultdict, float))
    # The work of the calls in which the prefix ended so, by its last layer and what stopped it.
    ends: dict[tuple[str, Stop | None], float] = field(default_factory=partial(defaultdict, float))
    caching: Caches = Caches.YES

    def add_call(self, work: float, boundary: Boundary, skipped: float) -> None:
        """Adds a forward pass, of whose work the share `skipped` was not done."""
        self.work += work
        self.in_prefix += work * boundary.share
        self.skipped += work * skipped
        self.ends[boundary.after, boundary.stop] += work
        for cause, share in boundary.gains.items():
            self.gains[cause] += work * share

    def add_examples(self, hits: int, misses: Iterable[Miss]) -> None:
        """Adds a batch's examples, with the reason for each one that missed."""
        self.hits += hits
        self.misses.update(misses)

    def add(self, other: "Phase") -> None:
        """Adds the sums of other calls."""
        self.work += other.work
        self.in_prefix += other.in_prefix
        self.skipped += other.skipped
        if other.caching is not Caches.YES:
            self.caching = other.caching
        self.add_examples(other.hits, other.misses.elements())
        for cause, work in other.gains.items():
            self.gains[cause] += work
        for end, work in other.ends.items():
            self.ends[end] += work


@dataclass
class Observed:
    """What one `fit`, or one `with uf.fast`, has seen."""

    training: Phase = field(default_factory=Phase)
    evaluation: Phase = field(default_factory=partial(Phase, Kind.EVALUATION))
    epochs: set[int] = field(default_factory=set)  # those that began, if a trainer counts them

    def add(self, other: "Observed") -> None:
        """Adds what another runner has seen."""
        self.training.add(other.training)
        self.evaluation.add(other.evaluation)
        self.epochs |= other.epochs
