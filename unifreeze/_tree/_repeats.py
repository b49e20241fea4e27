"""Which of a model's layers are its repeated blocks."""

import math
from collections.abc import Sequence

from unifreeze._tree._scan import Node, Scope, Use
from unifreeze._tree._stacks import Stack, stacks_in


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


def stacked_blocks(scope: Scope) -> list[Stack]:
    """The stacks whose rows count as the repeated blocks, in place of numbered layers.

    Stacks that recur in numbered blocks are parts of those, as a mixture's experts are.
    """
    if not any(node.layer.stacked_along(0) or node.layer.stacked_along(1) for node in scope.nodes):
        return []
    inside = set(scope.nodes)
    stacks = [stack for stack in stacks_in(scope.node) if stack.node in inside]
    weights = (use for stack in stacks for use in stack.node.all_uses())
    if not any(len(use.value.shape or ()) > 2 for use in weights):
        return []
    stacked = {below for stack in stacks for below in stack.node.walk()}
    blocks = [node for node in repeated_blocks(scope) if node not in stacked]
    apart = [node for node in blocks if stacked.isdisjoint(node.walk())]
    if len(blocks) - len(apart) > 1:
        return []
    return stacks if _size([stack.node for stack in stacks]) >= _size(apart) else []


def count_blocks(scope: Scope) -> int:
    """How many blocks `last_blocks` can choose from."""
    if stacks := stacked_blocks(scope):
        return stacks[0].length if len(stacks) == 1 else 0
    ordered = all(node.layer.ordered for node in scope.nodes)
    return len(repeated_blocks(scope)) if ordered else 0


def around(node: Node, scope: Scope) -> tuple[list[Use], list[Use]]:
    """The uses that are known to be defined after a node, and those whose order is unknown."""
    inside = set(scope.uses)
    later: list[Use] = []
    unplaced: list[Use] = []
    parent = scope.node
    for name in filter(None, scope.relative(node.path).split(".")):
        names = list(parent.children)
        if parent.layer.ordered:
            after = names[names.index(name) + 1 :]
            later += (use for other in after for use in parent.children[other].all_uses())
        else:
            others = (child for other, child in parent.children.items() if other != name)
            unplaced += (use for child in others for use in child.all_uses())
        parent = parent.children[name]
    return [use for use in later if use in inside], [use for use in unplaced if use in inside]


def _innermost(nodes: list[Node]) -> list[Node]:
    """Stages and blocks may both be a `Sequential`."""
    alike = set(nodes)
    return [node for node in nodes if sum(below in alike for below in node.walk()) == 1]


def _matrices(node: Node) -> int:
    own = (use for use in node.all_uses() if ".lora_" not in use.path)
    return sum(use.entry.learnable and len(use.value.shape or ()) > 1 for use in own)


def _size(nodes: Sequence[Node]) -> int:
    return sum(math.prod(use.value.shape or ()) for node in nodes for use in node.all_uses())
