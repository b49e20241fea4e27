"""Which examples deserve room in a cache, judged for training and for evaluation apart.

An entry *waits* from when it is stored until its example comes again. Entries of augmented data
wait for ever, so only so many may wait, and they give way to the other kind of call.
"""

from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

_ON_TRUST = 256e6  # bytes that may be stored, though no example has come again
_CREDIT = 8  # bytes that may be stored for each that has, as data with a few views needs
_SLOTS = 2**20  # for the fingerprints of examples that were turned away
_MOST_LISTED = 2**21  # waiting entries of one graph, since a folder may hold far more than memory


class Kind(Enum):
    """A kind of call. All kinds find the same entries, but each earns its own room."""

    TRAINING = auto()
    EVALUATION = auto()


class Ledger:
    """What became of the examples that one kind of call has computed. Sizes are in bytes."""

    def __init__(self) -> None:
        self.turns = 0  # runs of calls with none of another kind between
        self.graphs: set[bytes] = set()  # those that its latest turn has found entries in or stored
        self._new = 0  # the size of all examples that came for the first time
        self._returned = 0  # and of those that came a second time
        self._hit = 0  # and of those among them that found their entry waiting
        self._waiting: dict[bytes, dict[bytes, int]] = {}  # sizes by graph key and example key
        self._waiting_size = 0
        self._has_turned_away = False

    @property
    def repeats(self) -> bool:
        """Whether a fair share of its examples have come again."""
        return _CREDIT * self._returned >= self._new

    def allowance(self) -> float:
        """How much more may be stored of examples that are not known to come again."""
        earned = _CREDIT * (self._returned if self.repeats else self._hit)
        return max(_ON_TRUST, earned) - self._waiting_size - self._hit

    def meet(self, graph_key: bytes, example_keys: Iterable[bytes]) -> None:
        """Ends the wait of those of the examples that it has stored."""
        if waiting := self._waiting.get(graph_key):
            size = sum(waiting.pop(key, 0) for key in example_keys)
            self._waiting_size -= size
            self._hit += size
            self._returned += size

    def offer(self, graph_key: bytes, sizes: Mapping[bytes, int]) -> set[bytes]:
        """Counts computed examples, and gives the keys of those that are known to come again.

        They were turned away before. A few among many new ones do not count, since random crops
        meet by chance.
        """
        again = {key for key in sizes if self._was_turned_away(graph_key, key)}
        size = sum(sizes[key] for key in again)
        self._returned += size
        self._new += sum(sizes.values()) - size
        return again if self.repeats or 2 * len(again) > len(sizes) else set()

    def wait_for(self, graph_key: bytes, sizes: Mapping[bytes, int]) -> None:
        """Notes entries that were stored when their examples first came."""
        waiting = self._waiting.setdefault(graph_key, {})
        for key, size in sizes.items():
            if key not in waiting and len(waiting) < _MOST_LISTED:
                waiting[key] = size
                self._waiting_size += size

    def turn_away(self, graph_key: bytes, example_keys: Iterable[bytes]) -> None:
        """Remembers examples that are not kept. Later ones take their slots by chance."""
        for key in example_keys:
            slot, fingerprint = _slot_and_fingerprint(graph_key, key)
            self._fingerprints[slot] = fingerprint
            self._has_turned_away = True

    def give_up(self, size: float) -> dict[bytes, list[bytes]]:
        """Stops waiting for the newest entries of so much size. Gives their keys by graph."""
        given: dict[bytes, list[bytes]] = {}
        target = self._waiting_size - size
        for graph_key, waiting in self._waiting.items():
            while waiting and self._waiting_size > target:
                key, freed = waiting.popitem()
                self._waiting_size -= freed
                given.setdefault(graph_key, []).append(key)
        for graph_key, keys in given.items():
            self.turn_away(graph_key, keys)
        return given

    def forget(self, graph_key: bytes) -> None:
        """Notes that a graph's entries were dropped."""
        self._waiting_size -= sum(self._waiting.pop(graph_key, {}).values())
        self.graphs.discard(graph_key)

    def _was_turned_away(self, graph_key: bytes, example_key: bytes) -> bool:
        if not self._has_turned_away:
            return False
        slot, fingerprint = _slot_and_fingerprint(graph_key, example_key)
        return bool(self._fingerprints[slot] == fingerprint)

    @cached_property
    def _fingerprints(self) -> NDArray[np.uint64]:
        return np.zeros(_SLOTS, np.uint64)


class Ledgers:
    """The ledger of each kind of call, and which kind gives way when the cache is full."""

    def __init__(self) -> None:
        self._training, self._evaluation = Ledger(), Ledger()
        self._calling: Kind | None = None

    def of(self, kind: Kind) -> Ledger:
        return self._training if kind is Kind.TRAINING else self._evaluation

    def look_up(self, kind: Kind, graph_key: bytes, example_keys: Collection[bytes]) -> None:
        """Notes that a call has asked for some examples, whichever kind has stored them."""
        ledger = self.of(kind)
        if kind is not self._calling:
            self._calling = kind
            ledger.turns += 1
            ledger.graphs.clear()
        self._training.meet(graph_key, example_keys)
        self._evaluation.meet(graph_key, example_keys)

    def giving_way_to(self, kind: Kind) -> Ledger | None:
        """The other kind's ledger, if its waiting entries must make room for this kind's.

        Validation data is nearly always fixed, so evaluation comes first until it has had two
        turns to show that.
        """
        evaluation = self._evaluation
        if kind is Kind.EVALUATION:
            return self._training if evaluation.turns <= 2 or evaluation.repeats else None
        in_vain = evaluation.turns >= 2 and not evaluation.repeats
        return evaluation if in_vain and self._training.repeats else None

    def spared_by(self, kind: Kind) -> Collection[bytes]:
        """The other kind's graphs that this one may not drop, however long they have lain idle."""
        own = self.of(kind)
        other = self._evaluation if own is self._training else self._training
        return () if own.repeats else other.graphs

    def forget(self, graph_key: bytes) -> None:
        """Notes that a graph's entries were dropped."""
        self._training.forget(graph_key)
        self._evaluation.forget(graph_key)


def _slot_and_fingerprint(graph_key: bytes, example_key: bytes) -> tuple[int, int]:
    fingerprint = xxh3_64_intdigest(graph_key + example_key)
    return fingerprint % _SLOTS, fingerprint
