"""A model's arrays under one policy, as a trainer's graphs read them."""

from collections.abc import Collection

from mxnet import autograd, gluon, nd

from unifreeze import EngineError
from unifreeze.backend import Item, Resolved, Work
from unifreeze_mxnet._family import parameters_in
from unifreeze_mxnet._graph import nodes_of
from unifreeze_mxnet._step._rows import SideTable, lookups_of, shorten_lookups
from unifreeze_mxnet._step._statistics import BETA, MovingNorms, SplitNorms, moving_norms
from unifreeze_mxnet._step._tracing import Trace
from unifreeze_mxnet._step._update import Pairs
from unifreeze_mxnet._view._biases import fix_biases
from unifreeze_mxnet._view._gradients import set_trainable


def arrays_of(block: gluon.Block) -> dict[str, nd.NDArray]:
    """A model's arrays by name, as handles that share their memory but are unknown to autograd."""
    return {p.name: p.list_data()[0].detach() for p in parameters_in(block) if p._data is not None}


def name_of(item: Item) -> str:
    """The name of a value's variable in a graph, or "" for one that is no Gluon parameter."""
    return getattr(item.value.native, "name", "")


def free_buffers(work: Work) -> dict[str, str]:
    """The path of each buffer that is not frozen, by the name of its variable."""
    buffers = (item for item in work.items if item.value.nature == "buffer")
    return {name_of(item): item.path for item in buffers if item.state.free}


def side_name(key: str) -> str:
    """The name of the variable for the side table of the unit with this key."""
    return f"unifreeze_rows{key}"


class Binding:
    """Connects graphs to a model's arrays. Gradients go to Gluon's buffers, or to side tables."""

    def __init__(self, work: Work) -> None:
        self.arrays = arrays_of(work.layer.native)
        parameters = {unit.key: unit.item.value.native for unit in work.units}
        self._parameters = {key: p for key, p in parameters.items() if p._data is not None}
        self._sides = {
            unit.key: SideTable(self.arrays[self._parameters[unit.key].name], unit.rows, unit.axis)
            for unit in work.units
            if unit.rows
        }
        self._short: set[str] = set()  # units whose gradient arrives in their side table
        self.separate_biases = 0  # in the last graph that was bound
        self.split_norms = SplitNorms(work, self.arrays)
        self.moving_norms = MovingNorms(work.layer.native, self.arrays | self.split_norms.twins)
        whole = (i for i in work.items if i.state == Resolved(True) and i.role == "statistic")
        names = map(name_of, whole)
        self.statistics = [self.arrays[name] for name in names if name in self.arrays]
        self.statistics += self.split_norms.twins.values()
        if any(len(parameter._data) > 1 for parameter in self._parameters.values()):
            raise EngineError(
                "This model's parameters live on several devices, and a Trainer uses one. "
                "Start one worker for each device, with a dist_sync kvstore."
            )
        for parameter in self._parameters.values():
            set_trainable(parameter, True)

    def bind(self, trace: Trace, training: bool) -> tuple[dict[str, nd.NDArray], set[str]]:
        """Fits a graph to the policy. Gives its arrays, and the names of the trainable ones."""
        bound = dict(self.arrays)
        if training:
            bound |= self.split_norms.bind(nodes_of(trace.outputs))
            bound |= self.moving_norms.bind(nodes_of(trace.outputs))
        nodes = nodes_of(trace.outputs)
        returned = {wire.node.name for wire in trace.outputs}  # a loss may read a table itself
        lookups = {
            key: lookups_of(nodes, self._parameters[key].name)
            for key, side in self._sides.items()
            if side.axis == 0 and self._parameters[key].name not in returned
        }
        self._short = {key for key, found in lookups.items() if found}
        trainable = set()
        for key, parameter in self._parameters.items():
            if key in self._short:
                name = side_name(key)
                side = self._sides[key]
                bound |= shorten_lookups(lookups[key], side, name)
                array, grad = side.table, side.grad
            else:
                name = parameter.name
                array, grad = bound[name], parameter.list_grad()[0]
            bound[name] = array.detach()
            autograd.mark_variables(bound[name], grad, "write")
            trainable.add(name)
        for norm in moving_norms(nodes):  # it moves its statistics only if the backward pass comes
            shift = norm.inputs[BETA].node.name
            if shift in bound and shift not in trainable:
                bound[shift] = bound[shift].detach()
                bound[shift].attach_grad()
        self.separate_biases = fix_biases(nodes, trainable)
        return bound, trainable

    def pull(self) -> None:
        """Brings side tables and twins up to date with the model, before a step."""
        for side in self._sides.values():
            side.pull()
        self.split_norms.pull()

    def push(self) -> None:
        """Writes side tables and twins back to the model, after a step."""
        for side in self._sides.values():
            side.push()
        self.split_norms.push()

    def clear(self) -> None:
        """Forgets old gradients before an eager step, which writes them as `grad_req` says."""
        self._short = set()
        for parameter in self._parameters.values():
            parameter.list_data()[0]._fresh_grad = False
            if parameter.grad_req == "add":
                parameter.zero_grad()

    def pairs(self) -> Pairs:
        """Each array to update and its gradient."""
        pairs = {}
        for key, parameter in self._parameters.items():
            side = self._sides.get(key)
            grad = parameter._grad[0]
            if side is None:
                pairs[key] = self.arrays[parameter.name], grad
            else:
                pairs[key] = side.table, side.grad if key in self._short else side.rows_of(grad)
        return pairs

    def used(self, names: Collection[str] | None) -> list[bool]:
        """Which of the pairs a graph with these variables uses; for None, the last eager step."""
        if names is None:
            return [bool(parameter._data[0]._fresh_grad) for parameter in self._parameters.values()]
        return [parameter.name in names for parameter in self._parameters.values()]
