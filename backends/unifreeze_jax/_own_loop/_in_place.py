"""The NNX objects that a step under `nnx.jit` is given, and updates in place."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import is_

import jax
from flax import nnx
from jax.tree_util import KeyPath

from unifreeze_jax._arrays import get_raw, set_raw

_Table = dict[object, object] | list[object]


class InPlace:
    """The state of some NNX objects as a flat list of leaves.

    Splitting and updating a model takes longer than a cached step. So this is kept for as long as
    the objects hold the same members, and reads and writes their Variables directly.

    Attributes:
        structure: Equal for objects that `nnx.jit` would not trace again.
    """

    def __init__(self, nodes: list[object]) -> None:
        self._nodes = nodes
        self._graphdef, state = nnx.split(nodes)
        self._leaves, self._treedef = jax.tree.flatten(state)
        self.structure = self._graphdef, self._treedef
        self._variables = _variables_behind(nodes, state, self._leaves)
        if self._variables is not None:
            self._leaves = []
            self._tables = _tables_in(nodes)
            self._members = _members_of(self._tables)
            self._metadata = [dict(variable.get_metadata()) for variable in self._variables]

    def still_serves(self, nodes: Sequence[object]) -> bool:
        """Whether these are the same objects, in which at most the Variables' arrays changed."""
        if self._variables is None or not _identical(nodes, self._nodes):
            return False
        return (
            _identical(_members_of(self._tables), self._members)
            and [variable.get_metadata() for variable in self._variables] == self._metadata
            and jax.tree_util.all_leaves(self.leaves())
        )

    def leaves(self) -> list[object]:
        return self._leaves if self._variables is None else list(map(get_raw, self._variables))

    def paths(self) -> list[KeyPath]:
        state = self._treedef.unflatten(self.leaves())
        return [keys for keys, _ in jax.tree.leaves_with_path(state)]

    def update(self, leaves: Sequence[object]) -> None:
        if self._variables is None:
            nnx.update(self._nodes, self._treedef.unflatten(leaves))
            return
        for variable, leaf in zip(self._variables, leaves, strict=True):
            set_raw(variable, leaf)

    def copies(self, leaves: Sequence[object]) -> list[object]:
        """New objects of the same structure, which hold these leaves."""
        return nnx.merge(self._graphdef, self._treedef.unflatten(leaves))

    def leaves_of(self, copies: list[object]) -> list[object] | None:
        """The leaves of some copies, or None if their structure has changed."""
        graphdef, state = nnx.split(copies)
        leaves, treedef = jax.tree.flatten(state)
        return leaves if (graphdef, treedef) == self.structure else None


def is_node(part: object) -> bool:
    return isinstance(part, nnx.Pytree | nnx.Variable)


def _variables_behind(
    nodes: list[object], state: nnx.State, leaves: Sequence[object]
) -> list[nnx.Variable] | None:
    """The Variable that holds each leaf, or None if some leaf has none to itself."""
    by_path = dict(nnx.iter_graph(nodes))
    holders = [by_path.get(path) for path, _ in nnx.to_flat_state(state)]
    variables = [holder for holder in holders if isinstance(holder, nnx.Variable)]
    holds_all = len(variables) == len(holders) and _identical(list(map(get_raw, variables)), leaves)
    return variables if holds_all else None


def _tables_in(root: object) -> list[_Table]:
    """All the lists, dicts and attributes below a root in which a member could be replaced."""
    tables: list[_Table] = []
    seen: set[int] = set()
    waiting = [root]
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, nnx.Variable):
            continue
        seen.add(id(part))
        if isinstance(part, dict | list):
            tables.append(part)
            waiting += _members_of([part])
        elif isinstance(part, tuple):
            waiting += part
        elif _has_attributes_to_watch(part):
            waiting.append(vars(part))
    return tables


def _has_attributes_to_watch(part: object) -> bool:
    if isinstance(part, type) or not hasattr(part, "__dict__"):
        return False
    is_container = isinstance(part, nnx.Pytree | Mapping) or dataclasses.is_dataclass(part)
    return is_container or not jax.tree_util.all_leaves([part])


def _members_of(tables: Iterable[_Table]) -> list[object]:
    """The items of lists, and the keys and values of dicts, with each table as a separator."""
    parts = ((t, *t, *t.values()) if isinstance(t, dict) else (t, *t) for t in tables)
    return list(chain.from_iterable(parts))


def _identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))
