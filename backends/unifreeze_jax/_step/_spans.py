"""A value that is free in some rows, as up to three pieces: frozen, free and frozen again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import lax

from unifreeze.backend import Item
from unifreeze_jax._view._values import jax_value


@dataclass(frozen=True)
class Span:
    """The rows from `start` to before `stop` along a stored axis."""

    axis: int
    start: int
    stop: int

    def of(self, array: jax.Array) -> jax.Array:
        return lax.slice_in_dim(array, self.start, self.stop, axis=self.axis)

    def dividing(self, length: int) -> list["Span"]:
        """The spans before this one, of it and after it, where they are not empty."""
        bounds = pairwise((0, self.start, self.stop, length))
        return [Span(self.axis, start, stop) for start, stop in bounds if start < stop]


def free_span(item: Item) -> Span | None:
    """The span from a value's first free row to its last, unless that is all of it."""
    rows = item.state.rows
    value = jax_value(item.value)
    if rows is None or is_looked_up(item):
        return None
    span = Span(value.stored_axis(item.state.axis), rows[0], rows[-1] + 1)
    return span if span.stop - span.start < value.get().shape[span.axis] else None


def is_looked_up(item: Item) -> bool:
    """Whether it is an embedding that trains in some rows, which are read from a side table."""
    return bool(item.state.rows) and item.role == "embedding" and len(item.value.shape or ()) == 2


@dataclass(frozen=True)
class Pieces:
    """An array, and the same numbers in pieces, of which only that in `free` may change."""

    whole: jax.Array
    free: Span
    pieces: dict[Span, jax.Array]

    @staticmethod
    def joined(free: Span, pieces: dict[Span, jax.Array]) -> "Pieces":
        pieces = dict(sorted(pieces.items(), key=lambda pair: pair[0].start))
        return Pieces(jnp.concatenate(list(pieces.values()), free.axis), free, pieces)

    def rows(self, start: int, stop: int) -> jax.Array:
        """Some rows, which depend on no piece that they do not lie in."""
        found = [
            Span(span.axis, max(start - span.start, 0), min(stop, span.stop) - span.start).of(piece)
            for span, piece in self.pieces.items()
            if span.start < stop and start < span.stop
        ]
        return jnp.concatenate(found, self.free.axis)

    def mapped(self, function: Callable[[jax.Array], jax.Array], axis: int) -> "Pieces":
        """The result of a function that keeps rows apart, and leaves them along `axis`."""
        pieces = {replace(span, axis=axis): function(p) for span, p in self.pieces.items()}
        return Pieces(function(self.whole), replace(self.free, axis=axis), pieces)


def wholes(operands: Sequence[jax.Array | Pieces]) -> list[jax.Array]:
    return [each.whole if isinstance(each, Pieces) else each for each in operands]
