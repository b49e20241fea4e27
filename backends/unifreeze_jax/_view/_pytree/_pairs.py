"""The `(model, state)` pair of Equinox's `make_with_state`.

Inside, the statistics sit where Equinox keeps their initial values: under their layer's path.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard

import jax

from unifreeze import EngineError
from unifreeze_jax._view._pytree._index import is_equinox, is_state_index

if TYPE_CHECKING:
    import equinox


def is_pair(tree: object) -> TypeGuard[tuple[equinox.Module, equinox.nn.State]]:
    state = type(tree[1]) if isinstance(tree, tuple) and len(tree) == 2 else object
    return state.__name__ == "State" and is_equinox(state)


def joined(tree: object) -> object:
    """A pair as one module; any other tree as it is."""
    if not is_pair(tree):
        if any(type(i.init).__name__ == "_Sentinel" for i in state_indices(tree)):
            raise EngineError(
                "This Equinox model keeps its statistics in a State, without which they cannot be "
                "frozen. Pass the pair that make_with_state gave: (model, state)."
            )
        return tree
    import equinox

    model, state = tree

    def fill(part: equinox.nn.StateIndex) -> object:
        if not is_state_index(part):
            return part
        return equinox.tree_at(lambda index: index.init, part, state.get(part))

    return jax.tree.map(fill, model, is_leaf=is_state_index)


def parted(model: equinox.Module) -> tuple[equinox.Module, equinox.nn.State]:
    import equinox

    return equinox.nn.delete_init_state(model), equinox.nn.State(model)


def state_indices(tree: object) -> list[equinox.nn.StateIndex]:
    return [part for part in jax.tree.leaves(tree, is_state_index) if is_state_index(part)]
