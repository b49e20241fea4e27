"""Making the statistics of batch norms move as PyTorch's do."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from mxnet import gluon, nd

from unifreeze.backend import Work
from unifreeze_mxnet._arrays import Operand
from unifreeze_mxnet._build._layers import BatchNorm
from unifreeze_mxnet._family import blocks_in
from unifreeze_mxnet._graph import Node, Wire, operator
from unifreeze_mxnet._step._rows import SideTable
from unifreeze_mxnet._view._kinds import BATCH_NORMS
from unifreeze_mxnet._view._values import is_pinned

BETA, MEAN, VARIANCE = 2, 3, 4  # places among the inputs of a batch norm's operator
TWIN = "_unifreeze_twin"  # ends the name of a copy


def moving_norms(nodes: Iterable[Node]) -> list[Node]:
    """The batch norms among these nodes that are not pinned."""
    return [node for node in nodes if node.op in BATCH_NORMS and not node.flag("use_global_stats")]


class SplitNorms:
    """The batch norms whose statistics move in some channels only.

    The operator moves all or none. So the model's own stays pinned, a twin in the trainer's graph
    moves copies of the statistics, and the free rows of those are written back after each step.
    """

    def __init__(self, work: Work, arrays: Mapping[str, nd.NDArray]) -> None:
        split = (item for item in work.items if item.role == "statistic" and item.state.rows)
        rows = {item.value.native.name: item.state.rows or () for item in split}
        self._sides = {name: SideTable(arrays[name], rows[name]) for name in rows}
        self.twins = {name + TWIN: arrays[name].copy() for name in rows}

    def bind(self, nodes: Sequence[Node]) -> dict[str, nd.NDArray]:
        """Puts the twins in a graph, and gives the arrays that that adds."""
        added = dict(self.twins)
        for node in nodes:
            if node.op in BATCH_NORMS and node.inputs[VARIANCE].node.name in self._sides:
                side = self._sides[node.inputs[VARIANCE].node.name]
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
    """Turns a pinned norm into the masked sum of itself and its twin."""
    copies = [_statistic(wire.node.name + TWIN) for wire in node.inputs[MEAN:]]
    live = node.attrs | {"use_global_stats": "False"}
    halves = [
        Node(node.op, f"{node.name}_live", [*node.inputs[:MEAN], *copies], live),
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
    node.become("SwapAxis", [operator("elemwise_add", f"{node.name}_sum", *parts)], last)


def _statistic(name: str) -> Wire:
    """A new variable that an operator writes to."""
    return Wire(Node("null", name), version=1)


class Variances:
    """Gives built norms PyTorch's unbiased running variance, where MXNet tracks a biased one."""

    def __init__(self, block: gluon.Block) -> None:
        self._norms: dict[str, BatchNorm] = {}  # by the name of the variance that may move
        for norm in blocks_in(block):
            if isinstance(norm, BatchNorm):
                name = norm.running_var.name
                self._norms[name + TWIN if is_pinned(norm) else name] = norm

    @contextmanager
    def counting(self) -> Iterator[dict[str, int]]:
        """Finds, in a pass over the block itself, how many numbers each norm averages."""
        counts: dict[str, int] = {}

        def count(norm: gluon.Block, inputs: Sequence[Operand]) -> None:
            if hasattr(inputs[0], "size"):
                counts[norm.running_var.name] = inputs[0].size // inputs[0].shape[1]

        live = (norm for norm in self._norms.values() if not is_pinned(norm))
        hooks = [norm.register_forward_pre_hook(count) for norm in live]
        try:
            yield counts
        finally:
            for hook in hooks:
                hook.detach()

    @contextmanager
    def unbiased(
        self, counts: Mapping[str, int], twins: Mapping[str, nd.NDArray]
    ) -> Iterator[None]:
        """Put this around a backward pass, in which MXNet moves the statistics.

        Dividing the old variance by n / (n - 1), and multiplying the new one, scales just the
        batch's share.
        """
        moving = {name: norm for name, norm in self._norms.items() if name in counts}
        factors = [
            (twins.get(name, norm.running_var.list_data()[0]), n / max(n - 1, 1))
            for name, norm in moving.items()
            for n in [counts[name]]
        ]
        for variance, factor in factors:
            variance /= factor
        try:
            yield
        finally:
            for variance, factor in factors:
                variance *= factor
        for norm in moving.values():
            norm.num_batches_tracked += 1
