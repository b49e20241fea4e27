"""Layers that are stacked into one, so that each value has a row for each of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from unifreeze._tree._scan import Node, StackRows, Use

_AXES = (0, 1)  # some large models keep their layers along the second


@dataclass(frozen=True)
class Stack:
    """A layer that stands for `length` layers, whose values lie along `axis`."""

    node: Node
    axis: int
    length: int

    @property
    def is_ambiguous(self) -> bool:
        """Whether its shapes would fit layers along another axis just as well."""
        return any(_as_stack(self.node, axis) for axis in _AXES if axis != self.axis)

    def last(self, count: int) -> list[Use]:
        """The uses of its values, each narrowed to the rows of the last few layers."""
        rows = StackRows(self.axis, frozenset(range(self.length - count, self.length)))
        own = (use for use in self.node.all_uses() if _length(use, self.axis) == self.length)
        return [narrowed(use, rows) for use in own]


def stacks_in(node: Node) -> Iterator[Stack]:
    """The outermost stacks at or below a node."""
    if stack := next(filter(None, (_as_stack(node, axis) for axis in _AXES)), None):
        yield stack
        return
    for child in node.children.values():
        yield from stacks_in(child)


def _as_stack(node: Node, axis: int) -> Stack | None:
    """All weights must have one length. Some layer must show that it is stacked, and none deny."""
    lengths = {_length(use, axis) for use in node.all_uses() if use.entry.learnable}
    if len(lengths) != 1 or 0 in lengths:
        return None
    verdicts = {below.layer.stacked_along(axis) for below in node.walk()}
    return Stack(node, axis, *lengths) if verdicts - {None} == {True} else None


def _length(use: Use, axis: int) -> int:
    shape = use.value.shape or ()
    return shape[axis] if axis < len(shape) else 0


def narrowed(use: Use, rows: StackRows | None) -> Use:
    """A copy of a use that stands for some rows, or for the whole value if those are all."""
    is_whole = rows is None or len(rows.picked) == _length(use, rows.axis)
    return replace(use, rows=None if is_whole else rows)


def united(one: Use, other: Use) -> Use:
    """What either of two uses of one value stands for."""
    if one.rows is None:
        return one
    if other.rows is None:
        return other
    return narrowed(one, replace(one.rows, picked=one.rows.picked | other.rows.picked))


def shared(one: Use, other: Use | None) -> Use | None:
    """What both of two uses of one value stand for. None stands for nothing."""
    if other is None:
        return None
    if other.rows is None:
        return one
    picked = other.rows.picked & one.rows.picked if one.rows else other.rows.picked
    return narrowed(one, replace(other.rows, picked=picked)) if picked else None


def without(whole: Use, other: Use | None) -> Use | None:
    """What is left of a whole value without another use of it. None stands for nothing."""
    if other is None:
        return whole
    if other.rows is None:
        return None
    every = frozenset(range(_length(whole, other.rows.axis)))
    return narrowed(whole, replace(other.rows, picked=every - other.rows.picked))
