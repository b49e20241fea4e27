"""How a node's value is found in the cache and stored there: whole, or by its real tokens."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from unifreeze._digests import digest_of
from unifreeze_torch._prefix._executor import Executor
from unifreeze_torch._prefix._graph import Keys, Node, Rows, ancestry
from unifreeze_torch._prefix._keys import give_keys, key_constants, result_keys
from unifreeze_torch._prefix._positions import Layout, Positions
from unifreeze_torch._prefix._serialize import examples_of, from_examples, laid_out
from unifreeze_torch._prefix._unpadded import packs


class WholeEntries:
    """An entry holds all of an example's elements, and is found by all of its inputs."""

    def __init__(self, batch: int) -> None:
        self._batch = batch

    def give_keys(self, target: Node) -> tuple[dict[Node, Keys], object]:
        """Makes the keys of a node's graph. Gives them, and what else tells it from others."""
        return {node: node.keys for node in give_keys(target, self._batch) if node.keys}, None

    def keys(self, node: Node) -> Keys | None:
        return node.keys

    def pack(self, node: Node, value: Tensor, rows: Rows) -> list[bytes]:
        """The entries for the value of some examples."""
        assert node.meta.axis is not None
        return list(map(bytes, examples_of(value, node.meta.axis, len(rows or range(self._batch)))))

    def unpack(self, node: Node, entries: Sequence[bytes], rows: Rows) -> Tensor:
        return from_examples(entries, node.meta.resized(self._batch, len(entries)))

    def counted(self, node: Node, entries: Sequence[bytes], rows: Rows) -> bytes:
        """The elements of some entries that must come out the same whenever they are computed."""
        return b"".join(entries)


class TokenEntries(WholeEntries):
    """For nodes after a product on tokens: an entry is found by real tokens, and holds only those.

    Whatever else such a node reads, as embeddings, masks and rotary angles, is computed at every
    call. Its elements at an example's real positions go into that example's key. The graph key
    names the batch's width only where the rule says that the result depends on it.
    """

    def __init__(self, positions: Positions, executor: Executor) -> None:
        super().__init__(positions.batch)
        self._positions = positions
        self._executor = executor
        self._keys: dict[Node, Keys] = {}
        self._read: dict[tuple[Node, Layout, Positions], Keys] = {}

    def give_keys(self, target: Node) -> tuple[dict[Node, Keys], object]:
        order = ancestry(target, lambda node: not node.by_token or node in self._keys)
        key_constants(order)
        for node in order:
            if node.op is None:
                node.require_unwritten()
            if node.by_token and node not in self._keys:
                self._keys[node] = self._keys_of_result(node)
        sizes = frozenset(keys.graph for keys in self._read.values())
        width = self._positions.width if target.keeps_width else None
        return {node: self._keys[node] for node in order if node.by_token}, (sizes, width)

    def keys(self, node: Node) -> Keys | None:
        keys = self._keys.get(node)
        if keys and node.tokens and not packs(node, self._positions):
            return keys._replace(graph=keys.graph + b"%d" % self._positions.width)
        return keys

    def pack(self, node: Node, value: Tensor, rows: Rows) -> list[bytes]:
        if not (node.tokens and packs(node, self._positions)):
            return super().pack(node, value, rows)
        positions = self._positions.of_examples(rows)
        return list(map(bytes, _bytes_at(positions, value, node.tokens.layout)))

    def unpack(self, node: Node, entries: Sequence[bytes], rows: Rows) -> Tensor:
        if not (node.tokens and packs(node, self._positions)):
            return super().unpack(node, entries, rows)
        meta = node.meta.resized(self._batch, len(entries))
        elements = torch.frombuffer(bytearray().join(entries), dtype=meta.dtype).to(meta.device)
        positions = self._positions.of_examples(rows)
        return laid_out(positions.spread(elements, node.tokens.layout, meta.shape), meta)

    def counted(self, node: Node, entries: Sequence[bytes], rows: Rows) -> bytes:
        if node.tokens and not packs(node, self._positions):  # its masked positions are stored too
            value = self.unpack(node, entries, rows)
            positions = node.tokens.positions.of_examples(rows)
            return b"".join(_bytes_at(positions, value, node.tokens.layout))
        return b"".join(entries)

    def _keys_of_result(self, node: Node) -> Keys:
        op, step = node.op, node.step
        assert op is not None
        if step is None or step.carry is None:
            parents = [self._keys_of_operand(parent, None) for parent in node.parents]
            return result_keys(op.digest, node, parents)
        parents = [
            self._keys_of_operand(parent, layout, step.positions)
            for parent, layout in zip(node.parents, step.carry.taken, strict=True)
        ]
        # A change of shape names the width among its sizes, which the carry leaves out.
        digest = step.carry.digest + (op.digest if step.carry.sizes is None else b"")
        if node.keeps_width:
            digest += b"%d" % self._positions.width
        return result_keys(digest, node, parents)

    def _keys_of_operand(
        self, node: Node, layout: Layout | None, positions: Positions | None = None
    ) -> Keys:
        if node.by_token:
            return self._keys[node]
        if layout is None or positions is None or not layout.axes:
            if node.op is None or node.heavy:
                if node.keys is None:
                    give_keys(node, self._batch)
                assert node.keys is not None
                return node.keys
            layout, positions = Layout(node.meta.axis), self._positions
        if (node, layout, positions) not in self._read:
            self._read[node, layout, positions] = self._keys_by_value(node, layout, positions)
        return self._read[node, layout, positions]

    def _keys_by_value(self, node: Node, layout: Layout, positions: Positions) -> Keys:
        examples: list[bytes] = []
        for rows, value in self._executor.in_parts(node, self._batch, None):
            own = positions.of_examples(rows)
            one = own.arranged(value, layout).shape[1 + len(layout.axes) :]
            examples += _digests_at(own, value, layout)
        return Keys(digest_of(b"%a" % ((tuple(one), value.dtype, layout),)), examples)


def _digests_at(positions: Positions, value: Tensor, layout: Layout) -> list[bytes]:
    """A digest of each example's real positions, and of its elements there."""
    if not layout.axes:
        assert layout.examples is not None
        return list(map(digest_of, examples_of(value, layout.examples, positions.batch)))
    pairs = zip(positions.patterns, _bytes_at(positions, value, layout), strict=True)
    return [digest_of(pattern + digest_of(each)) for pattern, each in pairs]


def _bytes_at(positions: Positions, value: Tensor, layout: Layout) -> list[memoryview]:
    """The bytes of each example's elements at its real positions."""
    is_usual = layout == Layout(0, (1,)) and len(value) == positions.batch
    if is_usual and value.is_cpu and positions.is_padded_on_right:  # then nothing is copied
        pairs = zip(examples_of(value, 0, positions.batch), positions.lengths, strict=True)
        return [data[: len(data) // positions.width * length] for data, length in pairs]
    elements, counts = positions.packed(value, layout)
    (data,) = examples_of(elements, 0, 1)
    size = len(data) // max(len(elements), 1)
    ends = [size * end for end in accumulate(counts, initial=0)]
    return [data[start:end] for start, end in pairwise(ends)]
