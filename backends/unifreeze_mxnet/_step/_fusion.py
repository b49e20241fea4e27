"""MXNet's fusion of norms, sums and activations into convolutions, where it is faster."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import mxnet as mx
import numpy as np

from unifreeze.backend import Request
from unifreeze.backend.bundled import TRIAL_EXAMPLES
from unifreeze_mxnet._graph import Node, Wire, describe, nodes_of, read_symbol
from unifreeze_mxnet._step._tracing import Compiled

_ACTIVATIONS = {"Activation", "LeakyReLU", "relu", "clip", "square", "sqrt", "exp", "abs"}
# What the fusion takes into an operator, and on into each operator that it has taken.
_TAKES = {
    "Convolution": {"BatchNorm", "elemwise_add", *_ACTIVATIONS},
    "FullyConnected": _ACTIVATIONS,
    "BatchNorm": {"elemwise_add", *_ACTIVATIONS},
    "elemwise_add": _ACTIVATIONS,
}


def fused(
    symbol: Any,
    bound: Mapping[str, Any],
    inputs: Mapping[str, Any],
    request: Request,
) -> Compiled | None:
    """The fused form of a frozen prefix, if that is the faster. It keeps weights of its own."""
    kernels, outputs = request.kernels, read_symbol(symbol)
    nodes = nodes_of(outputs)
    on_cpu = all(array.context.device_type == "cpu" for array in bound.values())
    if kernels is None or not (on_cpu and _can_fuse(nodes, outputs)):
        return None
    makers = {
        "plain": lambda: Compiled(symbol, bound),
        "fused": lambda: Compiled(symbol.get_backend_symbol("MKLDNN"), bound),
    }
    sample = {name: array[: min(len(array), TRIAL_EXAMPLES)] for name, array in inputs.items()}

    def results(compiled: Compiled) -> list[Any]:
        with mx.autograd.pause():
            return [output.asnumpy() for output in compiled(sample)]

    expected = cache(lambda: results(makers["plain"]()))

    def prepare(make: Callable[[], Compiled]) -> Callable[[], None]:
        compiled = make()

        def run() -> None:
            for got, wanted in zip(results(compiled), expected(), strict=True):
                if np.abs(got - wanted).max() > 1e-4 * np.abs(wanted).max():
                    raise ArithmeticError("it gives other results than the model")

        return run

    sizes = [tuple(map(kernels.roughly, array.shape[1:])) for array in sample.values()]
    graph = describe(outputs, lambda name: getattr(bound.get(name), "shape", "input"))
    task = f"mxnet {mx.__version__}: {graph} on examples of about {sizes}"
    trials = {name: partial(prepare, make) for name, make in makers.items()}
    size = max(map(len, sample.values()))
    if kernels.choose(task, size, trials, examples=request.examples) == "plain":
        return None
    try:
        return makers["fused"]()
    except mx.MXNetError:  # the choice was remembered from a build that had oneDNN
        return None


def _can_fuse(nodes: Sequence[Node], outputs: Sequence[Wire]) -> bool:
    """The fusion overwrites a result that is used again, and crashes on a norm of another axis."""
    uses = Counter(wire.node for wire in (*outputs, *(w for node in nodes for w in node.inputs)))
    fusing = {node for node in nodes if node.op in ("Convolution", "FullyConnected")}
    for node in nodes:
        for source in (wire.node for wire in node.inputs):
            if source in fusing and node.op in _TAKES.get(source.op, ()):
                if uses[source] > 1 or (
                    node.op == "BatchNorm" and node.attrs.get("axis", "1") != "1"
                ):
                    return False
                fusing.add(node)
    return any(node.op == "Convolution" for node in nodes)
