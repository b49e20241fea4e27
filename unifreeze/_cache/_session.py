"""One run's use of a cache: its limit, its counts, and the check of each graph's first hits.

An entry is found by two keys. A graph key is the digest of some operations and frozen values. An
example key is the digest of one example's inputs.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._kinds import Kind
from unifreeze._cache._storage import OVERHEAD
from unifreeze._cache._store import Cache
from unifreeze._errors import warn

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
    """How full a cache is.

    Attributes:
        nbytes: What it holds.
        limit: What it may hold.
        full: Whether it has run into that limit.
        stopped: The kinds of call whose new examples it no longer stores, since too few came again.
    """

    nbytes: int
    limit: float
    full: bool
    stopped: tuple[Kind, ...]


class CacheSession:
    """A cache as one `fit` or one `with uf.fast` uses it.

    Args:
        cache: The entries.
        automatic: The user did not ask for it, so it should be left where it does not pay.
        finite: The training data is an array, whose examples are sure to come again.
        processes: How many processes share the machine's memory.
        finite_evaluation: The same holds for the validation data.
        has_views: The training examples have a few versions, and come again only after some epochs.
    """

    def __init__(
        self,
        cache: Cache,
        automatic: bool,
        finite: bool,
        processes: int,
        finite_evaluation: bool = False,
        has_views: bool = False,
    ) -> None:
        self.automatic = automatic
        self.has_views = has_views
        self.judges = automatic and not has_views  # whether caching may pause or be left
        # Hints at where the stored graphs end, which all sessions of the cache share.
        self.ends: set[Hashable] = cache._ends
        self._cache = cache
        self._limit = cache._limit(processes)
        self._finite = {Kind.TRAINING: finite, Kind.EVALUATION: finite_evaluation}
        self._used = False
        self._full = dict.fromkeys(Kind, False)
        self._stopped = dict.fromkeys(Kind, False)
        self._verdicts: dict[bytes, bytes | None] = {}
        self._batches: dict[bytes, set[int]] = {}  # those stored by each unchecked graph

    def get_or_compute(
        self,
        graph_key: bytes,
        example_keys: Sequence[bytes],
        compute: Callable[[Sequence[int]], Sequence[bytes]],
        confirm: Callable[[Mapping[int, bytes]], bool],
        kind: Kind = Kind.TRAINING,
    ) -> Found:
        """Each example's entry, from the cache or else computed and stored.

        Args:
            graph_key: What is computed.
            example_keys: For which examples.
            compute: Gives the entries of the examples at some places in the batch.
            confirm: Gets a graph's first hits by their places, computes some of them again, and
                says whether they agree. If not, that graph is cached no more.
            kind: The kind of call, whose room new entries take.
        """
        found = enumerate(self._find(graph_key, example_keys, kind))
        entries = {place: entry for place, entry in found if entry is not None}
        if entries and self._check_is_due(graph_key, example_keys):
            is_right = confirm(entries)
            self._record_check(graph_key, is_right)
            if not is_right:
                entries = {}
        places = range(len(example_keys))
        misses = {}
        if missing := [place for place in places if place not in entries]:
            absent = [example_keys[place] for place in missing]
            misses = dict(zip(missing, self._why_missed(graph_key, absent), strict=True))
            made = compute(missing)
            if self.put(graph_key, absent, made, kind) and not self._verdict(graph_key):
                self._batches.setdefault(graph_key, set()).add(hash(tuple(example_keys)))
            entries.update(zip(missing, made, strict=True))
        return Found([entries[place] for place in places], misses)

    def peek(self, graph_key: bytes, example_keys: Sequence[bytes]) -> list[bytes | None]:
        """Each example's entry or None. Entries that are only peeked at give way to others."""
        with self._cache._lock:
            if self._verdict(graph_key) == _WRONG:
                return [None] * len(example_keys)
            return self._cache._storage.get(graph_key, example_keys)

    def has_passed_check(self, graph_key: bytes) -> bool:
        """Whether some of a graph's hits have been computed again, and were right."""
        return self._verdict(graph_key) == _RIGHT

    def put(
        self,
        graph_key: bytes,
        example_keys: Sequence[bytes],
        entries: Sequence[bytes],
        kind: Kind = Kind.TRAINING,
    ) -> bool:
        """Stores those of the entries that there is room for, and says whether there were any.

        Their sizes may differ.
        """
        if not entries or self._verdict(graph_key) == _WRONG:
            return False
        offered = dict(zip(example_keys, entries, strict=True))
        sizes = {key: len(entry) + OVERHEAD for key, entry in offered.items()}
        cache = self._cache
        with cache._lock:
            ledger = cache._ledgers.of(kind)
            again = ledger.offer(graph_key, sizes)
            new = {key: size for key, size in sizes.items() if key not in again}
            on_trial = self.automatic and not self._finite[kind]
            trusted = _fitting(new, ledger.allowance() if on_trial else math.inf)
            wanted = {key: size for key, size in sizes.items() if key in again} | trusted
            kept = self._with_room(wanted, kind)
            if kept:
                cache._storage.put(graph_key, {key: offered[key] for key in kept})
                cache._note_use(graph_key, kind)
                ledger.wait_for(graph_key, {key: new[key] for key in kept if key in new})
            if len(kept) < len(sizes):
                ledger.turn_away(graph_key, sizes.keys() - kept.keys())
                cache._was_full = True
        self._stopped[kind] = len(trusted) < len(new)
        return bool(kept)

    def count(self, hits: int, misses: int) -> None:
        """Counts a batch's examples. One has hit if all that was asked for it was found."""
        with self._cache._lock:
            self._used = True
            self._cache._hits += hits
            self._cache._misses += misses

    def status(self) -> CacheStatus | None:
        """How full the cache is, or None if this session has not used it."""
        if not self._used:
            return None
        stopped = tuple(kind for kind in Kind if self._stopped[kind])
        return CacheStatus(self._cache.nbytes, self._limit, any(self._full.values()), stopped)

    def _with_room(self, sizes: Mapping[bytes, int], kind: Kind) -> dict[bytes, int]:
        """Those of some entries for which room can be made within the limit."""
        if not sizes:
            return {}
        needed = sum(sizes.values())
        free = self._cache._make_room(needed, self._limit, needed / len(sizes), kind)
        self._full[kind] = free < needed
        if free < needed:
            self._cache._was_full = True
            free = self._cache._take_room(needed - free, self._limit, kind)
        return _fitting(sizes, free)

    def _find(
        self, graph_key: bytes, example_keys: Sequence[bytes], kind: Kind
    ) -> list[bytes | None]:
        """Like `peek`, and marks the graph and the examples as being in use."""
        cache = self._cache
        with cache._lock:
            found = self.peek(graph_key, example_keys)
            cache._ledgers.look_up(kind, graph_key, example_keys)
            if graph_key in cache._last_asked or any(entry is not None for entry in found):
                cache._note_use(graph_key, kind)
            return found

    def _check_is_due(self, graph_key: bytes, example_keys: Sequence[bytes]) -> bool:
        """Whether the graph is unchecked and the batch is new.

        A batch that has come before in the same order could show no mixing of examples.
        """
        if self._verdict(graph_key):
            return False
        return hash(tuple(example_keys)) not in self._batches.get(graph_key, ())

    def _record_check(self, graph_key: bytes, is_right: bool) -> None:
        verdict = self._verdicts[graph_key] = _RIGHT if is_right else _WRONG
        self._batches.pop(graph_key, None)
        with self._cache._lock:
            if not is_right:
                self._cache._storage.drop(graph_key)
                self._cache._ledgers.forget(graph_key)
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


def _fitting(sizes: Mapping[bytes, int], free: float) -> dict[bytes, int]:
    """The sizes that fit into so many bytes, by their keys. One that is too large is left out."""
    fitting = {}
    for key, size in sizes.items():
        if size <= free:
            fitting[key] = size
            free -= size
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
