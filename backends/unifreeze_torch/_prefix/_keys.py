"""The keys of the cache: one for a node's recipe, and one for each example that goes into it.

A node's keys are made from its parents', once in a call, so many results of one long recipe cost
no more than the recipe.
"""

from array import array
from collections import deque
from collections.abc import Sequence

from unifreeze._digests import digest_of
from unifreeze_torch._prefix._graph import Node, ancestry
from unifreeze_torch._prefix._serialize import content_digest, examples_of

_REMEMBERED = 4096  # kinds of recipe


def give_keys(target: Node, batch: int) -> list[Node]:
    """Sets `key` and `examples` of a node and of all before it. Gives those that were looked at.

    Neither the batch's size nor its examples appear in `key`.
    """
    nodes = ancestry(target, lambda node: node.key is not None)
    for node in nodes:
        if node.step is None:
            node.require_unwritten()
        if node.key is not None:
            continue
        if node.step is not None:
            _key_result(node)
        elif node.form.axis is None:
            node.key = content_digest(node.value)
        else:
            form = node.form.resized(batch, 1)
            node.key = digest_of(b"%a" % ((tuple(form.shape), form.dtype, form.axis),))
            node.examples = list(map(digest_of, examples_of(node.value, node.form.axis, batch)))
    return nodes


def _key_result(node: Node) -> None:
    """`wiring` says which parents have their examples from the same inputs."""
    assert node.step is not None
    parts, wiring = [node.step.text], [node.pick or 0]
    sources: dict[int, list[bytes]] = {}
    for parent in node.parents:
        parts.append(parent.key)
        node.half = node.half or parent.half
        if parent.examples is not None:
            sources[id(parent.examples)] = parent.examples
            wiring.append(list(sources).index(id(parent.examples)))
    node.half = node.half or node.step.half
    node.key = digest_of(b"".join(parts) + array("q", wiring).tobytes())
    if len(sources) == 1:
        (node.examples,) = sources.values()
    else:
        node.examples = [digest_of(b"".join(row)) for row in zip(*sources.values(), strict=True)]


class Changes:
    """Tells which parts of a recipe change from call to call, so that they are not stored."""

    def __init__(self) -> None:
        self._earlier: dict[int, deque[list[bytes]]] = {}

    def mark(self, nodes: Sequence[Node], seen: set[int]) -> None:
        """Sets `changing` where a key differs from both calls before, and on all that follows.

        `seen` holds the kinds of recipe of this call. A second one of a kind is no change.
        """
        kind, keys = hash(tuple(map(_kind_of, nodes))), [node.key for node in nodes]
        if kind not in self._earlier and len(self._earlier) >= _REMEMBERED:
            del self._earlier[next(iter(self._earlier))]
        earlier = self._earlier.setdefault(kind, deque(maxlen=2))
        moving: set[Node] = set()
        if kind not in seen:
            seen.add(kind)
            if len(earlier) == 2 and keys not in earlier:
                versions = zip(nodes, keys, *earlier, strict=True)
                moving = {node for node, *each in versions if node.step and len(set(each)) == 3}
            earlier.append(keys)
        if moving or any(node.changing for node in nodes):
            for node in nodes:
                follows = any(parent.changing for parent in node.parents)
                node.changing = node.changing or follows or node in moving


def _kind_of(node: Node) -> object:
    """What stays the same when a constant changes."""
    if node.step is not None:
        return node.step.func, node.weight
    return node.weight or node.form.shape if node.form.axis is None else node.key
