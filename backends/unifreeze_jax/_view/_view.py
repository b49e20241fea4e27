"""NNX modules as layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import isfunction, ismodule
from typing import Any

import numpy as np
from flax import nnx
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Layer, Notes, Value, input_names
from unifreeze_jax._arrays import get_raw, is_array, watch_forms
from unifreeze_jax._view import _pins
from unifreeze_jax._view._kinds import kind_of, nnx_units
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._pytree._view import TreeLayer
from unifreeze_jax._view._stacked import nnx_stacked
from unifreeze_jax._view._values import BareValue, JaxValue, NnxRest

KEPT = "_unifreeze"
_NO_NOTES = Notes()

_Table = dict[Hashable, object] | list[object]  # an object's attributes, or a container of settings


@dataclass(frozen=True)
class _Kept:
    """The notes of a module and of its lists and dicts, as a static attribute of it.

    It is immutable and compares by value, because NNX shares static attributes between clones
    and writes them back from its caches. Variable metadata would break optimizer states instead.
    """

    notes: Mapping[tuple[Hashable, ...], Notes] = field(hash=False)


def view_module(module: nnx.Module) -> Layer:
    return TreeLayer(module, module.at) if isinstance(module, TreeModel) else NnxLayer(module)


def module_of(layer: Layer) -> nnx.Module:
    """The NNX module that computes a layer of either sort."""
    module = layer.module() if isinstance(layer, TreeLayer) else layer.native
    if not isinstance(module, nnx.Module):
        raise EngineError(f"A {layer.type_name} cannot run alone. Use the module that holds it.")
    return module


def modules_in(root: object) -> list[nnx.Pytree]:
    """Every module and random stream below a root, once."""
    seen: dict[int, object] = {}
    stack = [root]
    while stack:
        node = stack.pop()
        if id(node) not in seen and isinstance(node, nnx.Pytree | list | tuple | dict):
            seen[id(node)] = node
            stack.extend(member for _, member in _members(node))
    return [node for node in seen.values() if isinstance(node, nnx.Pytree)]


class NnxLayer(Layer):
    """A module, or with `keys` a plain list, dict or function inside one."""

    def __init__(self, owner: nnx.Module, keys: tuple[Hashable, ...] = ()) -> None:
        self._owner = owner
        self._keys = keys
        self._wiring = None if keys else vars(owner).get("_wiring")
        self.sequential = bool(self._wiring and self._wiring.sequential)

    @property
    def native(self) -> Any:
        node = self._owner
        for key in self._keys:
            node = _table(node)[key]
        return node

    @property
    def identity(self) -> Hashable:
        return id(self._owner), self._keys

    @property
    def type_name(self) -> str:
        node = self.native
        plain_name = getattr(node, "__name__", None) if self._keys else None
        return self._wiring.label if self._wiring else plain_name or type(node).__name__

    @property
    def kind(self) -> str | None:
        return kind_of(self.layer_class)

    @property
    def inputs(self) -> tuple[str, ...]:
        call = _pins.vars_of(_pins.unpinned_class(self.native)).get("__call__")
        return input_names(call) if isfunction(call) else ()

    @property
    def notes(self) -> Notes:
        kept = vars(self._owner).get(KEPT)
        if kept and self._keys in kept.notes:
            return kept.notes[self._keys]
        return self.transient.get(self._keys, _NO_NOTES)

    def keep(self, notes: Notes) -> None:
        attributes = vars(self._owner)
        kept = dict(attributes[KEPT].notes) if KEPT in attributes else {}
        if notes._plain:
            kept.pop(self._keys, None)
            self.transient[self._keys] = notes
        else:
            kept[self._keys] = notes
        if kept:
            attributes[KEPT] = _Kept(kept)
        else:
            attributes.pop(KEPT, None)

    @property
    def holder(self) -> object:
        return self._owner

    def unwrap(self) -> None:
        self.keep(_NO_NOTES)
        _pins.unpin(self._owner)

    def children(self) -> Mapping[str, Layer]:
        found = ((key, self._layer(key, member)) for key, member in _members(self.native))
        return {_name(key): layer for key, layer in found if layer is not None}

    def child(self, name: str) -> Layer | None:
        table = _table(self.native)
        if isinstance(table, dict) and name in table:
            return self._layer(name, table[name])
        return self.children().get(name)

    def values(self) -> Mapping[str, JaxValue]:
        node = self.native
        values = {}
        for key, member in _members(node):
            if _is_value(member):
                values[_name(key)] = JaxValue(
                    member,
                    pin=partial(_pins.pin, self._owner),
                    splits=not self._keys and _pins.can_split(node),
                    find_units=None if self._keys else partial(nnx_units, node, self.kind, key),
                    reported_dtype=getattr(type(node), "reported_dtypes", {}).get(key),
                )
            elif is_array(member) and not isinstance(node, tuple):
                values[_name(key)] = BareValue(_table(node), key)
        return values

    def stacked_along(self, axis: int) -> bool | None:
        return nnx_stacked(self.native, axis)

    def rest(self) -> Value | None:
        members = _members(self.native)
        others = {_name(k): m for k, m in members if _is_kept(m) and not is_array(get_raw(m))}
        return NnxRest(self.native, others) if others else None

    def replace(self, name: str, layer: Layer) -> None:
        node = self.native
        new = module_of(layer)
        if isinstance(node, tuple):
            raise EngineError(f'"{name}" is held in a tuple, which cannot change. Use nnx.List.')
        flags = [getattr(m, "deterministic", None) for m in modules_in(self._owner)]
        if True in flags and False not in flags:
            new.eval()
        key = next(key for key, _ in _members(node) if _name(key) == name)
        if isinstance(node, nnx.List):
            node[int(key)] = nnx.data(new)
        elif isinstance(node, nnx.Module):
            setattr(node, key, nnx.data(new))
        else:
            node[key] = new

    def watch(self) -> Callable[[], bool]:
        tables = [vars(module) for module in modules_in(self.native)]
        count = len(tables)
        tables += [nested for table in tables for nested in settings_in(table)]
        seen = [table.copy() for table in tables]
        written = [(array, array.tobytes()) for array in arrays_among(tables[count:])]
        same_forms = watch_forms(member for table in tables[:count] for member in table.values())

        def unchanged() -> bool:
            try:
                same = tables == seen and all(a.tobytes() == old for a, old in written)
                return same and same_forms()
            except (ValueError, TypeError):  # a new array, which has no truth value
                return False

        return unchanged

    def _layer(self, key: Hashable, member: object) -> Layer | None:
        if isinstance(member, nnx.Module):
            return view_module(member)
        # A function in a list of layers counts, so that positions mean what they do in NNX.
        listed = callable(member) and isinstance(self.native, nnx.List | list | tuple)
        if _holds_parts(member) or (listed and not isinstance(member, nnx.Variable)):
            return NnxLayer(self._owner, (*self._keys, key))
        return None


def settings_in(table: _Table, depth: int = 3) -> Iterator[_Table]:
    """The lists, dicts and attributes of plain objects, such as a config, among some attributes."""
    if not depth:
        return
    for held in table.values() if isinstance(table, dict) else table:
        if type(held) in (dict, list) or _is_plain_object(held):
            nested: Any = getattr(held, "__dict__", held)
            yield nested
            yield from settings_in(nested, depth - 1)


def _is_plain_object(held: object) -> bool:
    if not hasattr(held, "__dict__") or callable(held) or ismodule(held):
        return False
    ours = type(held).__module__.startswith(("flax", "jax", "unifreeze"))
    return not ours and not isinstance(held, nnx.Pytree | nnx.Variable)


def arrays_among(tables: Iterable[_Table]) -> list[NDArray[np.generic]]:
    held = (each for t in tables for each in (t.values() if isinstance(t, dict) else t))
    return [each for each in held if isinstance(each, np.ndarray) and each.dtype != object]


def _table(node: object) -> Any:
    return vars(node) if isinstance(node, nnx.Pytree) else node


def _members(node: object) -> Iterator[tuple[Any, object]]:
    if isinstance(node, list | tuple):
        yield from enumerate(node)
    elif isinstance(node, dict):
        yield from node.items()
    elif isinstance(node, nnx.List):
        numbered = ((key, member) for key, member in vars(node).items() if str(key).isdigit())
        yield from sorted(numbered, key=lambda pair: int(pair[0]))
    elif isinstance(node, nnx.Pytree):
        attributes = vars(node)
        # Copying a module sorts its attributes, but not NNX's own list of them.
        for key in dict.fromkeys([*attributes.get("_pytree__nodes", ()), *attributes]):
            if key in attributes and not str(key).startswith("_pytree__"):
                yield key, attributes[key]


def _name(key: object) -> str:
    return str(key).replace(".", "_")


def _is_kept(member: object) -> bool:
    """Whether it is a Variable that belongs in a checkpoint."""
    passing = isinstance(member, nnx.RngState | nnx.Intermediate | nnx.Cache | _pins.RowNumbers)
    return isinstance(member, nnx.Variable) and not passing


def _is_value(member: object) -> bool:
    return _is_kept(member) and is_array(get_raw(member))


def _holds_parts(member: object) -> bool:
    return isinstance(member, list | tuple | dict) and any(
        isinstance(part, nnx.Module) or _is_value(part) or _holds_parts(part)
        for _, part in _members(member)
    )
