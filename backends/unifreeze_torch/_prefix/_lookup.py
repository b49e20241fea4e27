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
from unifreeze.backend._narrowing import Flow
from unifreeze.backend._observed import Phase
from unifreeze_torch._arrays import type_name
from unifreeze_torch._devices import wait_for
from unifreeze_torch._prefix._entries import TokenEntries, WholeEntries
from unifreeze_torch._prefix._executor import Executor
from unifreeze_torch._prefix._graph import Node, Rows, ancestry
from unifreeze_torch._prefix._keys import Changes, graph_key
from unifreeze_torch._prefix._padding import PaddingTracker
from unifreeze_torch._prefix._serialize import laid_out
from unifreeze_torch._prefix._settings import is_reduced, precisions
from unifreeze_torch._prefix._unpadded import Unpadded

_REMEMBERED = 256  # ends of graphs
_CHECKED = 2  # of a graph's first hits, which are computed again
_FLOW = Flow[Node](
    sources=lambda node: [parent for parent in node.parents if parent.meta.axis is not None],
    size=lambda node: node.size,
    work=lambda node: node.op.work if node.op and node.pick is None else 0,
)


@dataclass(eq=False)
class Lookup:
    """Finds or computes the values that one call of a model needs, and counts its hits."""

    session: CacheSession | None
    executor: Executor
    changes: Changes
    phase: Phase
    batch: int
    padding: PaddingTracker | None = None

    def __post_init__(self) -> None:
        self._kinds: set[int] = set()
        self._missed: dict[int, Miss] = {}  # by their place in the batch
        self.examples = self.misses = 0
        self._asked = self.changed = False
        self.booked = self.worked = 0.0  # the seconds of looking up, and of computing
        self._by_token = (
            TokenEntries(self.padding.positions, self.executor) if self.padding else None
        )

    def value(self, node: Node, or_earlier: bool = True) -> Tensor:
        """A node's elements. They stay on the node, and must not be written to.

        `or_earlier` lets the cache hold a narrower node that comes shortly before it.
        """
        # A view that leaves nothing out is as good as what it views, which others may want too.
        whole = node
        while whole.root and not whole.parents[0].several and whole.size >= whole.parents[0].size:
            whole = whole.parents[0]
        # One that was computed on the way to another is stored too, or the next hit would lack it.
        if whole.op and not (whole.fetched and whole.value is not None and whole.rows is None):
            whole.fetched = True
            # Embeddings at the batch's width would never hit, and take no time to compute.
            is_light = (
                whole.tokens and not whole.heavy and self.padding and not self.padding.reading
            )
            session = self.session if whole.worth_caching and not is_light else None
            earlier = _FLOW.narrowing(whole) if session and or_earlier else None
            if session and not earlier:
                self._fetch(session, whole)
            else:
                if earlier:
                    self.value(earlier.point, or_earlier=False)
                whole.value = laid_out(self._value_of(whole, None), whole.meta)
        if self.padding and self._skips(whole) and whole.tokens:
            self.padding.altered = True
            self.padding.spoiled += [whole, node]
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
        if self.padding:
            self.padding.forget_values()
        self.session = self.padding = self._by_token = None

    def _skips(self, node: Node) -> bool:
        """Whether a node's masked positions may be left out."""
        return bool(node.by_token and self.padding and self.padding.skips)

    def _by_token_for(self, node: Node) -> TokenEntries | None:
        """The entries without masked positions, if the rule has held for this node so far."""
        holds = node.by_token and self.padding and not self.padding.reading
        return self._by_token if holds else None

    def _fetch(self, session: CacheSession, target: Node) -> None:
        wait_for(target.meta.device)  # or what is still queued there would count as looking up
        start = time.perf_counter()
        worked = self.worked
        self._asked = True
        by_token = self._by_token_for(target)
        # A trial must give the model the plain loop's numbers at masked positions too.
        serves = self._skips(target) or target.tokens is None
        form = by_token if by_token and serves else WholeEntries(self.batch)
        self.changes.mark(*form.give_keys(target), self._kinds)
        if target.changing:
            self._compute_changing(target)
            return
        found = session.get_or_compute(
            *_cache_keys(form, target),
            partial(self._compute_missing, session, form, target),
            partial(self._confirm, form, target),
            self.phase.kind,
        )
        self._missed = found.misses | self._missed
        if self.padding and by_token and found.misses and target.keeps_width:
            self.padding.missed_by_width = True
        target.value = form.unpack(target, found.entries, None)
        target.rows = None
        if by_token and not serves:
            by_token.give_keys(target)
            entries = by_token.pack(target, target.value, None)
            session.put(*_cache_keys(by_token, target), entries, self.phase.kind)
        self.booked += time.perf_counter() - start - (self.worked - worked)

    def _compute_missing(
        self, session: CacheSession, form: WholeEntries, target: Node, missing: Sequence[int]
    ) -> list[bytes]:
        rows = self._rows(tuple(missing))
        # An automatic cache judges its worth by the time of the whole work.
        if not session.automatic and (form is not self._by_token or self._skips(target)):
            self._recall_part(session, form, target, rows)
        return form.pack(target, self._compute(target, rows), rows)

    def _confirm(self, form: WholeEntries, target: Node, hits: Mapping[int, bytes]) -> bool:
        """Computes a few hits again, padding and all. False if they differ from what was stored."""
        places = tuple(hits)[-_CHECKED:]
        rows = self._rows(places)
        start = time.perf_counter()
        again = form.pack(target, self.executor.value(target, self.batch, rows), rows)
        self.booked -= time.perf_counter() - start  # it happens once, and says nothing of what pays
        dtype = numpy_type(type_name(torch.empty(0, dtype=target.meta.dtype)))
        both = [hits[place] for place in places], again
        stored, fresh = (np.frombuffer(form.counted(target, each, rows), dtype) for each in both)
        keys = form.keys(target)
        half = bool(keys and keys.half) or any(map(is_reduced, precisions(target.meta.device)))
        return agree(stored, fresh, half)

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

    def _recall_part(
        self, session: CacheSession, form: WholeEntries, target: Node, rows: Rows
    ) -> None:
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
            if form.keys(node) is None:
                return True
            if _end_of(node) not in others:  # in a folder, each question takes a while
                return False
            places = rows or range(self.batch)
            graph, examples = _cache_keys(form, node)
            entries = session.peek(graph, [examples[place] for place in places])
            found = [entry for entry in entries if entry is not None]
            if len(found) == len(places):
                node.value = form.unpack(node, found, rows)
                node.rows = rows
                if self.padding and form is self._by_token:
                    self.padding.spoiled.append(node)
            return node.value is not None

        ancestry(target, recalled)

    def _rows(self, places: tuple[int, ...]) -> Rows:
        return places if len(places) < self.batch else None

    def _compute(self, node: Node, rows: Rows = None) -> Tensor:
        start = time.perf_counter()
        value = self._value_of(node, rows)
        wait_for(node.meta.device)
        self.worked += time.perf_counter() - start
        return value

    def _value_of(self, node: Node, rows: Rows) -> Tensor:
        if self.padding and self._skips(node):
            return Unpadded(self.executor, self.padding).value(node, rows)
        return self.executor.value(node, self.batch, rows)


def _cache_keys(form: WholeEntries, node: Node) -> tuple[bytes, Sequence[bytes]]:
    keys = form.keys(node)
    assert keys is not None
    return graph_key(keys, node.meta.device), keys.examples


def _end_of(node: Node) -> tuple[str, bytes]:
    assert node.op is not None
    return node.weight, node.op.digest
