"""Attention over a long text, one head at a time, so that only one head's scores are held.

It is for runs without a backward pass, which keeps all the scores anyway.
"""

from collections.abc import Mapping, Sequence

from mxnet import autograd, nd

from unifreeze_mxnet._graph import Node, Shape, Wire, nodes_of, operator

_LONG = 256  # tokens. Below that the scores are small, and the slices only cost time.
_HEADS = -3  # their axis
_BY_SCORE = "broadcast_add", "elemwise_add", "Dropout", "_copy"


def is_long_inference(array: object, axis: int) -> bool:
    """Whether this is a real array with many tokens along `axis`, outside of training."""
    long = isinstance(array, nd.NDArray) and array.shape[axis] >= _LONG
    return long and not (autograd.is_recording() or autograd.is_training())


def by_head(array: nd.NDArray, heads: int) -> Sequence[nd.NDArray]:
    """Each head's part of an array, which is all of a mask that the heads share."""
    return nd.split(array, heads, _HEADS) if _has_heads(array.shape) else [array] * heads


def split_by_head(outputs: Sequence[Wire], shapes: Mapping[Wire, Shape]) -> bool:
    """Rewrites each long attention behind outputs that drop nothing. Says whether it found one."""
    found = False
    for mix in nodes_of(outputs):
        steps = _attention_up_to(mix)
        if not steps:
            continue
        scores = shapes[Wire(steps[0])]
        if len(scores) != 4 or min(scores[-2:]) < _LONG or scores[:2] != shapes[Wire(mix)][:-2]:
            continue
        parts = [_for_one_head(steps, head, shapes) for head in range(scores[_HEADS])]
        mix.become("Concat", parts, {"dim": "1", "num_args": str(len(parts))})
        found = True
    return found


def _attention_up_to(mix: Node) -> list[Node]:
    """The nodes from the product of queries and keys to this one, or none if it is no attention."""
    if mix.op != "batch_dot":
        return []
    steps = [mix.inputs[0].node, mix]
    while steps[0].op in _BY_SCORE or _is_softmax_over_keys(steps[0]):
        steps.insert(0, steps[0].inputs[0].node)
    return steps if steps[0].op == "batch_dot" else []


def _is_softmax_over_keys(node: Node) -> bool:
    return node.op == "softmax" and len(node.inputs) == 1 and node.integers("axis", -1) == [-1]


def _for_one_head(steps: Sequence[Node], head: int, shapes: Mapping[Wire, Shape]) -> Wire:
    copies: dict[Node, Wire] = {}
    for node in steps:
        name = f"{node.name}_head{head}"
        inputs = [
            copies.get(wire.node) or _part(wire, shapes[wire.result], head, f"{name}_part{place}")
            for place, wire in enumerate(node.inputs)
        ]
        copies[node] = operator(node.op, name, *inputs, **node.attrs)
    return copies[steps[-1]]


def _part(wire: Wire, shape: Shape, head: int, name: str) -> Wire:
    if not _has_heads(shape):
        return wire
    return operator("slice_axis", name, wire, axis=_HEADS, begin=head, end=head + 1)


def _has_heads(shape: Shape) -> bool:
    return len(shape) >= 3 and shape[_HEADS] > 1
