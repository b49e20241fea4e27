"""A copy of a graph that leaves out the padding.

Work that goes position by position runs once, on a packed tensor: all real tokens in a row, as if
they were one example. All other work, such as attention, runs for each group of examples at that
group's own width.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from unifreeze_torch._prefix._executor import Executor, is_bulky
from unifreeze_torch._prefix._graph import Node, Op, Placeholder, Rows
from unifreeze_torch._prefix._op_table import LINEAR_MAPS
from unifreeze_torch._prefix._padding import PaddingTracker
from unifreeze_torch._prefix._positions import Layout, Positions, at_places

_CONSTANT = Layout(None)


class Group(NamedTuple):
    """Some examples by their places, and the width that they need. None is for all, uncut."""

    places: list[int] | None
    width: int | None


class _Packing(NamedTuple):
    """Which positions a packed tensor holds. `positions` has the examples group after group."""

    positions: Positions
    shared: bool  # the beginning that they share is held once


class UnpaddedGraph:
    """Is given a graph node by node, parents first.

    Args:
        padding: The call's tracker.
        executor: Gives the values of the nodes that the graph begins with.
        rows: The examples to compute.
        groups: Those examples, by their places among the rows.
        at_first: The nodes of which only each example's first position is read.
    """

    def __init__(
        self,
        padding: PaddingTracker,
        executor: Executor,
        rows: Rows,
        groups: Sequence[Group],
        at_first: Collection[Node],
    ) -> None:
        self._padding = padding
        self._executor = executor
        self._rows = rows
        self._count = len(rows or range(padding.positions.batch))
        self._groups = groups
        self._sizes = [len(group.places or range(self._count)) for group in groups]
        self._at_first = at_first
        self._ordered: dict[tuple[Positions, bool], Positions] = {}
        self._packings: dict[Node, _Packing] = {}  # of the nodes that are computed packed
        self._packed: dict[tuple[Node, Layout, _Packing], Node] = {}
        self._grouped: dict[Node | tuple[Node, Layout], list[Node]] = {}
        self._places: dict[_Packing, list[tuple[Tensor, Tensor]]] = {}

    def add(self, node: Node, may_pack: bool) -> None:
        """Copies a node, packed if it may be and that pays."""
        assert node.op is not None
        step = node.step
        if node.pick is not None and node.parents[0].tokens:
            layouts: Sequence[Layout] = [node.parents[0].tokens.layout]
        else:
            layouts = step.carry.taken if step and step.carry else list(map(Layout, node.op.axes))
        operands = list(zip(node.parents, layouts, strict=False))
        packing = self._packing_for(node) if may_pack else None
        if packing:
            assert node.tokens is not None
            parents = [self._as_packed(parent, layout, packing) for parent, layout in operands]
            rows = len(packing.positions.skip(packing.shared).kept)
            self._packings[node] = packing
            self._packed[node, node.tokens.layout, packing] = self._copy(node, parents, 1, rows)
            return
        by_group = zip(*(self._as_grouped(*operand) for operand in operands), strict=True)
        self._grouped[node] = [
            self._copy(node, list(parents), size, group.width)
            for parents, size, group in zip(by_group, self._sizes, self._groups, strict=True)
        ]

    def kept(self, node: Node) -> list[Node]:
        """A node's copy for each group, whose value will not be freed."""
        copies = self._as_grouped(node, _CONSTANT)
        for copy in copies:
            copy.users += 1
        return copies

    def _packing_for(self, node: Node) -> _Packing | None:
        """A linear map that gains begins the packed work, which goes on for as long as it can."""
        if node.pick is not None:
            return self._packings.get(node.parents[0])
        op, step, tokens = node.op, node.step, node.tokens
        if not (op and step and step.carry and step.carry.by_position):
            return None
        if not (tokens and tokens.skipped) or tokens.fill:
            return None
        positions = self._to_pack(step.positions, node in self._at_first)
        shapes = [parent.meta.shape for parent in node.parents]
        is_packed = any(parent in self._packings for parent in node.parents)
        given = op.func, step, shapes, node.meta.device, positions
        if self._padding.skip_for(*given, is_packed=is_packed) or is_packed:
            return _Packing(positions, tokens.shared)
        return None

    def _to_pack(self, positions: Positions, only_first: bool) -> Positions:
        """The positions that a packed node holds, with the examples group after group."""
        if (positions, only_first) not in self._ordered:
            order = [place for group in self._groups for place in group.places or ()]
            ordered = positions.of_examples(self._rows).of_examples(order or None)
            if only_first:
                first = torch.zeros_like(ordered.real)
                first[:, 0] = True
                ordered = Positions(first)
            self._ordered[positions, only_first] = ordered
        return self._ordered[positions, only_first]

    def _copy(self, node: Node, parents: list[Node], examples: int, width: int | None) -> Node:
        """A node for so many examples, at another width if one is given."""
        op, step = node.op, node.step
        assert op is not None
        share = examples / self._padding.positions.batch
        if step and step.carry and width is not None:
            share *= width / step.positions.width
            if step.carry.sizes is not None:
                sizes = [width if size is None else size for size in step.carry.sizes]
                op = replace(op, arguments=((Placeholder(0), sizes), {}))
        if op.work:
            op = replace(op, work=round(op.work * share))
        # A linear map gets a plain matrix, whose rows round alike wherever they lie.
        is_matrix = node in self._packings and _takes_rows(node)
        if is_matrix:
            parents = [_applied(partial(torch.squeeze, dim=0), parents[:1]), *parents[1:]]
        copy = Node(node.meta, op, parents)
        copy.pick = node.pick
        copy.several = node.several
        return _applied(partial(torch.unsqueeze, dim=0), [copy]) if is_matrix else copy

    def _as_grouped(self, node: Node, layout: Layout) -> list[Node]:
        """A node for each group. A given one is cut as its user's layout says."""
        key = node if node in self._grouped or node in self._packings else (node, layout)
        if key not in self._grouped:
            self._grouped[key] = self._cut(node, layout) if key is not node else self._spread(node)
        return self._grouped[key]

    def _cut(self, node: Node, layout: Layout) -> list[Node]:
        if layout == _CONSTANT and node.op is None:
            return [node] * len(self._groups)
        return [_leaf(node, self._value_for(group, node, layout)) for group in self._groups]

    def _value_for(self, group: Group, node: Node, layout: Layout) -> Tensor:
        whole = self._padding.positions
        places, width = group
        if not (places and width):
            return self._executor.value(node, whole.batch, self._rows)
        if is_bulky(node) and layout.examples is not None:
            rows = tuple(self._rows[place] if self._rows else place for place in places)
            parts = self._executor.in_parts(node, whole.batch, rows)
            cut = [whole.cut(value, layout, width).clone() for _, value in parts]
            return torch.cat(cut, layout.examples)
        value = self._executor.value(node, whole.batch, self._rows)
        return _of_group(whole.cut(value, layout, width), layout, places, self._count)

    def _spread(self, node: Node) -> list[Node]:
        assert node.tokens is not None
        layout, packing = node.tokens.layout, self._packings[node]
        packed = self._packed[node, layout, packing]
        return [
            _applied(partial(at_places, layout=layout, examples=1, places=source), [packed])
            for _, source in self._places_of(packing)
        ]

    def _as_packed(self, node: Node, layout: Layout, packing: _Packing) -> Node:
        if layout == _CONSTANT:
            return self._as_grouped(node, layout)[0]
        if (node, layout, packing) not in self._packed:
            kept = [places for places, _ in self._places_of(packing)]

            def pack(*values: Tensor) -> Tensor:
                parts = map(at_places, values, [layout] * len(values), self._sizes, kept)
                return torch.cat(list(parts), layout.axes[0]) if values[1:] else next(parts)

            self._packed[node, layout, packing] = _applied(pack, self._as_grouped(node, layout))
        return self._packed[node, layout, packing]

    def _places_of(self, packing: _Packing) -> list[tuple[Tensor, Tensor]]:
        """For each group: which of its positions are packed, and where each of them is found."""
        if packing not in self._places:
            positions, first = packing.positions, 0
            kept, source = positions.skip(packing.shared)
            examples, tokens = kept // positions.width, kept % positions.width
            self._places[packing] = []
            for size, group in zip(self._sizes, self._groups, strict=True):
                width = group.width or positions.width
                own = (first <= examples) & (examples < first + size)
                places = ((examples - first) * width + tokens)[own]
                found = source.view(positions.batch, -1)[first : first + size, :width]
                self._places[packing].append((places[None], found))
                first += size
        return self._places[packing]


def _takes_rows(node: Node) -> bool:
    """Whether a node is a linear map of (examples, tokens, width) by constants."""
    assert node.op is not None
    carry = node.step.carry if node.step else None
    if carry is None or LINEAR_MAPS.get(node.op.func) != 0:
        return False
    x, weight, *_ = (parent.meta.shape for parent in node.parents)
    first, *others = carry.taken
    return (len(x), len(weight), first) == (3, 2, Layout(0, (1,))) and set(others) == {_CONSTANT}


def _applied(func: Callable[..., Tensor], parents: Sequence[Node]) -> Node:
    """A node that only moves elements, for the executor to run."""
    op = Op(func, (tuple(map(Placeholder, range(len(parents)))), {}))
    return Node(parents[0].meta, op, parents)


def _leaf(like: Node, value: Tensor) -> Node:
    node = Node(like.meta, None, ())
    node.value = value
    return node


def _of_group(value: Tensor, layout: Layout, group: Sequence[int], count: int) -> Tensor:
    axis = layout.examples
    if axis is None:
        return value
    places = torch.tensor(group, device=value.device)
    return (
        torch.unflatten(value, axis, (count, -1)).index_select(axis, places).flatten(axis, axis + 1)
    )
