"""MXNet's fusion of norms, sums and activations into convolutions, where it is faster."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mxnet as mx

from unifreeze.backend import Request
from unifreeze_mxnet._graph import Node
from unifreeze_mxnet._step._tracing import Compiled

_TRIAL_EXAMPLES = 8


def fused(
    symbol: Any,
    nodes: Sequence[Node],
    bound: Mapping[str, Any],
    inputs: Mapping[str, Any],
    request: Request,
) -> Compiled | None:
    """The fused form of a frozen prefix, if that is the faster. It keeps weights of its own."""
    layers = "; ".join(
        f"conv{bound[node.inputs[1].node.name].shape} {node.attrs.get('stride', '')}"
        for node in nodes
        if node.op == "Convolution" and node.inputs[1].node.name in bound
    )
    kernels, on_cpu = request.kernels, all(a.context.device_type == "cpu" for a in bound.values())
    if kernels is None or not (layers and on_cpu):
        return None
    makers = {
        "plain": lambda: Compiled(symbol, bound),
        "fused": lambda: Compiled(symbol.get_backend_symbol("MKLDNN"), bound),
    }
    sample = {name: array[: min(len(array), _TRIAL_EXAMPLES)] for name, array in inputs.items()}

    def prepare(make: Callable[[], Compiled]) -> Callable[[], None]:
        compiled = make()

        def run() -> None:
            with mx.autograd.pause():
                for output in compiled(sample):
                    output.wait_to_read()

        return run

    sizes = [tuple(map(kernels.roughly, array.shape[1:])) for array in sample.values()]
    task = f"mxnet {mx.__version__}: {layers} on examples of about {sizes}"
    trials = {name: partial(prepare, make) for name, make in makers.items()}
    size = max(map(len, sample.values()))
    if kernels.choose(task, size, trials, request.examples) == "plain":
        return None
    try:
        return makers["fused"]()
    except mx.MXNetError:  # the choice was remembered from a build that had oneDNN
        return None
