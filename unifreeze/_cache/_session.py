"""One run's use of a cache: its limit, its counts, and the check of each graph's first hits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._shelves import OVERHEAD
from unifreeze._cache._store import LIMIT_VARIABLE, Cache
from unifreeze._errors import warn
from unifreeze.backend._observed import Miss
from unifreeze.backend._skip import Features, Store

_UNTIL_FIRST_HIT = 256e6  # bytes; augmented data would else fill the whole budget for nothing
_MOST_MET = 200_000  # hashes that are kept to explain misses, two for each example
_ROUNDING, _HALF_ROUNDING = 1e-3, 5e-2  # as shares of the largest value
# Empty entries beside a recipe's examples, which tell later runs how its check came out.
_RIGHT, _WRONG = b"right", b"wrong"
_DISTRUST = (
    "Cached results of the frozen prefix differed from those computed again, so it is cached no "
    "more, and computed values are used. An example's result seems to depend on its batch, or on "
    "something that is not among the model's inputs and values."
)


class Usage(Store):
    """`finite` says that the data is an array, whose examples are sure to come again."""

    def __init__(self, cache: Cache, automatic: bool, finite: bool, processes: int) -> None:
        self._cache, self.automatic, self.ends = cache, automatic, cache._ends
        self._limit, self._on_trial = cache._limit(processes), automatic and not finite
        self._used = False
        self._full_at: float | None = None
        self._verdicts: dict[bytes, bytes | None] = {}
        self._batches: dict[bytes, set[int]] = {}  # those met by each recipe that is unchecked

    def find(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        cache = self._cache
        with cache._lock:
            found = self.peek(recipe, examples)
            if recipe in cache._last_asked or any(entry is not None for entry in found):
                cache._last_asked[recipe] = cache._hits + cache._misses
            return found

    def peek(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        with self._cache._lock:
            if self._verdict(recipe) == _WRONG:
                return [None] * len(examples)
            return self._cache._shelf.get(recipe, examples)

    def keep(self, recipe: bytes, examples: Sequence[bytes], entries: Sequence[bytes]) -> None:
        if not entries or self._verdict(recipe) == _WRONG:
            return
        cache, size = self._cache, len(entries[0]) + OVERHEAD
        limit = self._limit
        if self._on_trial and not cache._hits:
            limit = min(limit, _UNTIL_FIRST_HIT)
        with cache._lock:
            free = cache._make_room(size * len(entries), limit, size)
            fitting = int(min(max(free, 0) / size, len(entries)))
            if fitting:
                cache._shelf.put(recipe, dict(zip(examples[:fitting], entries, strict=False)))
                cache._last_asked[recipe] = cache._hits + cache._misses
        if fitting < len(entries):
            self._full_at, cache._was_full = limit, True
        elif self._full_at != limit:
            self._full_at = None

    def unchecked(self, recipe: bytes, batch: Sequence[bytes]) -> bool:
        """A batch that has come before in the same order could show no mixing of examples."""
        if self._verdict(recipe):
            return False
        met, company = self._batches.setdefault(recipe, set()), hash(tuple(batch))
        if company in met:
            return False
        if self._full_at is None:
            met.add(company)
        return True

    def check(self, recipe: bytes, stored: Features, computed: Features, half: bool) -> bool:
        tolerance = _HALF_ROUNDING if half else _ROUNDING
        right = all(_agree(*pair, tolerance) for pair in zip(stored, computed, strict=True))
        verdict = self._verdicts[recipe] = _RIGHT if right else _WRONG
        self._batches.pop(recipe, None)
        with self._cache._lock:
            if not right:
                self._cache._shelf.drop(recipe)
            self._cache._shelf.put(recipe, {verdict: b""})
        if not right:
            warn(_DISTRUST)
        return right

    def why_missed(self, recipe: bytes, examples: Sequence[bytes]) -> list[Miss]:
        if self._verdict(recipe) == _WRONG:
            return [Miss.DISTRUSTED] * len(examples)
        met = self._cache._met
        hashes = [(hash(example), hash((recipe, example))) for example in examples]
        unknown = Miss.NEW if len(met) < _MOST_MET else Miss.UNTOLD
        absent = Miss.NO_ROOM if self._cache._was_full else Miss.LOST
        reasons = [
            absent if here in met else Miss.CHANGED if anywhere in met else unknown
            for anywhere, here in hashes
        ]
        if len(met) < _MOST_MET:
            met.update(*hashes)
        return reasons

    def count(self, hits: int, misses: int) -> None:
        with self._cache._lock:
            self._used = True
            self._cache._hits += hits
            self._cache._misses += misses

    def notes(self) -> list[str]:
        if not self._used:
            return []
        notes = [f"The cache holds {self._cache.nbytes / 1e3:,.0f} kB."]
        if self._full_at == self._limit:
            notes.append(
                f"It is full at {self._limit / 1e3:,.0f} kB, which is its limit. "
                f"Set {LIMIT_VARIABLE}, or pass uf.Cache(limit_mb=...)."
            )
        elif self._full_at is not None:
            notes.append(
                f'It is full at {self._full_at / 1e6:,.0f} MB, which is all that "auto" stores '
                "until an example comes again. Pass a uf.Cache."
            )
        return [" ".join(notes)]

    def _verdict(self, recipe: bytes) -> bytes | None:
        """How the check of a recipe's first hits came out, or None before it."""
        if recipe not in self._verdicts:
            with self._cache._lock:
                wrong, right = self._cache._shelf.get(recipe, [_WRONG, _RIGHT])
            self._verdicts[recipe] = None
            if wrong is not None:
                self._verdicts[recipe] = _WRONG
            elif right is not None:
                self._verdicts[recipe] = _RIGHT
        return self._verdicts[recipe]


def _agree(stored: NDArray[Any], computed: NDArray[Any], tolerance: float) -> bool:
    """Whether two computations of the same features differ by rounding at most."""
    if stored.shape != computed.shape:
        return False
    if stored.dtype.kind in "biu":
        return np.array_equal(stored, computed)
    if stored.dtype.itemsize <= 2:
        tolerance = _HALF_ROUNDING
        stored, computed = stored.astype(np.float32), computed.astype(np.float32)
    # Masks hold infinities, or the largest numbers that there are, which would hide all else.
    sizes = np.abs(computed)
    largest = sizes[sizes < 1e8].max(initial=0)
    with np.errstate(over="ignore"):
        return np.allclose(stored, computed, tolerance, tolerance * largest, equal_nan=True)
