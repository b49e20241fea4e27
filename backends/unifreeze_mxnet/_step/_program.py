"""A traced model, compiled for one policy and one shape of batch."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

from mxnet import autograd

from unifreeze.backend import Batch, Request, downstream, find_cut
from unifreeze.backend.bundled import across_examples
from unifreeze_mxnet._graph import Node, Wire, describe, nodes_of, operator, shapes_of, write_symbol
from unifreeze_mxnet._step._fusion import fused
from unifreeze_mxnet._step._tracing import Compiled, Trace, Traced, layout_of
from unifreeze_mxnet._view._kinds import BATCH_NORMS

_REMEMBERED = 8  # each compiled shape of batch keeps its own buffers


class Program:
    """The frozen prefix, which runs outside autograd, and the rest.

    Args:
        trace: The model's graph.
        bound: The arrays of its variables, other than the batch.
        trainable: The names of those that get gradients.
        free: The names of those that a step changes, such as a table whose rows train apart.
        inputs: A batch, by the names of its variables.
        request: What a `fit` wants it for. The edge then has a row for each example, and the
            prefix may hold copies of frozen values. Without one, it is for a single step.
    """

    def __init__(
        self,
        trace: Trace,
        bound: Mapping[str, Any],
        trainable: Collection[str],
        free: Collection[str],
        inputs: Mapping[str, Any],
        request: Request | None,
    ) -> None:
        purpose = request.purpose if request else "train"
        self.structure = trace.structure
        known = {name: array.shape for name, array in {**bound, **inputs}.items()}
        nodes = nodes_of(trace.outputs)
        flat = {wire[:2] for node in nodes for wire in node.inputs if wire.node.flat}
        self.used = {node.name for node in nodes_of(trace.outputs, flat) if node.op == "null"}
        graph = {node: [wire.node for wire in node.inputs] for node in nodes}
        norms = [n for n in nodes if n.op in BATCH_NORMS and not n.flag("use_global_stats")]
        changing = [
            n for n in nodes if n.impure or (n.op == "null" and n.name in trainable)
        ] + norms
        if purpose == "inference":
            reached = downstream(graph, changing)
            for node in nodes:
                if node.drops and node not in reached:
                    node.attrs["p"] = "0"
        self.random = any(node.impure or node.drops for node in nodes)
        if purpose != "evaluate":
            changing += [node for node in nodes if node.drops]
        read = [*trace.outputs, *(wire for node in nodes for wire in node.inputs)]
        wires = list(dict.fromkeys(Wire(*wire[:2]) for wire in read))
        shape_of = dict(zip(wires, shapes_of(wires, known), strict=True))
        for node in nodes:
            # A plain sum needs no backward operator, and can fuse into a convolution.
            sizes = {shape_of[Wire(*wire[:2])] for wire in node.inputs}
            if node.op == "broadcast_add" and len(sizes) == 1:
                node.op = "elemwise_add"
        self.output_shape = shape_of[Wire(*trace.outputs[-1][:2])]
        # How many numbers each moving norm averages, by the name of its variance.
        self.counts = {
            n.inputs[4].node.name: prod(shape_of[Wire(*n.inputs[0][:2])])
            // known[n.inputs[4].node.name][0]
            for n in norms
        }
        if len(self.counts) < len(norms):
            warnings.warn(
                "A batch norm that trains is called twice in one step, and MXNet then moves its "
                "statistics otherwise than PyTorch and JAX. Join the inputs into one call.",
                stacklevel=2,
            )
        size = next(iter(inputs.values())).shape[:1]
        mixed = {wire.node for wire in wires if request and shape_of[wire][:1] != size}
        data = [node for node in nodes if node.op == "null" and node.name in trace.inputs]
        batched = downstream(graph, (n for n in data if known[n.name][:1] == size))
        shapes = {wire: shape for wire, shape in shape_of.items() if wire.node in batched and shape}
        changing += [wire.node for wire in across_examples(shapes, size[0])] if request else []
        changing += [n for n in nodes if request and n.op == "null" and n.name in free]
        heads = [wire.node for wire in trace.outputs]
        cut = find_cut(graph, data, changing, heads, lambda node: node not in mixed)
        crossing = [*trace.outputs, *(wire for node in cut.rest for wire in node.inputs)]
        self._edge = list(dict.fromkeys(Wire(*w[:2]) for w in crossing if w.node in cut.edge))
        prefix = nodes_of(self._edge)
        # The arrays that the prefix reads, and the rest of what decides its results.
        self.frozen = {n.name: bound[n.name] for n in prefix if n.op == "null" and n.name in bound}
        self.text = describe(self._edge, lambda name: name in bound or (name, known[name]))
        self._names = [f"unifreeze_edge{number}" for number in range(len(self._edge))]
        stops = {wire[:2]: name for wire, name in zip(self._edge, self._names, strict=True)}
        _shield_sums(cut.rest, stops, trainable)
        # The backward pass of a graph fails if one of its outputs is an input without a gradient.
        self._passed = [
            stops.get(w[:2]) or (w.node.name if w.node.op == "null" else None)
            for w in trace.outputs
        ]
        computed = [w for w, name in zip(trace.outputs, self._passed, strict=True) if not name]
        self._rest = Compiled(write_symbol(computed, stops), bound) if computed else None
        self._bound = {name: bound[name] for name in self._passed if name and name in bound}
        self._computed = [wire for wire in self._edge if wire.node.op != "null"]
        self._making = (
            write_symbol(self._computed) if self._computed else None,
            bound,
            inputs,
            request,
        )
        self.fused = False

    @cached_property
    def prefix(self) -> Compiled | None:
        """Made when it first runs, which on a full cache it never does."""
        (symbol, bound, inputs, request), self._making = self._making, (None, {}, {}, None)
        faster = fused(symbol, bound, inputs, request) if symbol is not None and request else None
        self.fused = faster is not None
        return None if symbol is None else faster or Compiled(symbol, bound)

    def features(self, inputs: Mapping[str, Any]) -> list[Any]:
        with autograd.pause():
            computed = iter(self.prefix(inputs) if self.prefix else ())
        return [inputs[w.node.name] if w.node.op == "null" else next(computed) for w in self._edge]

    def rest(self, features: Sequence[Any], others: Mapping[str, Any]) -> Sequence[Any]:
        given = dict(zip(self._names, features, strict=True)) | dict(others)
        computed, known = iter(self._rest(given) if self._rest else ()), self._bound | given
        return [known[name] if name else next(computed) for name in self._passed]


def _shield_sums(nodes: Sequence[Node], stops: Collection[Any], trainable: Collection[str]) -> None:
    """A sum hands one gradient array to all its terms. If one of them is an input that wants no
    gradient, a static graph leaves that array unwritten, and the others get stale memory."""
    for node in nodes:
        for place, wire in enumerate(node.inputs if node.op in ("elemwise_add", "add_n") else ()):
            if wire[:2] in stops or (wire.node.op == "null" and wire.node.name not in trainable):
                node.inputs[place] = operator("BlockGrad", f"{node.name}_term{place}", wire)


class Programs:
    """The program for each graph and shape of batch that was seen lately."""

    def __init__(self, make: Callable[[Traced, Batch], Program]) -> None:
        self._make = make
        self.known: dict[Any, Program] = {}

    def get(self, traced: Traced, batch: Batch) -> Program:
        if (key := (traced, layout_of(batch))) not in self.known:
            if len(self.known) >= _REMEMBERED:
                del self.known[next(iter(self.known))]
            self.known[key] = self._make(traced, batch)
        return self.known[key]
