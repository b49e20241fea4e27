"""The layers and values of an immutable pytree: Linen variables, Equinox modules, plain dicts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

import jax

from unifreeze import EngineError
from unifreeze.backend import Nature, Notes
from unifreeze_jax._arrays import is_array
from unifreeze_jax._view._kinds import guess_kind, kind_of
from unifreeze_jax._view._pytree._spec_layers import SpecLayer
from unifreeze_jax._view._stacked import named_axis

if TYPE_CHECKING:
    import equinox

_COLLECTIONS = {"params", "batch_stats", "cache", "constants", "buffers", "intermediates"}
_STATISTICS = {"running_mean", "running_var", "moving_mean", "moving_var", "num_batches_tracked"}


@dataclass(eq=False)
class TreeNode:
    """One layer. Views hold it, so it also holds what is noted about the layer."""

    cls: type = dict
    ordered: bool = False
    kind: str | None = None
    label: str = ""  # the name of a layer that was built from a spec
    children: dict[str, TreeNode] = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)  # positions among the tree's leaves
    routes: list[tuple[int, ...]] = field(default_factory=list)  # one way here for each collection
    inference: int | None = None  # the position of an Equinox layer's own flag
    notes: Notes = field(default_factory=Notes)
    pinned: bool = False
    free_rows: tuple[int, ...] | None = None  # of a norm that is pinned in its other channels
    layers_axis: int | None = None  # where Linen's metadata says that its values are stacked


def is_equinox(cls: type) -> bool:
    return cls is SpecLayer or any(base.__module__.startswith("equinox.") for base in cls.__mro__)


def is_state_index(part: object) -> bool:
    return type(part).__name__ == "StateIndex" and is_equinox(type(part))


def collections_of(tree: object, linen: bool) -> tuple[str, ...]:
    """The names at the top of Linen variables, which paths leave out."""
    if not isinstance(tree, Mapping) or not isinstance(tree.get("params"), Mapping):
        return ()
    return tuple(tree) if linen or tree.keys() <= _COLLECTIONS else ()


def key_name(key: object) -> str:
    return str(next(getattr(key, slot) for slot in ("key", "name", "idx") if hasattr(key, slot)))


def path_endings(keys: Iterable[object]) -> Iterator[str]:
    """The paths of the values that a leaf with these keys may be, the longest first."""
    names = [key_name(key) for key in keys]
    for start in range(len(names)):
        # A Variable, or Linen's metadata, adds one key below the value's own path.
        yield ".".join(names[start:])
        yield ".".join(names[start:-1])


def one_level(node: object) -> list[tuple[str, object]] | None:
    """A node's direct members by name, in the order of flattening, or None for a leaf."""
    pairs = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda part: part is not node)[0]
    if node is not None and len(pairs) == 1 and not pairs[0][0]:
        return None
    return [(key_name(keys[0]), member) for keys, member in pairs]


def follow(part: object, route: Iterable[int]) -> Any:
    """The member at the end of a route of the positions that `one_level` lists."""
    for position in route:
        _, part = (one_level(part) or [])[position]
    return part


def with_member(node: object, position: int, member: object) -> object:
    """A node with another member at one of the positions that `one_level` lists."""
    members, treedef = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
    members[position] = member
    return treedef.unflatten(members)


def index_tree(tree: object, collections: tuple[str, ...]) -> tuple[TreeNode, dict[int, Nature]]:
    """The tree's layers, and the nature of the array at each position."""
    root = TreeNode()
    natures: dict[int, Nature] = {}
    leaves: list[object] = []

    def visit(part: object, names: tuple[str, ...], route: tuple[int, ...], nature: Nature) -> None:
        members = one_level(part)
        if members is None:
            leaves.append(part)
            if is_array(part) and names:
                natures[add_value(names, len(leaves) - 1)] = nature
            elif isinstance(part, bool) and names[-1:] == ("inference",):
                node_at(names[:-1]).inference = len(leaves) - 1
            return
        if is_state_index(part):
            for number, leaf in enumerate(jax.tree.leaves(part)):
                visit(leaf, (*names[:-1], f"{names[-1]}_{number}"), route, "statistic")
            return
        if hasattr(part, "unbox"):  # Linen's metadata around one array
            if (axis := named_axis(getattr(part, "names", None))) is not None:
                node_at(names[:-1]).layers_axis = axis
            visit(members[0][1], names, route, nature)
            return
        if is_equinox(type(part)) or any(map(is_array, jax.tree.leaves(part))):
            node = node_at(names)
            node.cls = type(part)
            node.ordered = isinstance(part, OrderedDict) or not isinstance(part, Mapping)
            node.routes.append(route)
            if isinstance(part, SpecLayer):
                node.kind = part.plan.kind
                node.label = part.plan.label
        for position, (name, member) in enumerate(members):
            if collections and not route:
                kept: Nature = "statistic" if name == "batch_stats" else "buffer"
                visit(member, (), (position,), "learnable" if name == "params" else kept)
            else:
                visit(member, (*names, *name.split(".")), (*route, position), nature)

    def node_at(names: tuple[str, ...]) -> TreeNode:
        node = root
        for name in names:
            if name not in node.children:
                node.children[name] = TreeNode()
            node = node.children[name]
        return node

    def add_value(names: tuple[str, ...], position: int) -> int:
        values = node_at(names[:-1]).values
        name = names[-1]
        while name in values:  # two collections use one name
            name += "_"
        values[name] = position
        return position

    def classify(node: TreeNode, name: str) -> None:
        arrays = {key: leaves[position] for key, position in node.values.items()}
        own_class = is_equinox(node.cls)
        if own_class:
            node.kind = node.kind or kind_of(node.cls)
        else:
            node.kind = guess_kind(name, arrays, set(node.children))
        for key, position in node.values.items():
            moving = key in _STATISTICS or (node.kind == "norm" and key in ("mean", "var"))
            if moving and not own_class:
                natures[position] = "statistic"
        for key, child in node.children.items():
            classify(child, key)

    visit(tree, (), (), "learnable")
    classify(root, "")
    return root, natures


def is_pair(tree: object) -> TypeGuard[tuple[equinox.Module, equinox.nn.State]]:
    state = type(tree[1]) if isinstance(tree, tuple) and len(tree) == 2 else object
    return state.__name__ == "State" and is_equinox(state)


def joined(tree: object) -> object:
    """The `(model, state)` pair of `make_with_state` as one module; any other tree as it is.

    The statistics then sit where Equinox keeps their initial values: under their layer's path.
    """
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
