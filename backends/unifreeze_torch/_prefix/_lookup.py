"""The value of a node: from the cache for the examples that are in it, else computed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from unifreeze._cache._session import Miss, agree
from unifreeze._dtypes import numpy_type
from unifreeze.backend import CacheSession
from unifreeze.backend._observed import Phase
from unifreeze_torch._arrays import type_name
from unifreeze_torch._prefix._executor import Executor
from unifreeze_torch._prefix._graph import Node, Rows, ancestry
from unifreeze_torch._prefix._keys import Changes, give_keys, graph_key
from unifreeze_torch._prefix._serialize import examples_of, from_examples, laid_out
from unifreeze_torch._prefix._settings import is_reduced, precisions

_REMEMBERED = 256  # ends of graphs
_CHECKED = 2  # of a graph's first hits, which are computed again


@dataclass(eq=False)
class Lookup:
    """Finds or computes the values that one call of a model needs, and counts its hits."""

    session: CacheSession | None
    executor: Executor
    changes: Changes
    phase: Phase
    batch: int

    def __post_init__(self) -> None:
        self._kinds: set[int] = set()
        self._missed: dict[int, Miss] = {}  # by their place in the batch
        self.examples = self.misses = 0
        self._asked = self.changed = False
        self.booked = self.worked = 0.0  # the seconds of looking up, and of computing

    def value(self, node: Node) -> Tensor:
        """A node's elements. They stay on the node, and must not be written to."""
        # A view that leaves nothing out is as good as what it views, which others may want too.
        whole = node
        while whole.root and not whole.parents[0].several and whole.size >= whole.parents[0].size:
            whole = whole.parents[0]
        # One that was computed on the way to another is stored too, or the next hit would lack it.
        if whole.op and not (whole.fetched and whole.value is not None and whole.rows is None):
            whole.fetched = True
            if self.session and whole.worth_caching:
                self._fetch(self.session, whole)
            else:
                whole.value = laid_out(self.executor.value(whole, self.batch), whole.meta)
        return self.executor.value(node, self.batch)

    def regroup(self, batch: int) -> None:
        """Counts the examples so far, and begins a new batch. A hit found all that was asked."""
        if self.session and self._asked:
            hits = self.batch - len(self._missed)
            self.session.count(hits, len(self._missed))
            self.phase.add_examples(hits, self._missed.values())
            self.examples += self.batch
            self.misses += len(self._missed)
        self.batch = batch
        self._missed = {}
        self._asked = False

    def finish(self) -> None:
        self.regroup(self.batch)
        self.session = None

    def _fetch(self, session: CacheSession, target: Node) -> None:
        start = time.perf_counter()
        worked = self.worked
        self._asked = True
        self.changes.mark(give_keys(target, self.batch), self._kinds)
        if target.changing:
            self._compute_changing(target)
            return
        found = session.get_or_compute(
            graph_key(target),
            target.example_keys,
            partial(self._compute_missing, session, target),
            partial(self._confirm, target),
            self.phase.kind,
        )
        self._missed = found.misses | self._missed
        target.value = from_examples(found.entries, target.meta)
        target.rows = None
        self.booked += time.perf_counter() - start - (self.worked - worked)

    def _compute_missing(
        self, session: CacheSession, target: Node, missing: Sequence[int]
    ) -> list[bytes]:
        if not session.automatic:  # which judges its worth by the time of the whole work
            self._recall_part(session, target, self._rows(tuple(missing)))
        return self._entries(target, tuple(missing))

    def _confirm(self, target: Node, hits: Mapping[int, bytes]) -> bool:
        """Computes a few of the hits again. False if they differ from what was stored."""
        places = tuple(hits)[-_CHECKED:]
        worked = self.worked
        again = self._entries(target, places)
        self.booked -= self.worked - worked  # it happens once, so it says nothing of what pays
        self.worked = worked
        dtype = numpy_type(type_name(torch.empty(0, dtype=target.meta.dtype)))
        stored = np.frombuffer(b"".join(hits[place] for place in places), dtype)
        half = target.half or any(map(is_reduced, precisions(target.meta.device)))
        return agree(stored, np.frombuffer(b"".join(again), dtype), half)

    def _compute_changing(self, target: Node) -> None:
        """Computes a node whose graph keeps changing. Only the work before that is looked up."""
        self.changed = True
        before = ancestry(target, lambda node: not node.changing or node.value is not None)
        steady = [
            node for node in before if node.worth_caching and not (node.several or node.changing)
        ]
        for node in steady:
            self.value(node)
        if not steady:
            self._missed = dict.fromkeys(range(self.batch), Miss.CHANGED) | self._missed
        target.value = laid_out(self._compute(target), target.meta)

    def _recall_part(self, session: CacheSession, target: Node, rows: Rows) -> None:
        """Lets the work go on from the entries of a shorter prefix, as another policy has left."""
        if len(session.ends) >= _REMEMBERED:
            session.ends.clear()
        own = _end_of(target)
        session.ends.add(own)
        others = session.ends - {own}
        if not others:
            return

        @cache
        def recalled(node: Node) -> bool:
            if node.value is not None or node.several or not (node.op and node.worth_caching):
                return node.value is not None
            if _end_of(node) not in others:  # in a folder, each question takes a while
                return False
            places = rows or range(self.batch)
            entries = session.peek(graph_key(node), [node.example_keys[place] for place in places])
            found = [entry for entry in entries if entry is not None]
            if len(found) == len(places):
                node.value = from_examples(found, node.meta.resized(self.batch, len(places)))
                node.rows = rows
            return node.value is not None

        ancestry(target, recalled)

    def _rows(self, places: tuple[int, ...]) -> Rows:
        return places if len(places) < self.batch else None

    def _entries(self, node: Node, places: tuple[int, ...]) -> list[bytes]:
        assert node.meta.axis is not None
        computed = self._compute(node, self._rows(places))
        return list(map(bytes, examples_of(computed, node.meta.axis, len(places))))

    def _compute(self, node: Node, rows: Rows = None) -> Tensor:
        start = time.perf_counter()
        value = self.executor.value(node, self.batch, rows)
        self.worked += time.perf_counter() - start
        return value


def _end_of(node: Node) -> tuple[str, bytes]:
    assert node.op is not None
    return node.weight, node.op.digest
