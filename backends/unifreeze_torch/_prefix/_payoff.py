"""Whether a cache that the user did not ask for repays its bookkeeping. It changes no result."""

import time
from collections.abc import Sequence
from typing import Any

from unifreeze.backend.bundled import digest_of
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._prefix._contents import examples_of

_FEWEST_CALLS, _FEWEST_SECONDS = 100, 0.5  # of bookkeeping, before it is judged
_SHARE = 0.03  # of a run's time, which it may take while nothing hits
_LANDMARKS = 100_000


class Payoff:
    def __init__(self, automatic: bool) -> None:
        self._judging = automatic
        self._start = time.perf_counter()
        self._calls = self._examples = self._computed = 0
        self._booked = self._worked = 0.0
        self._landmarks: set[bytes] = set()  # the first example of each batch
        self._waiting = self._given_up = self._repeats = False

    def wanted(self, tensors: Sequence[Any]) -> bool:
        """While it waits, it only looks out for an example that comes again."""
        inputs = [t for t in tensors[:1] if is_ordinary(t) and t.ndim and t.numel()]
        if self._judging and inputs and not self._repeats:
            some = inputs[0] if self._waiting else inputs[0][:1]
            digests = list(map(digest_of, examples_of(some, 0, len(some))))
            if self._waiting and not self._landmarks.isdisjoint(digests):
                self._waiting, self._repeats = False, True
            elif len(self._landmarks) < _LANDMARKS:
                self._landmarks.add(digests[0])
        return not (self._waiting or self._given_up)

    def note(self, booked: float, worked: float, examples: int, computed: int) -> None:
        """The seconds of one call's bookkeeping and frozen work, and the examples of each."""
        self._calls += 1
        self._booked, self._worked = self._booked + booked, self._worked + worked
        self._examples, self._computed = self._examples + examples, self._computed + computed
        if not self._judging or self._calls < _FEWEST_CALLS or self._booked < _FEWEST_SECONDS:
            return
        if self._computed and self._booked / self._examples > self._worked / self._computed:
            self._given_up, self._judging = True, False
        elif self._computed == self._examples and not self._repeats:
            self._waiting = self._booked > _SHARE * (time.perf_counter() - self._start)

    def notes(self) -> list[str]:
        if self._given_up:
            return ["The cache was left: computing this frozen prefix takes less than finding it."]
        if self._waiting:
            return ["No example has come again, so caching pauses until one does."]
        return []
