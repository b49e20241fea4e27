"""Going on from the entries of a shorter frozen prefix, as another policy has left them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
from jax.extend.core import Var

from unifreeze._digests import joined_digest
from unifreeze.backend import Array, Cut
from unifreeze_jax._prefix._array_digests import numeric_settings
from unifreeze_jax._prefix._compiled import CompiledPart
from unifreeze_jax._prefix._cutting import Graph, Node


@dataclass(frozen=True)
class _End:
    """Where a prefix ends. Any graph of the same model can find that place again.

    Attributes:
        changing: The paths of the values that were kept out of it.
        digest: Of its operations, constants and settings.
    """

    changing: frozenset[str]
    digest: bytes


@dataclass(frozen=True)
class Continuation:
    """The rest of a prefix, after a shorter one.

    Attributes:
        end: Of the shorter prefix.
        values: Those that the shorter prefix reads.
        stored: For each of its features, whether it is computed, and not a part of the batch.
        program: Takes the longer prefix's operands, and then the computed features.
    """

    end: _End
    values: list[Var]
    stored: list[bool]
    program: CompiledPart

    def needed(self, features: Sequence[Array]) -> list[Array]:
        return [array for array, is_stored in zip(features, self.stored, strict=True) if is_stored]


class Continuations:
    """Finds the shorter prefixes within one cut of a graph.

    `prefix` computes the cut's edge. It first takes a list of variables whose arrays are known.

    Attributes:
        digest: Of the operations, constants and settings of the cut's own prefix.
    """

    def __init__(
        self, graph: Graph, cut: Cut[Node], prefix: Callable[..., list[jax.Array]]
    ) -> None:
        self._graph, self._prefix = graph, prefix
        self.digest = self._digest_of(cut)
        changing = (item.path for var, item in graph.items.items() if var in graph.stops)
        self._end = _End(frozenset(changing), self.digest)
        self._found: dict[_End, Continuation | None] = {}

    def among(self, ends: set[Hashable]) -> list[Continuation]:
        """Adds this prefix's end, and gives the ways from the others, the longest first."""
        ends.add(self._end)
        shorter = [end for end in list(ends) if isinstance(end, _End) and self._lies_after(end)]
        shorter.sort(key=lambda end: len(end.changing))
        for end in shorter:
            if end not in self._found:
                self._found[end] = self._from(end)
        return [found for end in shorter if (found := self._found[end])]

    def _digest_of(self, cut: Cut[Node]) -> bytes:
        return joined_digest([self._graph.digest(cut), numeric_settings()])

    def _lies_after(self, end: _End) -> bool:
        return end.changing > self._end.changing and end.digest != self._end.digest

    def _from(self, end: _End) -> Continuation | None:
        graph = self._graph
        changing = [var for var, item in graph.items.items() if item.path in end.changing]
        cut = graph.cut(changing)
        if self._digest_of(cut) != end.digest:  # another model's, or another shape of example
            return None
        start = [var for var in cut.edge if var not in graph.data]
        stored = [var in start for var in cut.edge]
        program = CompiledPart(partial(self._prefix, start))
        return Continuation(end, graph.values_in(cut.prefix), stored, program)
