"""A model's arrays under one policy, as a trainer's graphs read them."""

from collections.abc import Collection
from typing import Any

from mxnet import autograd

from unifreeze import EngineError
from unifreeze.backend import Item, Resolved, Work
from unifreeze_mxnet._family import parameters_in
from unifreeze_mxnet._graph import nodes_of
from unifreeze_mxnet._step._rows import SideTable, lookups_of, shorten_lookups
from unifreeze_mxnet._step._split_norms import SplitNorms
from unifreeze_mxnet._step._tracing import Trace
from unifreeze_mxnet._step._update import Pairs
from unifreeze_mxnet._view._biases import fix_biases
from unifreeze_mxnet._view._gradients import set_trainable
from unifreeze_mxnet._view._kinds import BATCH_NORMS


def arrays_of(block: Any) -> dict[str, Any]:
    """Second handles on a model's arrays, which autograd does not know."""
    return {p.name: p.list_data()[0].detach() for p in parameters_in(block) if p._data is not None}


def name_of(item: Item) -> str:
    """The name of a value's variable in a graph, or "" for one that is no Gluon parameter."""
    return getattr(item.value.native, "name", "")


def side_name(key: str) -> str:
    """The name of the variable for the side table of the unit with this key."""
    return f"unifreeze_rows{key}"


class Binding:
    """Gradients go to the parameters' own buffers, and those of rows to side tables."""

    def __init__(self, work: Work) -> None:
        self.arrays = arrays_of(work.layer.native)
        self._parameters = {unit.key: unit.item.value.native for unit in work.units}
        self._ready = {key: p for key, p in self._parameters.items() if p._data is not None}
        self._sides = {
            unit.key: SideTable(self.arrays[self._ready[unit.key].name], unit.rows, unit.axis)
            for unit in work.units
            if unit.rows
        }
        self._short: set[str] = set()  # units whose gradient arrives in their side table
        self.fixed = 0
        self.norms = SplitNorms(work, self.arrays)
        whole = (i for i in work.items if i.state == Resolved(True) and i.role == "statistic")
        names = map(name_of, whole)
        self.statistics = [self.arrays[name] for name in names if name in self.arrays]
        self.statistics += self.norms.twins.values()
        if any(len(parameter._data) > 1 for parameter in self._ready.values()):
            raise EngineError(
                "This model's parameters live on several devices, and a Trainer uses one. "
                "Start one worker for each device, with a dist_sync kvstore."
            )
        for parameter in self._ready.values():
            set_trainable(parameter, True)

    def bind(self, trace: Trace, training: bool) -> tuple[dict[str, Any], set[str]]:
        """Fits a graph to the policy. Gives its arrays, and the names of the trainable ones."""
        bound = self.arrays | (self.norms.bind(nodes_of(trace.outputs)) if training else {})
        nodes, rows = nodes_of(trace.outputs), (k for k, s in self._sides.items() if not s.axis)
        given = {wire.node.name for wire in trace.outputs}  # a loss may read a table itself
        lookups = {key: lookups_of(nodes, self._ready[key].name) for key in rows}
        self._short = {
            key for key, found in lookups.items() if found and self._ready[key].name not in given
        }
        trainable = set()
        for key, parameter in self._ready.items():
            if key in self._short:
                name, side = side_name(key), self._sides[key]
                bound |= shorten_lookups(lookups[key], side, name)
                array, grad = side.table, side.grad
            else:
                name, array, grad = parameter.name, bound[parameter.name], parameter.list_grad()[0]
            bound[name] = array.detach()
            autograd.mark_variables(bound[name], grad, "write")
            trainable.add(name)
        for node in nodes:  # a norm moves its statistics only if the backward pass reaches it
            moves = node.op in BATCH_NORMS and not node.flag("use_global_stats")
            if moves and (shift := node.inputs[2].node.name) in bound.keys() - trainable:
                bound[shift] = bound[shift].detach()
                bound[shift].attach_grad()
        self.fixed = fix_biases(nodes, trainable)
        return bound, trainable

    def pull(self) -> None:
        for side in self._sides.values():
            side.pull()
        self.norms.pull()

    def push(self) -> None:
        for side in self._sides.values():
            side.push()
        self.norms.push()

    def clear(self) -> None:
        """Before a step on the block itself, which writes gradients as its own flags say."""
        self._short = set()
        for parameter in self._ready.values():
            parameter.list_data()[0]._fresh_grad = False
            if parameter.grad_req == "add":
                parameter.zero_grad()

    def pairs(self) -> Pairs:
        """Each array to update and its gradient."""
        pairs = {}
        for key, parameter in self._ready.items():
            side, grad = self._sides.get(key), parameter._grad[0]
            if side is None:
                pairs[key] = self.arrays[parameter.name], grad
            else:
                pairs[key] = side.table, side.grad if key in self._short else side.rows_of(grad)
        return pairs

    def used(self, names: Collection[str] | None) -> list[bool]:
        """Which of the pairs a graph with these variables uses; for None, the last eager step."""
        if names is None:
            return [bool(parameter._data[0]._fresh_grad) for parameter in self._ready.values()]
        return [parameter.name in names for parameter in self._ready.values()]
