"""Giving a bias its gradient under a frozen weight, where FullyConnected silently gives zero.

Adding the bias in an operator of its own gives the right gradient, and none for the weight.
"""

from collections.abc import Collection, Iterable
from functools import cache, partial
from types import ModuleType

from mxnet import gluon

from unifreeze_mxnet._arrays import Operand
from unifreeze_mxnet._family import own_parameters, retrace
from unifreeze_mxnet._graph import Node, Wire


def fix_bias(block: gluon.Block) -> None:
    """Gives a layer the separate bias while it needs one. It survives copies and lazy shapes."""
    if not _calls_fully_connected(block.__class__):
        return
    parameters = own_parameters(block).values()
    frozen_weight = any(len(p.shape or ()) == 2 and p.grad_req == "null" for p in parameters)
    free_bias = any(len(p.shape or ()) == 1 and p.grad_req != "null" for p in parameters)
    needed = frozen_weight and free_bias
    if needed != ("hybrid_forward" in vars(block)):
        if needed:
            vars(block)["hybrid_forward"] = partial(_forward_with_separate_bias, block)
        else:
            del vars(block)["hybrid_forward"]
        retrace(block)


def fix_biases(nodes: Iterable[Node], trainable: Collection[str]) -> int:
    """Adds each trainable bias apart from its frozen weight in a graph, and counts those."""
    fixed = 0
    for node in nodes:
        if node.op == "FullyConnected" and len(node.inputs) == 3:
            weight, bias = node.inputs[1:]
            if weight.node.name not in trainable and bias.node.name in trainable:
                attrs = node.attrs | {"no_bias": "True"}
                product = Node(node.op, f"{node.name}_product", node.inputs[:2], attrs)
                node.become("broadcast_add", [Wire(product), bias], {})
                fixed += 1
    return fixed


@cache
def _calls_fully_connected(cls: type) -> bool:
    methods = (
        vars(base)["hybrid_forward"] for base in cls.__mro__ if "hybrid_forward" in vars(base)
    )
    codes = (method.__code__ for method in methods if hasattr(method, "__code__"))
    return issubclass(cls, gluon.HybridBlock) and any("FullyConnected" in c.co_names for c in codes)


def _forward_with_separate_bias(
    block: gluon.HybridBlock, F: ModuleType, *args: object, **kwargs: object
) -> object:
    return type(block).hybrid_forward(block, _SeparateBias(F), *args, **kwargs)


class _SeparateBias:
    """Stands in for `mx.nd` or `mx.sym`, with a FullyConnected that adds its bias apart."""

    def __init__(self, operators: ModuleType) -> None:
        self._operators = operators

    def __getattr__(self, name: str) -> object:
        return getattr(self._operators, name)

    def FullyConnected(
        self, data: Operand, weight: Operand, bias: Operand | None = None, **options: object
    ) -> Operand:
        product = self._operators.FullyConnected(data, weight, **options | {"no_bias": True})
        return product if bias is None else self._operators.broadcast_add(product, bias)
