"""A traced model, compiled for one policy and one shape of batch.

Frozen layers keep their inputs for the backward pass. Only an operator written in Python could
drop them, and that makes a step much slower.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Generic, TypeVar

import numpy as np
from mxnet import autograd
from mxnet.ndarray import NDArray

from unifreeze.backend import Batch, Cut, find_cut
from unifreeze_mxnet._graph import (
    Node,
    Shape,
    Wire,
    nodes_of,
    operator,
    require_same_size,
    shapes_of,
    write_symbol,
)
from unifreeze_mxnet._long_attention import split_by_head
from unifreeze_mxnet._step._statistics import VARIANCE, moving_norms
from unifreeze_mxnet._step._tracing import TARGET, Compiled, Trace, Traced, layout_of

T = TypeVar("T")

_REMEMBERED = 16  # each compiled shape of batch keeps its own buffers


class BoundGraph:
    """A model's graph with its arrays, and the shape on every wire.

    Args:
        trace: The graph.
        arrays: The arrays of its variables, other than the batch.
        trainable: The names of those that get gradients.
        inputs: A batch, by the names of its variables.
    """

    def __init__(
        self,
        trace: Trace,
        arrays: Mapping[str, NDArray],
        trainable: Collection[str],
        inputs: Mapping[str, NDArray],
    ) -> None:
        self.outputs = trace.outputs
        self.structure = trace.structure
        self.arrays = dict(arrays)
        self.trainable = trainable
        self.inputs = list(inputs)
        self.nodes = nodes_of(self.outputs)
        self.sources = {node: [wire.node for wire in node.inputs] for node in self.nodes}
        variables = {**arrays, **inputs}
        self.types = {name: np.dtype(array.dtype).name for name, array in variables.items()}
        read = [*self.outputs, *(wire for node in self.nodes for wire in node.inputs)]
        wires = list(dict.fromkeys(wire.result for wire in read))
        known = {name: array.shape for name, array in variables.items()}
        self.shapes = dict(zip(wires, shapes_of(wires, known), strict=True))
        _check_reshapes(self)

    def shape(self, wire: Wire) -> Shape:
        return self.shapes[wire.result]

    def variables(self, names: Collection[str]) -> list[Node]:
        return [node for node in self.nodes if node.op == "null" and node.name in names]

    def changing(self) -> list[Node]:
        """The nodes, dropout aside, that may give other results at the next step."""
        impure = [node for node in self.nodes if node.impure]
        return [*self.variables({*self.trainable, TARGET}), *moving_norms(self.nodes), *impure]

    def cut(self, data: Collection[Node], changing: Collection[Node]) -> Cut[Node]:
        heads = [wire.node for wire in self.outputs]
        return find_cut(self.sources, data, changing, heads, storable=lambda node: True)

    def edge(self, cut: Cut[Node]) -> list[Wire]:
        """The results that pass from the prefix to the rest."""
        read = [*self.outputs, *(wire for node in cut.rest for wire in node.inputs)]
        last = set(cut.edge)
        return list(dict.fromkeys(wire.result for wire in read if wire.node in last))


class Program:
    """A model compiled in two halves: its frozen prefix, outside autograd, and the rest.

    Args:
        graph: The model, whose nodes it changes.
        cut: Where the prefix ends.
        shared: The names of the inputs that the rest takes as they are, after the edge's arrays.
    """

    def __init__(self, graph: BoundGraph, cut: Cut[Node], shared: Sequence[str] = ()) -> None:
        self.structure = graph.structure
        self.output_shape = graph.shape(graph.outputs[-1])
        self.random = any(node.impure or node.drops for node in graph.nodes)
        self.noisy = any(node.draws for node in graph.nodes)  # also at inference
        self.used = _reached_by_gradients(graph)
        self.counts = _norm_counts(graph)
        self._arrays = graph.arrays
        self._shapes = graph.shapes
        self._edge = graph.edge(cut)
        stops = {wire.result: f"unifreeze_edge{number}" for number, wire in enumerate(self._edge)}
        self._names = [*stops.values(), *shared]
        _use_plain_sums(graph)
        _shield_sums(cut.rest, stops, graph.trainable)
        # The backward pass of a graph fails if one of its outputs is an input without a gradient.
        self._passed = [_variable_at(wire, stops) for wire in graph.outputs]
        computed = [w for w, name in zip(graph.outputs, self._passed, strict=True) if not name]
        self._rest = Compiled(write_symbol(computed, stops), graph.arrays) if computed else None

    @cached_property
    def _prefix(self) -> Compiled | None:
        """Made when it first runs, which on a full cache it never does."""
        computed = [wire for wire in self._edge if wire.node.op != "null"]
        long = split_by_head(computed, self._shapes)
        return Compiled(write_symbol(computed), self._arrays, static=not long) if computed else None

    def features(self, inputs: Mapping[str, NDArray]) -> list[NDArray]:
        """The arrays at the edge."""
        with autograd.pause():
            computed = iter(self._prefix(inputs) if self._prefix else ())
        return [inputs[w.node.name] if w.node.op == "null" else next(computed) for w in self._edge]

    def rest(self, features: Sequence[NDArray], others: Mapping[str, NDArray]) -> list[NDArray]:
        """The graph's outputs, from the arrays at the edge and the shared inputs."""
        given = dict(zip(self._names, features, strict=True)) | dict(others)
        computed = iter(self._rest(given) if self._rest else ())
        known = ChainMap(given, self._arrays)
        return [known[name] if name else next(computed) for name in self._passed]


def step_program(graph: BoundGraph) -> Program:
    """The program for single steps. Nothing of its prefix is stored, so it may mix examples."""
    dropout = [node for node in graph.nodes if node.drops]
    data = graph.variables(graph.inputs)
    return Program(graph, graph.cut(data, graph.changing() + dropout))


def _check_reshapes(graph: BoundGraph) -> None:
    for node in graph.nodes:
        if node.op == "Reshape":
            shapes = graph.shape(node.inputs[0]), graph.shape(Wire(node))
            if all(shape and 0 not in shape for shape in shapes):  # else one is unknown
                require_same_size(*shapes)


def _variable_at(wire: Wire, stops: Mapping[Wire, str]) -> str | None:
    """The name under which the rest is given a wire's array, or None if it computes that."""
    if wire.node.op == "null":
        return stops.get(wire.result, wire.node.name)
    return stops.get(wire.result)


def _reached_by_gradients(graph: BoundGraph) -> set[str]:
    """The names of the variables to which the backward pass can lead."""
    flat = {wire.result for node in graph.nodes for wire in node.inputs if wire.node.flat}
    return {node.name for node in nodes_of(graph.outputs, flat) if node.op == "null"}


def _norm_counts(graph: BoundGraph) -> dict[str, int]:
    """How many numbers each moving norm averages, by the name of its variance."""
    counts = {}
    for norm in moving_norms(graph.nodes):
        variance = norm.inputs[VARIANCE].node.name
        counts[variance] = prod(graph.shape(norm.inputs[0])) // len(graph.arrays[variance])
    return counts


def _use_plain_sums(graph: BoundGraph) -> None:
    """Makes each sum of equal shapes a plain one, which needs no backward operator."""
    for node in graph.nodes:
        if node.op == "broadcast_add" and len(set(map(graph.shape, node.inputs))) == 1:
            node.op = "elemwise_add"


def _shield_sums(
    nodes: Sequence[Node], stops: Collection[Wire], trainable: Collection[str]
) -> None:
    """Puts an operator between a sum and each of its terms that is an input.

    A sum hands one gradient array to all its terms. If one of them is an input that wants none, a
    static graph leaves that array unwritten, and the others get stale memory. And where the sum is
    an output, a trainable input's gradient is written by no operator at all.
    """
    for node in nodes:
        if node.op not in ("elemwise_add", "add_n"):
            continue
        for place, wire in enumerate(node.inputs):
            if wire.result in stops or (wire.node.op == "null" and wire.node.name not in trainable):
                node.inputs[place] = operator("BlockGrad", f"{node.name}_term{place}", wire)
            elif wire.node.op == "null":
                name = f"{node.name}_term{place}"
                node.inputs[place] = operator("_mul_scalar", name, wire, scalar=1)


class Programs(Generic[T]):
    """What was compiled for each graph and shape of batch that was seen lately."""

    def __init__(self, make: Callable[[Traced, Batch], T]) -> None:
        self._make = make
        self.known: dict[Hashable, T] = {}

    def get(self, traced: Traced, batch: Batch) -> T:
        key = (traced, layout_of(batch))
        if key not in self.known:
            if len(self.known) >= _REMEMBERED:
                del self.known[next(iter(self.known))]
            self.known[key] = self._make(traced, batch)
        return self.known[key]
