"""`Cache`: what frozen prefixes gave for each example, found by content, within one budget."""

import math
import os
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from unifreeze._cache._shelves import OVERHEAD, FolderShelf, MemoryShelf
from unifreeze._errors import UnifreezeError
from unifreeze._machine import memory_size
from unifreeze.backend._skip import Store

LIMIT_VARIABLE = "UNIFREEZE_CACHE_MB"
_UNTIL_FIRST_HIT = 256e6  # bytes; augmented data would else fill the whole budget for nothing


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
        self._shelf = MemoryShelf() if self._folder is None else FolderShelf(self._folder)
        self._lock = threading.RLock()
        self._hits = self._misses = 0
        self._last_asked: dict[bytes, int] = {}  # for each recipe, by the count of examples
        self._ends: set[Hashable] = set()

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
        return self._shelf.nbytes()

    def clear(self) -> None:
        """Drop every entry, also from the folder, and count hits and misses from 0."""
        with self._lock:
            self._shelf.clear()
            self._hits = self._misses = 0
            self._last_asked.clear()

    def __repr__(self) -> str:
        where = "memory" if self._folder is None else f'"{self._folder}"'
        counts = f"{self.hits:,} hits, {self.misses:,} misses"
        return f"<Cache in {where}: {self.nbytes / 1e6:,.1f} MB, {counts}>"

    def __reduce__(self) -> Any:
        """Another process gets the same folder, or an empty cache in its own memory."""
        return Cache, (self._folder, self._limit_mb)

    def _limit(self, processes: int) -> float:
        given = None if self._limit_mb is None else self._limit_mb * 1e6
        if isinstance(self._shelf, FolderShelf):
            return self._shelf.room() / 4 if given is None else given
        with suppress(KeyError, ValueError):
            processes = max(int(os.environ["LOCAL_WORLD_SIZE"]), 1)
        return (_memory_limit() if given is None else given) / processes

    def _make_room(self, needed: int, limit: float, size: int) -> float:
        """Drops recipes that have gone out of use, and gives the bytes that are free then.

        Epochs come round again, so dropping the oldest entries for the newest would never hit.
        For the same reason, a folder keeps the recipes that other live runs use.
        """
        if (free := limit - self._shelf.taken()) >= needed:
            return free
        # Unused for as long as it would take to fill the cache twice.
        before = self._hits + self._misses - 2 * limit / size
        for recipe in sorted(self._shelf.droppable(), key=lambda r: self._last_asked.get(r, -1)):
            if free >= needed or self._last_asked.get(recipe, -math.inf) >= before:
                break
            if not self._shelf.drop(recipe):
                break
            self._last_asked.pop(recipe, None)
            free = limit - self._shelf.taken()
        return free


class Usage(Store):
    """`finite` says that the data is an array, whose examples are sure to come again."""

    def __init__(self, cache: Cache, automatic: bool, finite: bool, processes: int) -> None:
        self._cache, self.automatic, self.ends = cache, automatic, cache._ends
        self._limit, self._on_trial = cache._limit(processes), automatic and not finite
        self.hits = self.misses = 0
        self._full = ""

    def find(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        cache = self._cache
        with cache._lock:
            found = cache._shelf.get(recipe, examples)
            if recipe in cache._last_asked or any(entry is not None for entry in found):
                cache._last_asked[recipe] = cache._hits + cache._misses
            return found

    def peek(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        with self._cache._lock:
            return self._cache._shelf.get(recipe, examples)

    def keep(self, recipe: bytes, examples: Sequence[bytes], entries: Sequence[bytes]) -> None:
        if not entries:
            return
        cache, size = self._cache, len(entries[0]) + OVERHEAD
        on_trial = self._on_trial and not cache._hits and self._limit > _UNTIL_FIRST_HIT
        limit = _UNTIL_FIRST_HIT if on_trial else self._limit
        with cache._lock:
            free = cache._make_room(size * len(entries), limit, size)
            fitting = int(min(max(free, 0) / size, len(entries)))
            if fitting:
                cache._shelf.put(recipe, dict(zip(examples[:fitting], entries, strict=False)))
                cache._last_asked[recipe] = cache._hits + cache._misses
        if fitting < len(entries):
            self._full = f"It is full at {limit / 1e6:,.1f} MB, " + (
                'which is all that "auto" stores until an example comes again. Pass a uf.Cache.'
                if on_trial
                else f"which is its limit. Set {LIMIT_VARIABLE}, or pass uf.Cache(limit_mb=...)."
            )
        elif not on_trial and '"auto"' in self._full:
            self._full = ""

    def count(self, hits: int, misses: int) -> None:
        with self._cache._lock:
            self.hits, self.misses = self.hits + hits, self.misses + misses
            self._cache._hits += hits
            self._cache._misses += misses

    def notes(self) -> list[str]:
        if not self.hits + self.misses:
            return []
        counts = f"{self.hits:,} examples hit and {self.misses:,} missed"
        held = f"The cache holds {self._cache.nbytes / 1e3:,.0f} kB."
        return [f"The frozen prefix is cached: {counts}. {held} {self._full}".strip()]


def _memory_limit() -> float:
    given = os.environ.get(LIMIT_VARIABLE)
    try:
        return float(given) * 1e6 if given else memory_size() / 4
    except ValueError:
        raise UnifreezeError(
            f"{LIMIT_VARIABLE} must be a number of megabytes, not {given!r}."
        ) from None
