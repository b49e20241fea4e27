"""Following the batch through a graph, by the rule of each operator."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from unifreeze.backend import Cause, Stop
from unifreeze_mxnet._graph import Node, Shape, Wire
from unifreeze_mxnet._prefix._batch_rules import RULES, Call, Place, place_at, places_in

_DEEPEST = 100  # operators through which a constant is followed back, well within Python's stack


class Use(NamedTuple):
    """A result as an operator reads it: divided among the examples, or with a stride of None whole.

    Number `i` of the flattened array is of example `i // stride % size`. Unlike an axis, that
    survives a reshape, even of a batch of one.
    """

    wire: Wire
    stride: int | None = None


class BatchAxis:
    """Where each result of a graph holds the batch, and the operators that lose track of it.

    A result that reads no example's numbers is a constant. One that is the same for all examples,
    such as zeros, may be divided among them too.

    Args:
        nodes: The graph, inputs first.
        shapes: The shape of each result that is read.
        data: The variables that have a row for each example.
        size: The number of examples.

    Attributes:
        strides: The stride of each result that is known to keep examples apart.
        stops: The operators that may mix examples, or have no rule.
    """

    def __init__(
        self, nodes: Sequence[Node], shapes: Mapping[Wire, Shape], data: Collection[Node], size: int
    ) -> None:
        self._shapes = shapes
        self.size = size
        self.strides = {Wire(node): prod(shapes[Wire(node)][1:]) for node in data}
        self.stops: dict[Node, Stop] = {}
        self._divided: dict[Use, list[Use] | None] = {}
        self._results: dict[Node, list[Wire]] = {}
        for wire in shapes:
            self._results.setdefault(wire.node, []).append(wire)
        lost: set[Node] = set()
        for node in nodes:
            if node.op == "null":
                continue
            if not self._has_rule(node):
                self.stops[node] = Stop(Cause.UNKNOWN, node.op)
            elif any(wire.node in lost for wire in node.inputs):
                lost.add(node)
            elif not all(map(self._follow, self._results[node])):
                self.stops[node] = Stop(Cause.MIXING, node.op)
            if node in self.stops:
                lost.add(node)

    def holds_batch(self, node: Node) -> bool:
        """Whether each result of a node has a part for each example."""
        return all(wire in self.strides for wire in self._results[node])

    def sources(self, use: Use) -> list[Use]:
        """What an operator reads to compute a result, and how it reads each."""
        if use.stride is None or use.wire.node.op == "null":
            return [Use(wire) for wire in _read_by(use.wire.node)]
        sources = self._divided[use]
        assert sources is not None
        return sources

    def example_shape(self, use: Use) -> Shape:
        """The shape that a result would have in a batch of one."""
        shape = list(self._shapes[use.wire])
        if use.stride is not None:
            place = place_at(tuple(shape), self.size, use.stride)
            assert place is not None
            shape[place.axis] //= self.size
        return tuple(shape)

    def _has_rule(self, node: Node) -> bool:
        """Whether an operator has a rule, and all the shapes that the rule needs are known."""
        rule = RULES.get(node.op)
        if rule is None:
            return False
        results = self._results[node]
        if not rule.every_output and any(wire.output for wire in results):
            return False
        shapes = [self._shapes[wire.result] for wire in (*node.inputs, *results)]
        return all(shape and min(shape) > 0 for shape in shapes)

    def _follow(self, wire: Wire) -> bool:
        """Finds the batch in a result, if its operator reads it. False if it may be mixed."""
        if not any(source in self.strides for source in _read_by(wire.node)):
            return True
        shape = self._shapes[wire]
        for place in places_in(shape, self.size):
            sources = self._sources_at(wire, place, 0)
            if sources is not None:
                self.strides[wire] = place.stride(shape)
                self._divided[Use(wire, self.strides[wire])] = sources
                return True
        return False

    def _sources_at(self, wire: Wire, place: Place, depth: int) -> list[Use] | None:
        """How the inputs are read if a result holds the batch at this place. None if it cannot."""
        inputs = _read_by(wire.node)
        shapes = [self._shapes[source] for source in inputs]
        call = Call(wire.node, shapes, self._shapes[wire], self.size)
        places = RULES[wire.node.op].follow(call, place)
        if places is None:
            return None
        uses = []
        for source, shape, wanted in zip(inputs, shapes, places, strict=True):
            use = Use(source, None if wanted is None else wanted.stride(shape))
            if source in self.strides:
                if use.stride != self.strides[source]:
                    return None
            elif self.size == 1:
                use = Use(source)  # the only example gets all of a constant
            elif use.stride is not None and not self._is_uniform(source, use.stride, depth):
                return None
            uses.append(use)
        return uses

    def _is_uniform(self, constant: Wire, stride: int, depth: int) -> bool:
        """Whether all examples get the same part of a constant."""
        if constant.node.op == "null" or depth > _DEEPEST:
            return False
        use = Use(constant, stride)
        if use not in self._divided:
            place = place_at(self._shapes[constant], self.size, stride)
            if place is None:
                return False
            self._divided[use] = self._sources_at(constant, place, depth + 1)
        return self._divided[use] is not None


def _read_by(node: Node) -> list[Wire]:
    """The inputs of which an operator reads more than the shape."""
    if node.op == "null":
        return []
    return [wire.result for wire in node.inputs[: RULES[node.op].reads]]
