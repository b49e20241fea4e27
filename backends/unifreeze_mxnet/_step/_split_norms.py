"""Batch norms whose statistics move in some channels only.

The operator moves all or none. So the model's own stays pinned, a twin in the trainer's graph
moves copies of the statistics, and the free rows of those are written back after each step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mxnet import nd

from unifreeze.backend import Work
from unifreeze_mxnet._graph import Node, Wire, operator
from unifreeze_mxnet._step._rows import SideTable
from unifreeze_mxnet._view._kinds import BATCH_NORMS

TWIN = "_unifreeze_twin"  # ends the name of a copy


class SplitNorms:
    def __init__(self, work: Work, arrays: Mapping[str, Any]) -> None:
        split = (item for item in work.items if item.role == "statistic" and item.state.rows)
        rows = {item.value.native.name: item.state.rows or () for item in split}
        self._sides = {name: SideTable(arrays[name], rows[name]) for name in rows}
        self.twins = {name + TWIN: arrays[name].copy() for name in rows}

    def bind(self, nodes: Sequence[Node]) -> dict[str, Any]:
        """Puts the twins in a graph, and gives the arrays that that adds."""
        added = dict(self.twins)
        for node in nodes if self._sides else ():
            if node.op in BATCH_NORMS and (side := self._sides.get(node.inputs[4].node.name)):
                free = np.isin(np.arange(len(side.array)), side.rows)
                for name, mask in ((f"{node.name}_live", free), (f"{node.name}_pinned", ~free)):
                    added[f"{name}_mask"] = nd.array(mask, side.array.context, side.array.dtype)
                _split(node)
        return added

    def pull(self) -> None:
        for name, side in self._sides.items():
            side.array.copyto(self.twins[name + TWIN])

    def push(self) -> None:
        for name, side in self._sides.items():
            side.rows_of(self.twins[name + TWIN], side.table)
            side.push()


def _split(node: Node) -> None:
    copies = [operator("null", w.node.name + TWIN)._replace(version=1) for w in node.inputs[3:]]
    live = node.attrs | {"use_global_stats": "False"}
    halves = [
        Node(node.op, f"{node.name}_live", [*node.inputs[:3], *copies], live),
        Node(node.op, f"{node.name}_pinned", node.inputs, node.attrs),
    ]
    last = {"dim1": node.attrs.get("axis", "1"), "dim2": "-1"}  # where a vector broadcasts
    parts = [
        operator(
            "broadcast_mul",
            f"{half.name}_part",
            operator("SwapAxis", f"{half.name}_last", Wire(half), **last),
            operator("null", f"{half.name}_mask"),
        )
        for half in halves
    ]
    node.inputs = [operator("elemwise_add", f"{node.name}_sum", *parts)]
    node.op, node.attrs = "SwapAxis", last
