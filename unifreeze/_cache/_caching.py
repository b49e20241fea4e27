"""The options `cache` and `frozen_dropout`, which a `Trainer` and `fast` both take."""

from dataclasses import dataclass
from typing import Any

from unifreeze._cache._session import Usage
from unifreeze._cache._store import Cache
from unifreeze._errors import UnifreezeError
from unifreeze.backend import Peers
from unifreeze.backend.bundled import fast_paths_off


@dataclass(frozen=True)
class Caching:
    cache: Cache | None = None
    automatic: bool = False  # the cache is ours, not one that the user passed
    frozen_dropout: bool = True

    @staticmethod
    def of(cache: Any, frozen_dropout: Any) -> "Caching":
        if not isinstance(frozen_dropout, bool):
            raise UnifreezeError(f"frozen_dropout takes True or False, not {frozen_dropout!r}.")
        if isinstance(cache, Cache):
            return Caching(cache, False, frozen_dropout)
        if not isinstance(cache, str) or cache not in ("auto", "inference", "off"):
            raise UnifreezeError(
                f'cache takes one of "auto", "inference", "off", or a uf.Cache(), not {cache!r}.'
            )
        on = cache != "off"
        return Caching(Cache() if on else None, on, frozen_dropout and cache != "inference")

    def usage(self, finite: bool, peers: Peers | None) -> Usage | None:
        if self.cache is None or fast_paths_off():
            return None
        return Usage(self.cache, self.automatic, finite, peers.size if peers else 1)
