"""A traced model, compiled for one policy and one shape of batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from typing import Any

from mxnet import autograd

from unifreeze.backend import Batch, Request, downstream, find_cut
from unifreeze_mxnet._graph import Node, Wire, nodes_of, operator, shapes_of, write_symbol
from unifreeze_mxnet._step._fusion import fused
from unifreeze_mxnet._step._tracing import Compiled, Trace, layout_of
from unifreeze_mxnet._view._kinds import BATCH_NORMS

_REMEMBERED = 8  # each compiled shape of batch keeps its own buffers


class Program:
    """The frozen prefix, which runs outside autograd, and the rest.

    Args:
        trace: The model's graph.
        bound: The arrays of its variables, other than the batch.
        trainable: The names of those that get gradients.
        inputs: A batch, by the names of its variables.
        request: What a `fit` wants it for. The edge then has a row for each example, and the
            prefix may hold copies of frozen values. Without one, it is for a single step.
    """

    def __init__(
        self,
        trace: Trace,
        bound: Mapping[str, Any],
        trainable: Collection[str],
        inputs: Mapping[str, Any],
        request: Request | None,
    ) -> None:
        purpose = request.purpose if request else "train"
        self.structure = trace.structure
        known = {name: array.shape for name, array in {**bound, **inputs}.items()}
        nodes = nodes_of(trace.outputs)
        self.used = {node.name for node in nodes if node.op == "null"}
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
        size = next(iter(inputs.values())).shape[:1]
        mixed = {wire.node for wire in wires if request and shape_of[wire][:1] != size}
        data = [node for node in nodes if node.op == "null" and node.name in trace.inputs]
        heads = [wire.node for wire in trace.outputs]
        cut = find_cut(graph, data, changing, heads, lambda node: node not in mixed)
        crossing = [*trace.outputs, *(wire for node in cut.rest for wire in node.inputs)]
        self._edge = list(dict.fromkeys(Wire(*w[:2]) for w in crossing if w.node in cut.edge))
        self.edge = [shape_of[wire][1:] for wire in self._edge]
        self.size = size[0]
        self.prefix_size = sum(node.op == "null" and node not in data for node in cut.prefix)
        self._names = [f"unifreeze_edge{number}" for number in range(len(self._edge))]
        stops = {wire[:2]: name for wire, name in zip(self._edge, self._names, strict=True)}
        _shield_sums(cut.rest, stops, trainable)
        self._rest = Compiled(write_symbol(trace.outputs, stops), bound)
        self._computed = [wire for wire in self._edge if wire.node.op != "null"]
        self.fused = False
        if self._computed:
            symbol = write_symbol(self._computed)
            faster = fused(symbol, bound, inputs, request) if request else None
            self.fused = faster is not None
            self._prefix = faster or Compiled(symbol, bound)

    def features(self, inputs: Mapping[str, Any]) -> list[Any]:
        with autograd.pause():
            computed = iter(self._prefix(inputs) if self._computed else ())
        return [inputs[w.node.name] if w.node.op == "null" else next(computed) for w in self._edge]

    def rest(self, features: Sequence[Any], others: Mapping[str, Any]) -> Sequence[Any]:
        return self._rest(dict(zip(self._names, features, strict=True)) | dict(others))


def _shield_sums(nodes: Sequence[Node], stops: Collection[Any], trainable: Collection[str]) -> None:
    """A sum hands one gradient array to all its terms. If one of them is an input that wants no
    gradient, a static graph leaves that array unwritten, and the others get stale memory."""
    for node in nodes:
        for place, wire in enumerate(node.inputs if node.op in ("elemwise_add", "add_n") else ()):
            if wire[:2] in stops or (wire.node.op == "null" and wire.node.name not in trainable):
                node.inputs[place] = operator("BlockGrad", f"{node.name}_term{place}", wire)


class Programs:
    """The program for each shape of batch that was seen lately, or why there is none."""

    def __init__(self, make: Callable[[Batch], Program | str]) -> None:
        self._make = make
        self.known: dict[Any, Program | str] = {}

    def get(self, fed: Batch) -> Program | str:
        if (layout := layout_of(fed)) not in self.known:
            if len(self.known) >= _REMEMBERED:
                del self.known[next(iter(self.known))]
            self.known[layout] = self._make(fed)
        return self.known[layout]
