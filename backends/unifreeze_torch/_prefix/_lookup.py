"""The value of a recipe: from the cache for the examples that are in it, else computed."""

import time
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from unifreeze._cache._session import Miss, agree
from unifreeze._digests import digest_of
from unifreeze._dtypes import numpy_type
from unifreeze.backend import CacheSession
from unifreeze.backend._observed import Phase
from unifreeze_torch._arrays import type_name
from unifreeze_torch._prefix._executor import Computer, Rows
from unifreeze_torch._prefix._graph import Node, ancestry
from unifreeze_torch._prefix._keys import Changes, give_keys
from unifreeze_torch._prefix._serialize import examples_of, from_examples, laid_out
from unifreeze_torch._prefix._settings import is_reduced, precisions

_REMEMBERED = 256  # ends of recipes
_CHECKED = 2  # of a recipe's first hits, which are computed again


class Lookup:
    """For one call of a model."""

    def __init__(
        self,
        store: CacheSession | None,
        computer: Computer,
        changes: Changes,
        phase: Phase,
        batch: int,
    ) -> None:
        self._store, self._computer, self._changes = store, computer, changes
        self._phase, self._batch = phase, batch
        self._kinds: set[int] = set()
        self._missed: dict[int, Miss] = {}  # by their place in the batch
        self.examples = self.misses = 0
        self._asked = self.changed = False
        self.booked = self.worked = 0.0  # the seconds of looking up, and of computing

    def value(self, node: Node) -> Tensor:
        """It stays on the node, and must not be written to."""
        # A view that leaves nothing out is as good as what it views, which others may want too.
        whole = node
        while whole.root and whole.parents[0].form and whole.size >= whole.parents[0].size:
            whole = whole.parents[0]
        # One that was computed on the way to another is stored too, or the next hit would lack it.
        if whole.step and not (whole.fetched and whole.value is not None and whole.rows is None):
            whole.fetched = True
            if self._store and whole.worth:
                self._fetch(self._store, whole)
            else:
                whole.value = laid_out(self._computer.value(whole, self._batch), whole.form)
        return self._computer.value(node, self._batch)

    def regroup(self, batch: int) -> None:
        """Counts the examples so far. One has hit if all that was asked of it was found."""
        if self._store and self._asked:
            hits = self._batch - len(self._missed)
            self._store.count(hits, len(self._missed))
            self._phase.add_examples(hits, self._missed.values())
            self.examples += self._batch
            self.misses += len(self._missed)
        self._batch, self._missed, self._asked = batch, {}, False

    def finish(self) -> None:
        self.regroup(self._batch)
        self._store = None

    def _fetch(self, store: CacheSession, target: Node) -> None:
        start, worked, self._asked = time.perf_counter(), self.worked, True
        self._changes.mark(give_keys(target, self._batch), self._kinds)
        if target.changing:
            self._compute_changing(target)
            return
        found = store.get_or_compute(
            _recipe_of(target),
            target.examples,
            partial(self._compute_missing, store, target),
            partial(self._confirm, target),
        )
        self._missed = found.misses | self._missed
        target.value, target.rows = from_examples(found.entries, target.form), None
        self.booked += time.perf_counter() - start - (self.worked - worked)

    def _compute_missing(
        self, store: CacheSession, target: Node, missing: Sequence[int]
    ) -> list[bytes]:
        if not store.automatic:  # which judges its worth by the time of the whole work
            self._recall_part(store, target, self._rows(tuple(missing)))
        return self._entries(target, tuple(missing))

    def _confirm(self, target: Node, hits: Mapping[int, bytes]) -> bool:
        """Computes a few of the hits again. False if they differ from what was stored."""
        places = tuple(hits)[-_CHECKED:]
        worked = self.worked
        again = self._entries(target, places)
        self.booked -= self.worked - worked  # it happens once, so it says nothing of what pays
        self.worked = worked
        dtype = numpy_type(type_name(torch.empty(0, dtype=target.form.dtype)))
        stored = np.frombuffer(b"".join(hits[place] for place in places), dtype)
        half = target.half or any(map(is_reduced, precisions(target.form.device)))
        return agree(stored, np.frombuffer(b"".join(again), dtype), half)

    def _compute_changing(self, target: Node) -> None:
        """Only the work before the first thing that keeps changing is looked up."""
        self.changed = True
        before = ancestry(target, lambda node: not node.changing or node.value is not None)
        steady = [node for node in before if node.worth and node.form and not node.changing]
        for node in steady:
            self.value(node)
        if not steady:
            self._missed = dict.fromkeys(range(self._batch), Miss.CHANGED) | self._missed
        target.value = laid_out(self._compute(target), target.form)

    def _recall_part(self, store: CacheSession, target: Node, rows: Rows) -> None:
        """Lets the work go on from the entries of a shorter prefix, as another policy has left."""
        if len(store.ends) >= _REMEMBERED:
            store.ends.clear()
        store.ends.add(own := _end_of(target))
        if not (others := store.ends - {own}):
            return

        @cache
        def recalled(node: Node) -> bool:
            if node.value is not None or not (node.step and node.form and node.worth):
                return node.value is not None
            if _end_of(node) not in others:  # in a folder, each question takes a while
                return False
            places = rows or range(self._batch)
            entries = store.peek(_recipe_of(node), [node.examples[place] for place in places])
            if None not in entries:
                form = node.form.resized(self._batch, len(places))
                node.value, node.rows = from_examples(entries, form), rows
            return node.value is not None

        ancestry(target, recalled)

    def _rows(self, places: tuple[int, ...]) -> Rows:
        return places if len(places) < self._batch else None

    def _entries(self, node: Node, places: tuple[int, ...]) -> list[bytes]:
        computed = self._compute(node, self._rows(places))
        return list(map(bytes, examples_of(computed, node.form.axis, len(places))))

    def _compute(self, node: Node, rows: Rows = None) -> Tensor:
        start = time.perf_counter()
        value = self._computer.value(node, self._batch, rows)
        self.worked += time.perf_counter() - start
        return value


def _recipe_of(node: Node) -> bytes:
    """Its key, with the settings under which it would be computed now."""
    device = node.form.device
    return digest_of(node.key + repr((torch.get_default_dtype(), precisions(device))).encode())


def _end_of(node: Node) -> tuple[str, bytes]:
    assert node.step is not None
    return node.weight, node.step.text
