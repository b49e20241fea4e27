"""A block's policy as masks, partitions and filters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.tree_util import KeyPath, PyTreeDef

from unifreeze import Block, EngineError, PolicyError
from unifreeze.backend import Item, Layer, snapshot
from unifreeze_jax._step._rows import put_rows, take_rows
from unifreeze_jax._view._pytree._index import key_name
from unifreeze_jax._view._pytree._view import TreeLayer
from unifreeze_jax._view._values import jax_value

Tree = TypeVar("Tree")


def mask(block: Block) -> Any:
    """The wrapped tree's shape, true where a value trains.

    For an NNX module, the shape of `nnx.state(model, nnx.Param)`. Frozen rows are refused, since
    one flag for a value cannot hold them.
    """
    layer, items = jax_snapshot(block)
    for item in items:
        if item.trainable and item.state.rows is not None:
            raise PolicyError(
                f'"{item.path}" trains in some rows only, and a mask would let all of them move. '
                "Use unifreeze_jax.masked(tx, block) or partition(block)."
            )
    tree = layer.native if isinstance(layer, TreeLayer) else nnx.state(layer.native, nnx.Param)
    find = Finder(layer, items)

    def trains(keys: KeyPath, leaf: object) -> bool:
        match = find(keys)
        return match is not None and match.item.trainable

    return jax.tree.map_with_path(trains, tree)


def partition(block: Block) -> tuple[Any, Any]:
    """The arrays to differentiate by and to optimise, and all the rest, for `combine`.

    The first is the model's tree with None for whatever is frozen. It holds a tied value once,
    and of a value with frozen rows only the others. The second passes through `jax.jit`.
    """
    layer, items = jax_snapshot(block, training=True)
    if isinstance(layer, TreeLayer):
        graphdef, tree = None, layer.native
    else:
        graphdef, tree = nnx.split(layer.native)
    trainable, slots = split(tree, Finder(layer, items))
    leaves = jax.tree.leaves(tree)
    pairs = list(zip(leaves, slots, strict=True))
    arrays = [
        leaf if hasattr(leaf, "shape") and (s is None or s.rows) else None for leaf, s in pairs
    ]
    constants = tuple(None if hasattr(leaf, "shape") else leaf for leaf in leaves)
    return trainable, Frozen(arrays, constants, slots, jax.tree.structure(tree), graphdef)


def combine(trainable: Any, frozen: Any) -> Any:
    """The whole model again from the two parts that `partition` gave, with its ties."""
    if not isinstance(frozen, Frozen):
        raise EngineError("combine takes the two results of partition, in that order.")
    tensors = jax.tree.leaves(trainable)
    leaves = []
    for array, constant, slot in zip(frozen.arrays, frozen.constants, frozen.slots, strict=True):
        if slot is None:
            leaves.append(constant if array is None else array)
        else:
            leaves.append(slot.put(array, tensors[slot.index]))
    tree = frozen.treedef.unflatten(leaves)
    return tree if frozen.graphdef is None else nnx.merge(frozen.graphdef, tree)


def nnx_filter(block: Block) -> Callable[[Sequence[object], object], bool]:
    """An NNX filter for the trainable values, for `wrt=` and `nnx.DiffState`.

    It picks whole values. Their frozen rows hold under an `nnx.Optimizer`, and in the updates of
    `masked` and `optimizer.build`.
    """
    items = jax_snapshot(block, training=True)[1]
    return _Paths(
        frozenset(p for item in items if item.trainable for p in (item.path, *item.aliases))
    )


@dataclass(frozen=True)
class _Paths:
    paths: frozenset[str]

    def __call__(self, path: Sequence[object], variable: object) -> bool:
        return ".".join(map(str, path)) in self.paths


def jax_snapshot(block: Block, training: bool = False) -> tuple[Layer, list[Item]]:
    if getattr(block, "engine", None) != "jax":
        raise EngineError("This takes a Block on JAX. Call uf.wrap on the model first.")
    return snapshot(block, training=training)


@dataclass(frozen=True)
class Slot:
    """Where a leaf's trainable part lies among the leaves of a partition."""

    index: int
    rows: tuple[int, ...] | None
    axis: int

    def take(self, leaf: jax.Array) -> jax.Array:
        return take_rows(leaf, self.rows, self.axis) if self.rows else leaf

    def put(self, leaf: jax.Array, part: jax.Array) -> jax.Array:
        return put_rows(leaf, self.rows, self.axis, part) if self.rows else part


@dataclass(frozen=True)
class Match:
    item: Item
    axis: int


class Finder:
    """The item behind a leaf of the model's tree, of its NNX state, or of their gradients."""

    def __init__(self, layer: Layer, items: Sequence[Item]) -> None:
        self._collections: tuple[str, ...] = ()  # the first keys that paths leave out
        if isinstance(layer, TreeLayer):
            store = layer.model.store
            self._collections = ("0",) if store.paired and not layer.path else store.collections
        self._matches = {
            path: Match(item, jax_value(item.value).stored_axis(item.state.axis))
            for item in items
            for path in (item.path, *item.aliases)
        }

    def __call__(self, keys: KeyPath) -> Match | None:
        names = [key_name(key) for key in keys]
        if names and names[0] in self._collections:
            del names[0]
        # A Variable, or Linen's metadata, adds one key below the value's own path.
        return self._matches.get(".".join(names)) or self._matches.get(".".join(names[:-1]))


def split(tree: Tree, find: Finder) -> tuple[Tree, tuple[Slot | None, ...]]:
    """A tree with only its trainable parts, and for each leaf the slot that it got there."""
    pairs, treedef = jax.tree.flatten_with_path(tree)
    placed: dict[Item, Slot] = {}
    parts = []
    slots = []
    for keys, leaf in pairs:
        match = find(keys)
        part = None
        if match and match.item.trainable and match.item not in placed:
            rows = match.item.state.rows
            if rows and leaf.shape[match.axis] == len(rows):  # it comes from a partition
                rows = None
            placed[match.item] = Slot(len(placed), rows, match.axis)
            part = placed[match.item].take(leaf)
        parts.append(part)
        slots.append(placed.get(match.item) if match else None)
    return treedef.unflatten(parts), tuple(slots)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    """All of a model that `partition` does not train, as a pytree that passes through `jit`."""

    arrays: list[jax.Array | None]
    constants: tuple[object, ...] = field(metadata={"static": True})
    slots: tuple[Slot | None, ...] = field(metadata={"static": True})
    treedef: PyTreeDef = field(metadata={"static": True})
    graphdef: nnx.GraphDef | None = field(metadata={"static": True})
