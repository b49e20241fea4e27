"""Whether a cache that the user did not ask for repays its lookups. It changes no result."""

import time
from collections.abc import Callable, Sequence
from enum import Enum, auto

from unifreeze._cache._kinds import Kind

_FEWEST_CALLS, _FEWEST_SECONDS = 100, 0.5  # of lookups, before they are judged
_SHARE = 0.03  # of a run's time, which lookups may take while nothing hits
_MOST_LANDMARKS = 100_000


class Caches(Enum):
    """What a cost model has decided."""

    YES = auto()
    PAUSED = auto()  # until an example comes again
    GIVEN_UP = auto()  # computing takes less than looking up


class CostModel:
    """Judges the lookups of one kind of call by their time.

    Args:
        judges: False for a cache that the user has asked for, which is always used.
    """

    def __init__(self, judges: bool) -> None:
        self.decision = Caches.YES
        self._judges = judges
        self._start = time.perf_counter()
        self._calls = self._examples = self._computed = 0
        self._lookup_seconds = self._compute_seconds = 0.0
        self._landmarks: set[bytes] = set()  # the first example of each batch
        self._has_repeats = False

    def wants(self, digests: Callable[[int | None], Sequence[bytes]]) -> bool:
        """Whether to use the cache for a batch.

        Args:
            digests: Gives the digests of so many of the batch's first examples, or of all.
        """
        if self._judges and not self._has_repeats:
            paused = self.decision is Caches.PAUSED
            seen = digests(None if paused else 1)
            if paused and not self._landmarks.isdisjoint(seen):
                self.decision, self._has_repeats = Caches.YES, True
            elif len(self._landmarks) < _MOST_LANDMARKS:
                self._landmarks.update(seen[:1])
        return self.decision is Caches.YES

    def record(
        self, lookup_seconds: float, compute_seconds: float, examples: int, computed: int
    ) -> None:
        """Takes the times of one batch, of whose examples `computed` were not found."""
        self._calls += 1
        self._lookup_seconds += lookup_seconds
        self._compute_seconds += compute_seconds
        self._examples += examples
        self._computed += computed
        if computed < examples:
            self._has_repeats = True
        too_early = self._calls < _FEWEST_CALLS or self._lookup_seconds < _FEWEST_SECONDS
        if not self._judges or too_early or not self._computed:
            return
        is_costly = self._lookup_seconds > _SHARE * (time.perf_counter() - self._start)
        if self._lookup_seconds / self._examples > self._compute_seconds / self._computed:
            self.decision, self._judges = Caches.GIVEN_UP, False
        elif is_costly and not self._has_repeats:
            self.decision = Caches.PAUSED


def cost_models(judges: bool) -> dict[Kind, CostModel]:
    """One for each kind of call, so that fixed validation data vouches for no augmented data."""
    return {kind: CostModel(judges) for kind in Kind}
