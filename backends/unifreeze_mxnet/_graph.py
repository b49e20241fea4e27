"""A symbol as nodes that can be read, changed and turned back into a symbol."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import mxnet as mx

from unifreeze import DataError

Shape = tuple[int, ...]

_RANDOM = ("_random", "_sample", "_shuffle", "_image_random")
_OPAQUE = ("_npi_", "Custom", "_foreach", "_while_loop", "_cond")
_FLAT = re.compile("BlockGrad|argm(ax|in)|equal|greater|lesser|logical|one_hot|(zeros|ones)_like")
# From the shapes of the inputs, that of the first output, and the attributes.
Formula = Callable[[Sequence[Shape], Shape, Mapping[str, str]], int]


class Wire(NamedTuple):
    """An output of a node, as an operator reads it. `version` orders the writes to a variable."""

    node: Node
    output: int = 0
    version: int = 0

    @property
    def result(self) -> Wire:
        """This wire without its version, and so equal for all wires from one output."""
        return Wire(self.node, self.output)


@dataclass(eq=False)
class Node:
    op: str  # "null" for a variable
    name: str
    inputs: list[Wire] = field(default_factory=list)
    attrs: dict[str, str] = field(default_factory=dict)
    subgraphs: list[object] | None = None  # of control flow, as JSON

    def become(self, op: str, inputs: list[Wire], attrs: dict[str, str]) -> None:
        """Turns into another operator, in place, so that all wires from this node follow."""
        self.op = op
        self.inputs = inputs
        self.attrs = attrs

    def flag(self, name: str, default: bool = False) -> bool:
        if name not in self.attrs:
            return default
        return self.attrs[name].strip().lower() in ("true", "1")

    def integers(self, name: str, default: int | None = None) -> list[int | None]:
        """The numbers in an attribute such as "-1", "None" or "(None, 2)"."""
        words = re.findall(r"None|-?\d+", self.attrs.get(name, str(default)))
        return [None if word == "None" else int(word) for word in words]

    @property
    def drops(self) -> bool:
        """Whether it applies dropout in training."""
        default = {"Dropout": "0.5", "RNN": "0"}.get(self.op)
        return default is not None and float(self.attrs.get("p", default)) > 0

    @property
    def flat(self) -> bool:
        """Whether no gradient passes through it."""
        return bool(_FLAT.search(self.op))

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers in any mode."""
        always = self.attrs.get("mode") == "always" or self.attrs.get("act_type") == "rrelu"
        return always or self.op.startswith(_RANDOM)

    @property
    def impure(self) -> bool:
        """Whether it may give another result for the same inputs, in any mode."""
        return self.draws or self.op.startswith(_OPAQUE)


def operator(op: str, name: str, *inputs: Wire, **attrs: object) -> Wire:
    return Wire(Node(op, name, list(inputs), {key: str(value) for key, value in attrs.items()}))


def read_symbol(symbol: mx.sym.Symbol) -> list[Wire]:
    """The outputs of a copy of the symbol's graph."""
    return read_graph(symbol.tojson(remove_amp_cast=False))


def read_graph(text: str) -> list[Wire]:
    """The outputs of a graph that MXNet has written as JSON."""
    data = json.loads(text)
    nodes: list[Node] = []
    for entry in data["nodes"]:
        inputs = [Wire(nodes[index], *rest) for index, *rest in entry["inputs"]]
        attrs = entry.get("attrs", {})
        nodes.append(Node(entry["op"], entry["name"], inputs, attrs, entry.get("subgraphs")))
    return [Wire(nodes[index], *rest) for index, *rest in data["heads"]]


def nodes_of(outputs: Iterable[Wire], stops: Collection[Wire] = ()) -> list[Node]:
    """The nodes behind some outputs, inputs first, without going past the stops."""
    done: dict[Node, None] = {}
    stack = [(wire.node, False) for wire in reversed(list(outputs)) if wire.result not in stops]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            for wire in reversed(node.inputs):
                if not stops or wire.result not in stops:
                    stack.append((wire.node, False))
    return list(done)


def write_symbol(outputs: Sequence[Wire], stops: Mapping[Wire, str] | None = None) -> mx.sym.Symbol:
    """A symbol for these outputs, in which each stop is a variable of the given name."""
    stops = stops or {}
    variables = {stop: Node("null", name) for stop, name in stops.items()}
    nodes = [*variables.values(), *nodes_of(outputs, stops)]
    numbers = {node: number for number, node in enumerate(nodes)}

    def written(wire: Wire) -> list[int]:
        if wire.result in variables:
            return [numbers[variables[wire.result]], 0, 0]
        return [numbers[wire.node], wire.output, wire.version]

    entries: list[dict[str, object]] = []
    for node in nodes:
        inputs = list(map(written, node.inputs))
        entries.append({"op": node.op, "name": node.name, "attrs": node.attrs, "inputs": inputs})
        if node.subgraphs:
            entries[-1]["subgraphs"] = node.subgraphs
    data = {
        "nodes": entries,
        "arg_nodes": [numbers[node] for node in nodes if node.op == "null"],
        "heads": list(map(written, outputs)),
        "attrs": {"mxnet_version": ["int", 10901]},
    }
    return mx.sym.load_json(json.dumps(data))


def describe(outputs: Sequence[Wire]) -> str:
    """A graph as text, without the names of its operators, which change from trace to trace."""
    places = {node: place for place, node in enumerate(nodes_of(outputs))}

    def read(wires: Sequence[Wire]) -> list[tuple[int, int]]:
        return [(places[wire.node], wire.output) for wire in wires]

    nodes = [
        n.name if n.op == "null" else (n.op, n.attrs, read(n.inputs), n.subgraphs) for n in places
    ]
    return repr((nodes, read(outputs)))


def shapes_of(wires: Sequence[Wire], known: Mapping[str, Shape]) -> list[Shape]:
    """The shape on each wire, given those of the variables; () where it cannot be told."""
    if not wires:
        return []
    symbol = write_symbol(wires)
    given = {name: known[name] for name in symbol.list_arguments() if name in known}
    _, shapes, _ = symbol.infer_shape_partial(**given)
    return [shape or () for shape in shapes] if shapes else [()] * len(wires)


def require_same_size(shape: Shape, target: Sequence[int]) -> None:
    """Refuses a reshape that changes the size, at which MXNet would write past an array's end."""
    size, given = prod(shape), abs(prod(target))
    has_free_axis = -1 in target and given > 0
    fits = size % given == 0 if has_free_axis else size == given
    if not fits:
        raise DataError(
            f"An array of shape {shape} does not fit the shape {tuple(target)}. "
            "Check the input's sizes, and in attention that `heads` divides each width."
        )


def types_of(wires: Sequence[Wire], known: Mapping[str, str]) -> list[str]:
    """The name of the type on each wire, given those of the variables."""
    if not wires:
        return []
    symbol = write_symbol(wires)
    given = {name: known[name] for name in symbol.list_arguments() if name in known}
    _, types, _ = symbol.infer_type_partial(**given)
    return [getattr(kind, "__name__", "") for kind in types]


def _product(inputs: Sequence[Shape], output: Shape, attrs: Mapping[str, str]) -> int:
    left = inputs[0]
    transposed = attrs.get("transpose_a") in ("True", "1") and len(left) > 1
    return prod(output) * left[-2 if transposed else -1]


MULTIPLICATIONS: dict[str, Formula] = {
    "FullyConnected": lambda inputs, output, _: prod(output) * inputs[1][1],
    "Convolution": lambda inputs, output, _: prod(output) * prod(inputs[1][1:]),
    "Deconvolution": lambda inputs, output, _: prod(inputs[0]) * prod(inputs[1][1:]),
    "RNN": lambda inputs, output, _: prod(inputs[0][:-1]) * prod(inputs[1]),
    **dict.fromkeys(("dot", "batch_dot", "_linalg_gemm2", "_np_dot", "_npi_matmul"), _product),
}
