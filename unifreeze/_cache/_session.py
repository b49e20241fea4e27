"""One run's use of a cache: its limit, its counts, and the check of each graph's first hits.

An entry is found by two keys. A graph key is the digest of some operations and frozen values. An
example key is the digest of one example's inputs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._storage import OVERHEAD
from unifreeze._cache._store import Cache
from unifreeze._errors import warn

_UNTIL_FIRST_HIT = 256e6  # bytes; augmented data would else fill the whole budget for nothing
_MOST_MET = 200_000  # hashes that are kept to explain misses, two for each example
_ROUNDING, _HALF_ROUNDING = 1e-3, 5e-2  # as shares of the largest value
# Empty entries beside a graph's examples, which tell later runs how its check came out.
_RIGHT, _WRONG = b"right", b"wrong"
_DISTRUST = (
    "Cached results of the frozen prefix differed from those computed again, so it is cached no "
    "more, and computed values are used. An example's result seems to depend on its batch, or on "
    "something that is not among the model's inputs and values."
)


class Miss(Enum):
    """Why an example was not in the cache."""

    NEW = auto()
    CHANGED = auto()  # it was computed before, with other frozen values or operations
    NO_ROOM = auto()  # it was computed before, just as now, and the cache has been full
    LOST = auto()  # the same with room to spare, as when a folder was deleted
    DISTRUSTED = auto()  # its graph has failed the check of first hits
    UNTOLD = auto()  # there were too many examples to remember


@dataclass(frozen=True)
class Found:
    """An entry for each example, and by their places why some had to be computed."""

    entries: list[bytes]
    misses: dict[int, Miss]


@dataclass(frozen=True)
class CacheStatus:
    """The bytes that a cache holds and may hold. `full_at` is the bound that it has run into."""

    nbytes: int
    limit: float
    full_at: float | None


class CacheSession:
    """A cache as one `fit` or one `with uf.fast` uses it.

    Args:
        cache: The entries.
        automatic: The user did not ask for it, so it should be left where it does not pay.
        finite: The data is an array, whose examples are sure to come again.
        processes: How many processes share the machine's memory.
    """

    def __init__(self, cache: Cache, automatic: bool, finite: bool, processes: int) -> None:
        self.automatic = automatic
        # Hints at where the stored graphs end, which all sessions of the cache share.
        self.ends: set[Hashable] = cache._ends
        self._cache = cache
        self._limit = cache._limit(processes)
        self._on_trial = automatic and not finite
        self._used = False
        self._full_at: float | None = None
        self._verdicts: dict[bytes, bytes | None] = {}
        self._batches: dict[bytes, set[int]] = {}  # those met by each graph that is unchecked

    def get_or_compute(
        self,
        graph_key: bytes,
        example_keys: Sequence[bytes],
        compute: Callable[[Sequence[int]], Sequence[bytes]],
        confirm: Callable[[Mapping[int, bytes]], bool],
    ) -> Found:
        """Each example's entry, from the cache or else computed and stored.

        Args:
            graph_key: What is computed.
            example_keys: For which examples.
            compute: Gives the entries of the examples at some places in the batch.
            confirm: Gets a graph's first hits by their places, computes some of them again, and
                says whether they agree. If not, that graph is cached no more.
        """
        found = enumerate(self._find(graph_key, example_keys))
        entries = {place: entry for place, entry in found if entry is not None}
        if self._check_is_due(graph_key, example_keys) and entries:
            is_right = confirm(entries)
            self._record_check(graph_key, is_right)
            if not is_right:
                entries = {}
        if entries:
            self._on_trial = False
        places = range(len(example_keys))
        misses = {}
        if missing := [place for place in places if place not in entries]:
            absent = [example_keys[place] for place in missing]
            misses = dict(zip(missing, self._why_missed(graph_key, absent), strict=True))
            made = compute(missing)
            self.put(graph_key, absent, made)
            entries.update(zip(missing, made, strict=True))
        return Found([entries[place] for place in places], misses)

    def peek(self, graph_key: bytes, example_keys: Sequence[bytes]) -> list[bytes | None]:
        """Each example's entry or None. Entries that are only peeked at give way to others."""
        with self._cache._lock:
            if self._verdict(graph_key) == _WRONG:
                return [None] * len(example_keys)
            return self._cache._storage.get(graph_key, example_keys)

    def put(
        self, graph_key: bytes, example_keys: Sequence[bytes], entries: Sequence[bytes]
    ) -> None:
        """Stores those of the entries that there is room for. Their sizes may differ."""
        if not entries or self._verdict(graph_key) == _WRONG:
            return
        cache = self._cache
        needed = sum(map(len, entries)) + OVERHEAD * len(entries)
        limit = self._limit
        if self._on_trial and not cache._hits:
            limit = min(limit, _UNTIL_FIRST_HIT)
        with cache._lock:
            free = cache._make_room(needed, limit, needed / len(entries))
            if fitting := _fitting(example_keys, entries, free):
                cache._storage.put(graph_key, fitting)
                cache._last_asked[graph_key] = cache._hits + cache._misses
        if free < needed:
            self._full_at = limit
            cache._was_full = True
        elif self._full_at != limit:
            self._full_at = None

    def count(self, hits: int, misses: int) -> None:
        """Counts a batch's examples. One has hit if all that was asked for it was found."""
        with self._cache._lock:
            self._used = True
            self._cache._hits += hits
            self._cache._misses += misses

    def status(self) -> CacheStatus | None:
        """How full the cache is, or None if this session has not used it."""
        return CacheStatus(self._cache.nbytes, self._limit, self._full_at) if self._used else None

    def _find(self, graph_key: bytes, example_keys: Sequence[bytes]) -> list[bytes | None]:
        """Like `peek`, and marks the graph as being in use."""
        cache = self._cache
        with cache._lock:
            found = self.peek(graph_key, example_keys)
            if graph_key in cache._last_asked or any(entry is not None for entry in found):
                cache._last_asked[graph_key] = cache._hits + cache._misses
            return found

    def _check_is_due(self, graph_key: bytes, example_keys: Sequence[bytes]) -> bool:
        """Whether the graph is unchecked and the batch is new.

        A batch that has come before in the same order could show no mixing of examples.
        """
        if self._verdict(graph_key):
            return False
        met = self._batches.setdefault(graph_key, set())
        batch = hash(tuple(example_keys))
        if batch in met:
            return False
        if self._full_at is None:
            met.add(batch)
        return True

    def _record_check(self, graph_key: bytes, is_right: bool) -> None:
        verdict = self._verdicts[graph_key] = _RIGHT if is_right else _WRONG
        self._batches.pop(graph_key, None)
        with self._cache._lock:
            if not is_right:
                self._cache._storage.drop(graph_key)
            self._cache._storage.put(graph_key, {verdict: b""})
        if not is_right:
            warn(_DISTRUST)

    def _verdict(self, graph_key: bytes) -> bytes | None:
        """How the check of a graph's first hits came out, or None before it."""
        if graph_key not in self._verdicts:
            with self._cache._lock:
                wrong, right = self._cache._storage.get(graph_key, [_WRONG, _RIGHT])
            self._verdicts[graph_key] = None
            if wrong is not None:
                self._verdicts[graph_key] = _WRONG
            elif right is not None:
                self._verdicts[graph_key] = _RIGHT
        return self._verdicts[graph_key]

    def _why_missed(self, graph_key: bytes, example_keys: Sequence[bytes]) -> list[Miss]:
        if self._verdict(graph_key) == _WRONG:
            return [Miss.DISTRUSTED] * len(example_keys)
        met = self._cache._met
        remembers = len(met) < _MOST_MET
        hashes = [(hash(key), hash((graph_key, key))) for key in example_keys]
        reasons = []
        for in_any_graph, in_this_graph in hashes:
            if in_this_graph in met:
                reasons.append(Miss.NO_ROOM if self._cache._was_full else Miss.LOST)
            elif in_any_graph in met:
                reasons.append(Miss.CHANGED)
            else:
                reasons.append(Miss.NEW if remembers else Miss.UNTOLD)
        if remembers:
            met.update(*hashes)
        return reasons


def _fitting(keys: Sequence[bytes], entries: Sequence[bytes], free: float) -> dict[bytes, bytes]:
    """The entries that fit into so many bytes, by their keys. One that is too large is left out."""
    fitting = {}
    for key, entry in zip(keys, entries, strict=True):
        if len(entry) + OVERHEAD <= free:
            fitting[key] = entry
            free -= len(entry) + OVERHEAD
    return fitting


def agree(stored: NDArray[np.generic], computed: NDArray[np.generic], half: bool) -> bool:
    """Whether two computations of the same features differ by rounding at most.

    `half` says that some of the work was done in 16 bits.
    """
    if stored.shape != computed.shape:
        return False
    if stored.dtype.kind in "biu":
        return np.array_equal(stored, computed)
    if stored.dtype.itemsize <= 2:
        half = True
        stored, computed = stored.astype(np.float32), computed.astype(np.float32)
    tolerance = _HALF_ROUNDING if half else _ROUNDING
    # Masks hold infinities, or the largest numbers that there are, which would hide all else.
    sizes = np.abs(computed)
    largest = sizes[sizes < 1e8].max(initial=0)
    with np.errstate(over="ignore"):
        return np.allclose(stored, computed, tolerance, tolerance * largest, equal_nan=True)
