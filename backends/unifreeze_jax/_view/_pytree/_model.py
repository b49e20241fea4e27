"""A mutable home for an immutable pytree, so that all views share it and NNX can run it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from flax import linen, nnx
from jax.tree_util import PyTreeDef

from unifreeze import EngineError
from unifreeze_jax._arrays import get_raw, is_array, set_raw
from unifreeze_jax._view._pytree import _calls
from unifreeze_jax._view._pytree._index import (
    TreeNode,
    collections_of,
    follow,
    index_tree,
    is_equinox,
    is_pair,
    joined,
    one_level,
    parted,
)

_VARIABLES = {"learnable": nnx.Param, "statistic": nnx.BatchStat, "buffer": nnx.Variable}


@dataclass(eq=False)
class Store:
    """All of a tree but its arrays."""

    treedef: PyTreeDef
    constants: list[object]  # each leaf that is no value; None at the others
    homes: dict[int, int]  # the variable for each value's position. Tied values share one.
    root: TreeNode
    collections: tuple[str, ...]
    forward: linen.Module | Callable[..., object] | None
    paired: bool  # the user holds it as an Equinox model and its State

    def __getstate__(self) -> dict[str, object]:
        # Equinox's tree definitions hold sentinels that a copy would break; its modules do not.
        return vars(self) | {"treedef": self.treedef.unflatten([0] * len(self.constants))}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, treedef=jax.tree.structure(state["treedef"]))

    def node(self, path: tuple[str, ...]) -> TreeNode:
        node = self.root
        for name in path:
            node = node.children[name]
        return node

    def nodes(self) -> Iterator[tuple[tuple[str, ...], TreeNode]]:
        stack: list[tuple[tuple[str, ...], TreeNode]] = [((), self.root)]
        while stack:
            path, node = stack.pop()
            yield path, node
            stack.extend(((*path, name), child) for name, child in node.children.items())


def is_model_tree(tree: object, forward: object) -> bool:
    if isinstance(tree, linen.Module):
        raise EngineError(
            "A Linen module holds no values. Call uf.wrap(variables, forward=module) instead."
        )
    wanted = is_array if forward is not None else lambda leaf: isinstance(leaf, jax.Array)
    return is_equinox(type(tree)) or (
        not is_array(tree) and any(map(wanted, jax.tree.leaves(tree)))
    )


class TreeModel(nnx.Module):
    """The part of a tree that lies at the path `at`, with the variables of the whole."""

    def __init__(
        self, store: Store, variables: list[nnx.Variable], at: tuple[str, ...] = ()
    ) -> None:
        self.store = store
        self.variables = nnx.data(variables)
        self.at = at
        self.deterministic = False
        self.rngs = nnx.Rngs(0)

    @classmethod
    def holding(cls, tree: object, forward: object) -> TreeModel:
        if forward is not None and not (callable(forward) or isinstance(forward, linen.Module)):
            raise EngineError("forward= takes a Linen module, or a function (tree, *inputs).")
        paired = is_pair(tree)
        tree = joined(tree)
        collections = collections_of(tree, isinstance(forward, linen.Module))
        root, natures = index_tree(tree, collections)
        leaves, treedef = jax.tree.flatten(tree)
        # Ties show only as the same array in two places, and a tree map would lose that.
        numbers: dict[int, int] = {}
        variables: list[nnx.Variable] = []
        homes = {}
        for position, nature in natures.items():
            homes[position] = numbers.setdefault(id(leaves[position]), len(variables))
            if homes[position] == len(variables):
                variables.append(_VARIABLES[nature](leaves[position]))
        constants = [None if at in homes else leaf for at, leaf in enumerate(leaves)]
        return cls(Store(treedef, constants, homes, root, collections, forward, paired), variables)

    def native(self, path: tuple[str, ...] = ()) -> object:
        tree = self.tree(path)
        return parted(tree) if self.store.paired and not path else tree

    def tree(self, path: tuple[str, ...] = ()) -> Any:
        """The user's own structure, with the present arrays."""
        store = self.store
        leaves = list(store.constants)
        for position, home in store.homes.items():
            leaves[position] = get_raw(self.variables[home])
        for _, node in store.nodes():
            if node.pinned and node.inference is not None:
                leaves[node.inference] = True
        whole = store.treedef.unflatten(leaves)
        if not path:
            return whole
        node = store.node(path)
        if not node.routes:  # a level that only dots in the keys made
            values = {name: leaves[position] for name, position in node.values.items()}
            return values | {name: self.tree((*path, name)) for name in node.children}
        if not store.collections:
            return follow(whole, node.routes[0])
        names = [name for name, _ in one_level(whole) or ()]
        return {names[route[0]]: follow(whole, route) for route in node.routes}

    def take(self, tree: object, check: Callable[[int, jax.Array], jax.Array]) -> None:
        """Adopt the arrays of a new version of the tree, or on an error none.

        `check` gets each array with its position among the leaves, and gives the one to keep.
        """
        store = self.store
        leaves, treedef = jax.tree.flatten(joined(tree))
        if treedef != store.treedef:
            raise EngineError(
                "set_native takes a tree with the structure of block.native, and this one has "
                "another. Join a partition first with unifreeze_jax.combine, or wrap the new tree."
            )
        for position, home in store.homes.items():
            if getattr(leaves[position], "shape", None) != get_raw(self.variables[home]).shape:
                raise EngineError("An array of the new tree has another shape. Wrap it anew.")
        # Of tied arrays, the first wins.
        arrays = {home: check(at, leaves[at]) for at, home in reversed(store.homes.items())}
        for home, array in arrays.items():
            set_raw(self.variables[home], array)
        flags = {node.inference for _, node in store.nodes() if node.pinned}
        for position, leaf in enumerate(leaves):
            if position not in store.homes and position not in flags:
                store.constants[position] = leaf

    def __call__(self, *inputs: object, **named: object) -> object:
        return _calls.call(self, inputs, named)
