"""A model's values as the inputs of its graph, in which frozen rows are inputs of their own.

So the frozen rows of stacked layers can lie in the prefix, while their other rows train.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import lax

from unifreeze._digests import array_digest
from unifreeze.backend import Item, Resolved
from unifreeze_jax._peers import local
from unifreeze_jax._step._spans import Pieces, Span, free_span
from unifreeze_jax._step._update import Arrays
from unifreeze_jax._view._values import JaxValue, jax_value


@dataclass(frozen=True)
class Input:
    """The value at a place among the model's, or a span of its rows."""

    place: int
    span: Span | None

    def of(self, array: jax.Array) -> jax.Array:
        return self.span.of(array) if self.span else array

    def put(self, array: jax.Array, part: jax.Array) -> jax.Array:
        if self.span is None:
            return part
        start, axis = self.span.start, self.span.axis
        return lax.dynamic_update_slice_in_dim(array, part.astype(array.dtype), start, axis)


def inputs_of(items: Sequence[Item]) -> dict[Input, Item]:
    """Each value or its free rows, in the model's order, and then the spans of frozen rows."""
    own, frozen = {}, {}
    for place, item in enumerate(items):
        free = free_span(item)
        own[Input(place, free)] = item
        for span in free.dividing(jax_value(item.value).get().shape[free.axis]) if free else ():
            if span != free:
                frozen[Input(place, span)] = replace(item, state=Resolved(False))
    return own | frozen


def joined(inputs: Sequence[Input], arrays: Arrays) -> tuple[Arrays, list[Pieces]]:
    """The model's arrays from those of its inputs, and the ones among them that came in pieces."""
    whole: dict[int, jax.Array] = {}
    spans: dict[int, dict[Span, jax.Array]] = {}
    for each, array in zip(inputs, arrays, strict=True):
        if each.span:
            spans.setdefault(each.place, {})[each.span] = array
        else:
            whole[each.place] = array
    # A value's first span is its free one.
    pieces = {place: Pieces.joined(next(iter(found)), found) for place, found in spans.items()}
    whole |= {place: each.whole for place, each in pieces.items()}
    return [whole[place] for place in range(len(whole))], list(pieces.values())


@dataclass
class _Digested:
    value: JaxValue
    array: Callable[[], object]  # a weak reference, since a step copies an array that others hold
    digest: bytes

    def is_current(self) -> bool:
        return self.array() is self.value.get()


class RowDigests:
    """The digests of frozen rows. A step gives their value a new array, with the same rows."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Digested] = {}

    def of(self, value: JaxValue, span: Span) -> bytes:
        known = self._known.get((value.identity, span))
        if known is None or not known.is_current():
            array = value.get()
            # Sliced first, since NumPy's view of a whole array would keep it from being donated.
            rows = np.asarray(local(span.of(array)))
            known = _Digested(value, weakref.ref(array), array_digest(rows))
            self._known[value.identity, span] = known
        return known.digest

    def before_step(self) -> None:
        """Forgets the arrays that other code has replaced."""
        self._known = {key: each for key, each in self._known.items() if each.is_current()}

    def after_step(self) -> None:
        for each in self._known.values():
            each.array = weakref.ref(each.value.get())

    def clear(self) -> None:
        self._known.clear()
