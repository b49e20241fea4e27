"""The value of a recipe: from the cache for the examples that are in it, else computed."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from unifreeze.backend.bundled import Store, digest_of
from unifreeze_torch._prefix._computing import Computer
from unifreeze_torch._prefix._contents import content_digest, examples_of, from_examples, laid_out
from unifreeze_torch._prefix._recipes import Node, ancestry

_REMEMBERED = 256  # kinds of recipe


class Changes:
    """Tells which parts of a recipe change from call to call, so that they are not stored."""

    def __init__(self) -> None:
        self._earlier: dict[Any, deque[list[bytes]]] = {}

    def nodes(self, order: Sequence[Node], parts: list[bytes], first_time: set[Any]) -> set[Node]:
        """Those that differ from both calls before, and all that follows from them."""
        kind = hash(tuple(map(_kind_of, order, parts)))
        if kind not in self._earlier and len(self._earlier) >= _REMEMBERED:
            del self._earlier[next(iter(self._earlier))]
        earlier = self._earlier.setdefault(kind, deque(maxlen=2))
        changing: set[Node] = set()
        if kind in first_time:  # a second recipe of this kind in one call is no change
            return changing
        first_time.add(kind)
        if len(earlier) == 2 and parts not in earlier:
            for node, *versions in zip(order, parts, *earlier, strict=True):
                if len(set(versions)) == 3 or not changing.isdisjoint(node.parents):
                    changing.add(node)
        earlier.append(parts)
        return changing


class Lookup:
    """For one call of a model."""

    def __init__(
        self, store: Store | None, computer: Computer, changes: Changes, batch: int
    ) -> None:
        self._store, self._computer, self._changes, self._batch = store, computer, changes, batch
        self._kinds: set[Any] = set()
        self._missed: set[int] = set()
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
                self._fetch(whole)
            else:
                whole.value = laid_out(self._computer.value(whole, self._batch), whole.form)
        return self._computer.value(node, self._batch)

    def regroup(self, batch: int) -> None:
        """Counts the examples so far. One has hit if nothing had to be computed for it."""
        if self._store and self._asked:
            self._store.count(self._batch - len(self._missed), len(self._missed))
            self.examples, self.misses = (
                self.examples + self._batch,
                self.misses + len(self._missed),
            )
        self._batch, self._missed, self._asked = batch, set(), False

    def finish(self) -> None:
        self.regroup(self._batch)
        self._store = None

    def _fetch(self, target: Node) -> None:
        assert self._store is not None
        start, worked, order, self._asked = time.perf_counter(), self.worked, ancestry(target), True
        parts = _parts(order, self._batch)
        if changing := self._changes.nodes(order, parts, self._kinds):
            self.changed = True
            steady = [p for n in order if n in changing for p in n.parents if p not in changing]
            for node in (steady := [node for node in steady if node.worth and node.form]):
                self.value(node)
            self._missed.update(range(0 if steady else self._batch))
            target.value = laid_out(self._compute(target), target.form)
            return
        recipe, examples = digest_of(b"".join(parts)), _examples(order, self._batch)
        entries: list[Any] = self._store.find(recipe, examples)
        missing = tuple(place for place, entry in enumerate(entries) if entry is None)
        if missing:
            rows = missing if len(missing) < self._batch else None
            if not self._store.automatic:  # which judges its worth by the time of the whole work
                self._recall_part(self._store, target, rows)
            computed = self._compute(target, rows)
            made = list(map(bytes, examples_of(computed, target.form.axis, len(missing))))
            self._store.keep(recipe, [examples[place] for place in missing], made)
            for place, entry in zip(missing, made, strict=True):
                entries[place] = entry
        target.value, target.rows = from_examples(entries, target.form), None
        self._missed.update(missing)
        self.booked += time.perf_counter() - start - (self.worked - worked)

    def _recall_part(self, store: Store, target: Node, rows: tuple[int, ...] | None) -> None:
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
            if _end_of(node) not in others:  # a digest for every node would take quadratic time
                return False
            order, places = ancestry(node), rows or range(self._batch)
            recipe = digest_of(b"".join(_parts(order, self._batch)))
            examples = _examples(order, self._batch)
            entries = store.peek(recipe, [examples[place] for place in places])
            if None not in entries:
                form = node.form.resized(self._batch, len(places))
                node.value, node.rows = from_examples(entries, form), rows
            return node.value is not None

        ancestry(target, recalled)

    def _compute(self, node: Node, rows: tuple[int, ...] | None = None) -> Any:
        start = time.perf_counter()
        value = self._computer.value(node, self._batch, rows)
        self.worked += time.perf_counter() - start
        return value


def _end_of(node: Node) -> Any:
    assert node.step is not None
    return node.weight, node.step.text


def _kind_of(node: Node, part: bytes) -> Any:
    """What stays the same when a constant changes."""
    if node.step is not None:
        return node.step.func
    return node.weight or node.form.shape if node.form.axis is None else part


def _parts(order: Sequence[Node], batch: int) -> list[bytes]:
    """A recipe as bytes, in which neither the batch's size nor its examples appear."""
    places, parts = {node: place for place, node in enumerate(order)}, []
    for node in order:
        if node.step is not None:
            wiring = (node.pick or 0, *map(places.__getitem__, node.parents))
            parts.append(node.step.text + array("q", wiring).tobytes())
        elif node.form.axis is None:
            node.digest = node.digest or content_digest(node.value)
            parts.append(node.digest)
        else:
            form = node.form.resized(batch, 1)
            parts.append(digest_of(b"%a" % ((tuple(form.shape), form.dtype, form.axis),)))
    return parts


def _examples(order: Sequence[Node], batch: int) -> list[bytes]:
    inputs = [node for node in order if node.step is None and node.form.axis is not None]
    for node in inputs:
        if node.digest is None:
            node.digest = list(map(digest_of, examples_of(node.value, node.form.axis, batch)))
    return [digest_of(b"".join(row)) for row in zip(*(n.digest for n in inputs), strict=True)]
