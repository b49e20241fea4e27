"""Which value an array of the user's belongs to, by its place in their tree."""

from collections.abc import Sequence

import jax
from jax.tree_util import KeyPath

from unifreeze.backend import Item
from unifreeze_jax._view._pytree._index import path_endings
from unifreeze_jax._view._values import jax_value


class Owners:
    """Gradients, updated values and optimizer state lie in trees that repeat the model's paths."""

    def __init__(self, items: Sequence[Item]) -> None:
        # Linen's "params" are usually trained without their collection around them.
        paths = ((path, item) for item in items for path in (item.path, *item.aliases))
        self._by_path = {path.removeprefix("params."): item for path, item in paths}

    def of(self, tree: object) -> list[tuple[jax.Array, Item | None]]:
        """The arrays of a tree, each with the value whose path its own ends in."""
        leaves = jax.tree.leaves_with_path(tree)
        return [(a, self._find(keys, a)) for keys, a in leaves if isinstance(a, jax.Array)]

    def _find(self, keys: KeyPath, array: jax.Array) -> Item | None:
        for item in map(self._by_path.get, path_endings(keys)):
            if item and array.shape in _shapes_of(item):
                return item
        return None


def _shapes_of(item: Item) -> set[tuple[int, ...]]:
    """The shapes of a value and of its trainable rows."""
    value = jax_value(item.value)
    whole = value.get().shape
    rows = list(whole)
    if item.state.rows:
        rows[value.stored_axis(item.state.axis)] = len(item.state.rows)
    return {whole, tuple(rows)}
