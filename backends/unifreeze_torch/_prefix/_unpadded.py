"""Computes a node of the graph on real tokens only.

The examples are put into a few groups of like length, an `UnpaddedGraph` is run for those, and its
results are put back at the batch's width.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unifreeze_torch._prefix._executor import Executor, holds, keep_values
from unifreeze_torch._prefix._graph import Node, Rows, ancestry
from unifreeze_torch._prefix._padding import PaddingTracker
from unifreeze_torch._prefix._positions import Positions
from unifreeze_torch._prefix._unpadded_graph import Group, UnpaddedGraph

# A further group's calls of torch cost about as much as so many masked positions do in attention.
_GROUP_COST = 120
# Examples. MKL rounds a product of fewer rows otherwise, and a resumed run would show that.
_FEWEST = 4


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
            at_first = _read_at_first(due) if len(rows or range(batch)) >= _FEWEST else set()
            values = self._compute(due, at_first, rows)
            self.padding.spoiled += [node for node in values if node.tokens]
            keep_values(order, [node for node in due if node not in at_first], values, rows)
        return self.executor.value(target, batch, rows)

    def _compute(
        self, due: Sequence[Node], at_first: Collection[Node], rows: Rows
    ) -> dict[Node, object]:
        """The value of the last node, and of those others that may be asked for later.

        The nodes `at_first` are computed at the first position alone. So they are still to be
        done, and what they read is kept for them.
        """
        whole = self.padding.positions
        done = [node for node in due if node not in at_first]
        uses = Counter(parent for node in done for parent in node.parents)
        wanted = [n for n in done if n is due[-1] or n.held or n.users > uses[n]]
        positions = whole.of_examples(rows)
        narrow = [
            node for node in wanted if packs(node, whole) or not (node.tokens or node.several)
        ]
        is_cut = due[-1] in narrow and not due[-1].keeps_width
        wanted = narrow if is_cut else wanted
        groups = groups_of(positions) if is_cut else [Group(None, None)]
        graph = UnpaddedGraph(self.padding, self.executor, rows, groups, at_first)
        for node in due:
            graph.add(node, may_pack=not (node.several and node in wanted))
        copies = {node: graph.kept(node) for node in reversed(wanted)}
        values = {
            node: [self.executor.value(copy, positions.batch) for copy in each]
            for node, each in copies.items()
        }
        if not is_cut:
            return {node: value for node, (value,) in values.items()}
        return {n: _joined(each, n, groups, positions, whole.batch) for n, each in values.items()}


def _read_at_first(due: Sequence[Node]) -> set[Node]:
    """The nodes of which only the first position is read, as BERT's head reads its last layer."""
    found: set[Node] = set()
    read_whole = {due[-1]}
    uses = Counter(parent for node in due for parent in node.parents)
    for node in reversed(due):
        step, tokens = node.step, node.tokens
        by_position = step and step.carry and step.carry.by_position and tokens and tokens.skipped
        is_shown = node in read_whole or node.several or node.users > uses[node]
        if by_position and not is_shown:
            found.add(node)
        elif not (step and step.takes_first):
            read_whole.update(node.parents)
    return found


def groups_of(positions: Positions) -> list[Group]:
    """The examples in groups of like length."""
    ends = [len(pattern) for pattern in positions.patterns]

    def split(group: list[int]) -> list[Group]:
        width = ends[group[0]]
        spared = [(width - ends[place]) * (len(group) - at) for at, place in enumerate(group)]
        at = spared.index(max(spared))
        if spared[at] <= _GROUP_COST:
            return [Group(group, width)]
        return split(group[:at]) + split(group[at:])

    return split(sorted(range(positions.batch), key=lambda place: -ends[place]))


def _joined(
    values: Sequence[Tensor], node: Node, groups: Sequence[Group], positions: Positions, batch: int
) -> Tensor:
    """A node's value at the batch's width, from its value for each group."""
    found: dict[int, Tensor] = {}
    for value, group in zip(values, groups, strict=True):
        assert group.places is not None
        each = _by_example(value, node, positions.of_examples(*group))
        found.update(zip(group.places, each, strict=True))
    examples = [found[place] for place in sorted(found)]
    if node.tokens is None:
        assert node.meta.axis is not None
        return torch.cat(examples, node.meta.axis)
    shape = node.meta.resized(batch, positions.batch).shape
    return positions.spread(torch.cat(examples), node.tokens.layout, shape)


def _by_example(value: Tensor, node: Node, positions: Positions) -> Sequence[Tensor]:
    if node.tokens:
        rows, counts = positions.packed(value, node.tokens.layout)
        return torch.split(rows, counts)
    assert node.meta.axis is not None
    return value.chunk(positions.batch, node.meta.axis)
