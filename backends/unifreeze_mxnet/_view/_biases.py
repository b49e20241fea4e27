"""With a frozen weight, MXNet's FullyConnected silently gives its bias a gradient of zero.

Adding the bias in an operator of its own gives the right gradient, and none for the weight.
"""

from collections.abc import Collection, Iterable
from functools import cache, partial
from typing import Any

from mxnet import gluon

from unifreeze_mxnet._family import own_parameters, retrace
from unifreeze_mxnet._graph import Node, Wire


def fix_bias(block: Any) -> None:
    """Gives a layer the separate bias while it needs one. It survives copies and lazy shapes."""
    if not _calls_fully_connected(block.__class__):
        return
    parameters = [
        (len(p.shape or ()), p.grad_req != "null") for p in own_parameters(block).values()
    ]
    needed = (2, False) in parameters and (1, True) in parameters
    if needed != ("hybrid_forward" in vars(block)):
        if needed:
            vars(block)["hybrid_forward"] = partial(_forward_with_separate_bias, block)
        else:
            del vars(block)["hybrid_forward"]
        retrace(block)


def fix_biases(nodes: Iterable[Node], trainable: Collection[str]) -> int:
    """The same change in a graph. Gives the number of operators that needed it."""
    fixed = 0
    for node in nodes:
        if node.op == "FullyConnected" and len(node.inputs) == 3:
            weight, bias = node.inputs[1:]
            if weight.node.name not in trainable and bias.node.name in trainable:
                attrs = node.attrs | {"no_bias": "True"}
                product = Node(node.op, f"{node.name}_product", node.inputs[:2], attrs)
                node.op, node.inputs, node.attrs = "broadcast_add", [Wire(product), bias], {}
                fixed += 1
    return fixed


@cache
def _calls_fully_connected(cls: type) -> bool:
    methods: Iterable[Any] = (vars(base).get("hybrid_forward") for base in cls.__mro__)
    codes = (method.__code__ for method in methods if hasattr(method, "__code__"))
    return issubclass(cls, gluon.HybridBlock) and any("FullyConnected" in c.co_names for c in codes)


def _forward_with_separate_bias(block: Any, F: Any, *args: Any, **kwargs: Any) -> Any:
    return type(block).hybrid_forward(block, _SeparateBias(F), *args, **kwargs)


class _SeparateBias:
    """Stands in for `mx.nd` or `mx.sym`."""

    def __init__(self, operators: Any) -> None:
        self._operators = operators

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operators, name)

    def FullyConnected(self, data: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
        product = self._operators.FullyConnected(data, weight, **options | {"no_bias": True})
        return product if bias is None else self._operators.broadcast_add(product, bias)
