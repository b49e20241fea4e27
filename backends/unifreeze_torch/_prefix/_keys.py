"""How a cache key is made. An entry lies under two digests: a graph key and an example key.

The graph key says what is computed, and holds neither the batch's size nor its examples.
`give_keys` makes a node's from its parents', once in a call:

- A constant, such as a frozen weight: its type, shape and every byte (`content_digests`).
- An input: the shape and type of one example, and the axis on which the examples lie.
- The result of an op: `Op.digest`, which `plan_op` makes of the operation's name and arguments,
  and its parents' keys.

`graph_key` adds torch's settings of precision. An example key is a digest of that example's bytes
in each input of the graph. `_lookup.py` hands both to the core's `CacheSession.get_or_compute`.
In a padded call, `_entries.py` makes keys that leave out the masked positions and the width.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import torch

from unifreeze._digests import digest_of
from unifreeze_torch._prefix._graph import Keys, Node, ancestry
from unifreeze_torch._prefix._serialize import content_digests, examples_of
from unifreeze_torch._prefix._settings import precisions

_REMEMBERED = 4096  # kinds of graph


def give_keys(target: Node, batch: int) -> list[Node]:
    """Sets the `keys` of a node and its ancestors. Gives the nodes that it saw."""
    nodes = ancestry(target, lambda node: node.keys is not None)
    key_constants(nodes)
    for node in nodes:
        if node.op is None:
            node.require_unwritten()
        if node.keys:
            continue
        if node.op is not None:
            parents = [parent.keys for parent in node.parents if parent.keys]
            node.keys = result_keys(node.op.digest, node, parents)
        elif node.meta.axis is not None:
            meta = node.meta.resized(batch, 1)
            graph = digest_of(b"%a" % ((tuple(meta.shape), meta.dtype, meta.axis),))
            examples = examples_of(node.value, node.meta.axis, batch)
            node.keys = Keys(graph, list(map(digest_of, examples)))
    return nodes


def key_constants(nodes: Iterable[Node]) -> None:
    """Sets the `keys` of the constants among some nodes, which takes one transfer from a device."""
    constants = [n for n in nodes if n.op is None and n.meta.axis is None and n.keys is None]
    digests = content_digests([node.value for node in constants])
    for node, digest in zip(constants, digests, strict=True):
        node.keys = Keys(digest)


def graph_key(keys: Keys, device: torch.device) -> bytes:
    """A graph's digest, with the settings under which it would be computed now."""
    settings = torch.get_default_dtype(), precisions(device)
    return digest_of(keys.graph + repr(settings).encode())


def result_keys(digest: bytes, node: Node, parents: Sequence[Keys]) -> Keys:
    """The keys of an op's result, from a digest of that op and the keys of its operands."""
    assert node.op is not None
    parts = [digest]
    half = node.op.half
    wiring = [node.pick or 0]  # and then which parents have their examples from the same inputs
    sources: dict[int, Sequence[bytes]] = {}
    for parent in parents:
        parts.append(parent.graph)
        half = half or parent.half
        if parent.examples:
            sources[id(parent.examples)] = parent.examples
            wiring.append(list(sources).index(id(parent.examples)))
    graph = digest_of(b"".join(parts) + array("q", wiring).tobytes())
    if len(sources) == 1:
        (examples,) = sources.values()
        return Keys(graph, examples, half)
    rows = zip(*sources.values(), strict=True)
    return Keys(graph, [digest_of(b"".join(row)) for row in rows], half)


class Changes:
    """Tells which parts of a graph change from call to call, so that they are not stored."""

    def __init__(self) -> None:
        self._earlier: dict[int, deque[list[bytes]]] = {}

    def mark(self, graph: Mapping[Node, Keys], sizes: object, seen: set[int]) -> None:
        """Sets `changing` where a key differs from both calls before, and on all that follows.

        `sizes` tells kinds of graph apart, beside their nodes.
        `seen` holds the kinds of graph of this call. A second one of a kind is no change.
        """
        nodes = list(graph)
        kind = hash((sizes, *map(_kind_of, nodes)))
        keys = [each.graph for each in graph.values()]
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
    if node.keys and node.meta.axis is not None:
        return node.keys.graph
    return node.weight or node.meta.shape
