"""`Cache`: what frozen prefixes gave for each example, found by content, within one budget."""

import math
import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from numbers import Real
from pathlib import Path

from unifreeze._cache._kinds import Kind, Ledgers
from unifreeze._cache._storage import FolderStorage, MemoryStorage
from unifreeze._errors import UnifreezeError
from unifreeze._machine import memory_size

LIMIT_VARIABLE = "UNIFREEZE_CACHE_MB"


class Cache:
    """The frozen prefix's results for each example, for trainers, models and runs to share.

    An entry is found by the example's inputs, the frozen values and the operations on them. So a
    change to any of those is a miss, and a cache never changes a result.

    Args:
        folder: Keeps the entries there, for other processes and later runs too. By default they
            are in memory.
        limit_mb: The most that it may take. By default that is a quarter of the memory of the
            machine or container, or of the free space for the folder. Memory is divided among
            the training processes of a host.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> x, y = np.eye(4), np.array([0, 1, 0, 1])
        >>> cache = uf.Cache(folder="features")
        >>> history = uf.Trainer(net.freeze("body"), cache=cache).fit((x, y), epochs=3)
        >>> cache.hits, cache.misses
        (8, 4)
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, limit_mb: float | None = None
    ) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise UnifreezeError(f"folder takes a path, or None for memory, not {folder!r}.")
        if limit_mb is not None and not (isinstance(limit_mb, Real) and limit_mb >= 0):
            raise UnifreezeError(f"limit_mb takes a number of megabytes, not {limit_mb!r}.")
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._limit_mb = limit_mb
        self._storage = MemoryStorage() if self._folder is None else FolderStorage(self._folder)
        self._lock = threading.RLock()
        self._hits = self._misses = 0
        self._last_asked: dict[bytes, int] = {}  # by graph key: the count of examples at that time
        self._ledgers = Ledgers()
        self._ends: set[Hashable] = set()
        self._met: set[int] = set()  # hashes of examples that were computed, to explain misses
        self._was_full = False

    @property
    def hits(self) -> int:
        """How many examples were found in it, in this process."""
        return self._hits

    @property
    def misses(self) -> int:
        """How many examples were looked for and had to be computed, in this process."""
        return self._misses

    @property
    def nbytes(self) -> int:
        """The size of the entries that it holds."""
        return self._storage.nbytes()

    def clear(self) -> None:
        """Drop every entry, also from the folder, and count hits and misses from 0."""
        with self._lock:
            self._storage.clear()
            self._hits = self._misses = 0
            self._last_asked.clear()
            self._ledgers = Ledgers()
            self._met.clear()
            self._was_full = False

    def __repr__(self) -> str:
        where = "memory" if self._folder is None else f'"{self._folder}"'
        counts = f"{self.hits:,} hits, {self.misses:,} misses"
        return f"<Cache in {where}: {self.nbytes / 1e6:,.1f} MB, {counts}>"

    def __reduce__(self) -> tuple[type["Cache"], tuple[Path | None, float | None]]:
        """Another process gets the same folder, or an empty cache in its own memory."""
        return Cache, (self._folder, self._limit_mb)

    def _limit(self, processes: int) -> float:
        """The bytes that it may take in one of so many processes."""
        given = None if self._limit_mb is None else self._limit_mb * 1e6
        if isinstance(self._storage, FolderStorage):
            return self._storage.room() / 4 if given is None else given
        with suppress(KeyError, ValueError):
            processes = max(int(os.environ["LOCAL_WORLD_SIZE"]), 1)
        return (_memory_limit() if given is None else given) / processes

    def _note_use(self, graph_key: bytes, kind: Kind) -> None:
        self._last_asked[graph_key] = self._hits + self._misses
        self._ledgers.of(kind).graphs.add(graph_key)

    def _make_room(self, needed: int, limit: float, mean_size: float, kind: Kind) -> float:
        """Drops graphs that have gone out of use, and gives the bytes that are free then.

        Epochs come round again, so dropping the oldest entries for the newest would never hit.
        For the same reason, a folder keeps the graphs that other live runs use.
        """
        free = limit - self._storage.taken()
        if free >= needed:
            return free
        # Unused for as long as it would take to fill the cache twice.
        before = self._hits + self._misses - 2 * limit / mean_size
        spared = self._ledgers.spared_by(kind)
        droppable = [key for key in self._storage.droppable() if key not in spared]
        for graph_key in sorted(droppable, key=lambda key: self._last_asked.get(key, -1)):
            if free >= needed or self._last_asked.get(graph_key, -math.inf) >= before:
                break
            if not self._storage.drop(graph_key):
                break
            self._last_asked.pop(graph_key, None)
            self._ledgers.forget(graph_key)
            free = limit - self._storage.taken()
        return free

    def _take_room(self, lacking: float, limit: float, kind: Kind) -> float:
        """Deletes entries of the other kind of call that never hit. Gives the free bytes."""
        if other := self._ledgers.giving_way_to(kind):
            for graph_key, example_keys in other.give_up(lacking).items():
                self._storage.delete(graph_key, example_keys)
        return limit - self._storage.taken()


def _memory_limit() -> float:
    given = os.environ.get(LIMIT_VARIABLE)
    try:
        return float(given) * 1e6 if given else memory_size() / 4
    except ValueError:
        raise UnifreezeError(
            f"{LIMIT_VARIABLE} must be a number of megabytes, not {given!r}."
        ) from None
