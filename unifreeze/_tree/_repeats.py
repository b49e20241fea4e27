"""Which of a model's layers are its repeated blocks."""

import math
from collections.abc import Sequence

from unifreeze._tree._scan import Node, Scope


def repeated_blocks(scope: Scope) -> list[Node]:
    """The most numerous type among the numbered layers that hold the bulk of the model.

    A block has several matrices, unlike a convolution with its norm. Stages are fewer than their
    blocks, and of types that are as numerous the outermost wins.
    """
    for least in (2, 1):
        types: dict[str, list[Node]] = {}
        for node in scope.nodes:
            if node is not scope.node and node.name[-1:].isdecimal() and _matrices(node) >= least:
                types.setdefault(node.layer.type_name, []).append(node)
        groups = [_innermost(nodes) for nodes in types.values()]
        if groups:
            bulk = max(map(_size, groups)) / 2
            return max((nodes for nodes in groups if _size(nodes) >= bulk), key=len)
    return []


def _innermost(nodes: list[Node]) -> list[Node]:
    """Stages and blocks may both be a `Sequential`."""
    alike = set(nodes)
    return [node for node in nodes if sum(below in alike for below in node.walk()) == 1]


def _matrices(node: Node) -> int:
    own = (use for use in node.all_uses() if ".lora_" not in use.path)
    return sum(use.entry.learnable and len(use.value.shape or ()) > 1 for use in own)


def _size(nodes: Sequence[Node]) -> int:
    return sum(math.prod(use.value.shape or ()) for node in nodes for use in node.all_uses())
