"""Computes a node of the graph on real tokens only.

The examples are put into a few groups of like length. For each, the graph is copied at that group's
own width, with linear maps that leave out what padding remains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unifreeze_torch._prefix._executor import Executor, holds, keep_values
from unifreeze_torch._prefix._graph import Node, Op, Placeholder, Rows, ancestry
from unifreeze_torch._prefix._padding import PaddingTracker
from unifreeze_torch._prefix._positions import Layout, Positions

# A further group reads all weights again, which costs about as much as so many masked positions do
# in attention, norms and activations.
_GROUP_COST = 320


def packs(node: Node, positions: Positions) -> bool:
    """Whether a node's value is told by its real positions alone."""
    tokens = node.tokens
    if tokens is None or node.several or node.keeps_width:
        return False
    return tokens.positions is positions and len(tokens.layout.axes) == 1 and not tokens.fill


@dataclass(eq=False)
class Unpadded:
    """Computes the nodes of one call that come after a product on its tokens."""

    executor: Executor
    padding: PaddingTracker

    def value(self, target: Node, rows: Rows) -> Tensor:
        """Like `Executor.value`, but masked positions hold any numbers."""
        batch = self.padding.positions.batch

        def is_given(node: Node) -> bool:
            return not node.by_token or (holds(node, rows) and not node.several)

        order = ancestry(target, is_given)
        due = [node for node in order if not is_given(node)]
        if due:
            given = {n: self.executor.value(n, batch, rows) for n in order if is_given(n)}
            values = self._compute(due, given, rows)
            self.padding.spoiled += [node for node in values if node.tokens]
            keep_values(order, due, values, rows)
        return self.executor.value(target, batch, rows)

    def _compute(
        self, due: Sequence[Node], given: dict[Node, Tensor], rows: Rows
    ) -> dict[Node, object]:
        """The value of the last node, and of those others that may be asked for later."""
        whole = self.padding.positions
        uses = dict.fromkeys(due, 0)
        for parent in (parent for node in due for parent in node.parents if parent in uses):
            uses[parent] += 1
        wanted = [n for n in due if n is due[-1] or n.held or n.users > uses[n]]
        positions = whole.of_examples(rows)
        narrow = [
            node for node in wanted if packs(node, whole) or not (node.tokens or node.several)
        ]
        if due[-1].keeps_width or due[-1] not in narrow:
            copies = self._copy_and_run(due, given, wanted, rows, None, whole.width)
            return {node: copies[node].value for node in wanted}
        parts: dict[Node, dict[int, Tensor]] = {node: {} for node in narrow}
        for group in _groups(positions):
            width = len(positions.patterns[group[0]])
            copies = self._copy_and_run(due, given, narrow, rows, group, width)
            own = positions.of_examples(group, width)
            for node in narrow:
                each = _by_example(copies[node].value, node, own)
                parts[node].update(zip(group, each, strict=True))
        return {
            node: _joined([each[at] for at in sorted(each)], node, positions, whole.batch)
            for node, each in parts.items()
        }

    def _copy_and_run(
        self,
        due: Sequence[Node],
        given: dict[Node, Tensor],
        wanted: Sequence[Node],
        rows: Rows,
        group: Sequence[int] | None,
        width: int,
    ) -> dict[Node, Node]:
        """Computes a copy of the graph for a group of the rows, cut to a width, or for all rows."""
        whole = self.padding.positions
        count = len(rows or range(whole.batch))
        size = len(group or range(count))
        own: dict[Positions, Positions] = {}
        leaves: dict[tuple[Node, Layout], Node] = {}
        copies: dict[Node, Node] = {}

        def leaf(node: Node, layout: Layout) -> Node:
            if layout == Layout(None) and node.op is None:
                return node
            if (node, layout) not in leaves:
                value = given[node]
                if group is not None:
                    value = _of_group(whole.cut(value, layout, width), layout, group, count)
                leaves[node, layout] = Node(node.meta, None, ())
                leaves[node, layout].value = value
            return leaves[node, layout]

        for node in due:
            op, step = node.op, node.step
            assert op is not None
            layouts = step.carry.taken if step and step.carry else map(Layout, op.axes)
            pairs = zip(node.parents, layouts, strict=False)
            parents = [copies.get(parent) or leaf(parent, layout) for parent, layout in pairs]
            share = size / whole.batch
            if step and node.pick is None:
                if step.positions not in own:
                    of_rows = step.positions.of_examples(rows)
                    own[step.positions] = of_rows.of_examples(group, width)
                op = self._op_for(node, op, own[step.positions])
                share *= own[step.positions].width / step.positions.width
            if op.work:
                share *= 1 - op.skip.share if op.skip else 1
                op = replace(op, work=round(op.work * share))
            copy = copies[node] = Node(node.meta, op, parents)
            copy.pick = node.pick
            copy.several = node.several
        for node in wanted:
            copies[node].users += 1
        self.executor.value(copies[due[-1]], size)
        return copies

    def _op_for(self, node: Node, op: Op, positions: Positions) -> Op:
        """A node's op for some of the examples, at their width."""
        step = node.step
        assert step is not None and step.carry is not None
        if step.carry.sizes is not None:
            sizes = [positions.width if size is None else size for size in step.carry.sizes]
            return replace(op, arguments=((Placeholder(0), sizes), {}))
        shapes = [parent.meta.shape for parent in node.parents]
        skip = self.padding.skip_for(op.func, step, shapes, node.meta.device, positions)
        return replace(op, skip=skip) if skip else op


def _groups(positions: Positions) -> list[list[int]]:
    """The examples in groups of like length, each with its longest first."""
    ends = [len(pattern) for pattern in positions.patterns]

    def split(group: list[int]) -> list[list[int]]:
        spared = [
            (ends[group[0]] - ends[place]) * (len(group) - at) for at, place in enumerate(group)
        ]
        at = spared.index(max(spared))
        return split(group[:at]) + split(group[at:]) if spared[at] > _GROUP_COST else [group]

    return split(sorted(range(positions.batch), key=lambda place: -ends[place]))


def _of_group(value: Tensor, layout: Layout, group: Sequence[int], count: int) -> Tensor:
    axis = layout.examples
    if axis is None:
        return value
    places = torch.tensor(group, device=value.device)
    return (
        torch.unflatten(value, axis, (count, -1)).index_select(axis, places).flatten(axis, axis + 1)
    )


def _by_example(value: Any, node: Node, positions: Positions) -> Sequence[Tensor]:
    if node.tokens:
        rows, counts = positions.packed(value, node.tokens.layout)
        return torch.split(rows, counts)
    assert node.meta.axis is not None
    return value.chunk(positions.batch, node.meta.axis)


def _joined(examples: Sequence[Tensor], node: Node, positions: Positions, batch: int) -> Tensor:
    if node.tokens is None:
        assert node.meta.axis is not None
        return torch.cat(list(examples), node.meta.axis)
    shape = node.meta.resized(batch, positions.batch).shape
    return positions.spread(torch.cat(list(examples)), node.tokens.layout, shape)
