"""How a cache key is made. An entry lies under two digests: a graph key and an example key.

The graph key says what is computed, and holds neither the batch's size nor its examples.
`give_keys` makes a node's from its parents', once in a call:

- A constant, such as a frozen weight: its type, shape and every byte (`content_digest`).
- An input: the shape and type of one example, and the axis on which the examples lie.
- The result of an op: `Op.digest`, which `plan_op` makes of the operation's name and arguments,
  and its parents' keys.

`graph_key` adds torch's settings of precision. An example key is a digest of that example's bytes
in each input of the graph. `_lookup.py` hands both to the core's `CacheSession.get_or_compute`.
"""

from array import array
from collections import deque
from collections.abc import Sequence

import torch

from unifreeze._digests import digest_of
from unifreeze_torch._prefix._graph import Node, Op, ancestry
from unifreeze_torch._prefix._serialize import content_digest, examples_of
from unifreeze_torch._prefix._settings import precisions

_REMEMBERED = 4096  # kinds of graph


def give_keys(target: Node, batch: int) -> list[Node]:
    """Sets `key` and `example_keys` of a node and its ancestors. Gives the nodes that it saw."""
    nodes = ancestry(target, lambda node: bool(node.key))
    for node in nodes:
        if node.op is None:
            node.require_unwritten()
        if node.key:
            continue
        if node.op is not None:
            _key_result(node, node.op)
        elif node.meta.axis is None:
            node.key = content_digest(node.value)
        else:
            meta = node.meta.resized(batch, 1)
            node.key = digest_of(b"%a" % ((tuple(meta.shape), meta.dtype, meta.axis),))
            node.example_keys = list(map(digest_of, examples_of(node.value, node.meta.axis, batch)))
    return nodes


def graph_key(node: Node) -> bytes:
    """A node's key, with the settings under which it would be computed now."""
    settings = torch.get_default_dtype(), precisions(node.meta.device)
    return digest_of(node.key + repr(settings).encode())


def _key_result(node: Node, op: Op) -> None:
    parts = [op.digest]
    wiring = [node.pick or 0]  # and then which parents have their examples from the same inputs
    sources: dict[int, Sequence[bytes]] = {}
    for parent in node.parents:
        parts.append(parent.key)
        node.half = node.half or parent.half
        if parent.example_keys:
            sources[id(parent.example_keys)] = parent.example_keys
            wiring.append(list(sources).index(id(parent.example_keys)))
    node.half = node.half or op.half
    node.key = digest_of(b"".join(parts) + array("q", wiring).tobytes())
    if len(sources) == 1:
        (node.example_keys,) = sources.values()
    else:
        rows = zip(*sources.values(), strict=True)
        node.example_keys = [digest_of(b"".join(row)) for row in rows]


class Changes:
    """Tells which parts of a graph change from call to call, so that they are not stored."""

    def __init__(self) -> None:
        self._earlier: dict[int, deque[list[bytes]]] = {}

    def mark(self, nodes: Sequence[Node], seen: set[int]) -> None:
        """Sets `changing` where a key differs from both calls before, and on all that follows.

        `seen` holds the kinds of graph of this call. A second one of a kind is no change.
        """
        kind = hash(tuple(map(_kind_of, nodes)))
        keys = [node.key for node in nodes]
        if kind not in self._earlier and len(self._earlier) >= _REMEMBERED:
            del self._earlier[next(iter(self._earlier))]
        earlier = self._earlier.setdefault(kind, deque(maxlen=2))
        moving: set[Node] = set()
        if kind not in seen:
            seen.add(kind)
            if len(earlier) == 2 and keys not in earlier:
                versions = zip(nodes, keys, *earlier, strict=True)
                moving = {node for node, *each in versions if node.op and len(set(each)) == 3}
            earlier.append(keys)
        if moving or any(node.changing for node in nodes):
            for node in nodes:
                follows = any(parent.changing for parent in node.parents)
                node.changing = node.changing or follows or node in moving


def _kind_of(node: Node) -> object:
    """What stays the same when a constant changes."""
    if node.op is not None:
        return node.op.func, node.weight
    if node.meta.axis is not None:
        return node.key
    return node.weight or node.meta.shape
