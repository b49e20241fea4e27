"""The nodes of an immutable pytree as layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze import EngineError, FreezeViolation
from unifreeze.backend import Layer, Notes, Resolved
from unifreeze_jax._arrays import watch_forms
from unifreeze_jax._view._pins import by_rows
from unifreeze_jax._view._pytree._calls import declared_inputs
from unifreeze_jax._view._pytree._index import is_equinox
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._pytree._replace import replace_layer
from unifreeze_jax._view._units import Units, equinox_units, tree_units
from unifreeze_jax._view._values import JaxValue


class TreeValue(JaxValue):
    @property
    def native(self) -> Any:
        return self.get()


class TreeLayer(Layer):
    def __init__(self, model: TreeModel, path: tuple[str, ...]) -> None:
        self.model = model
        self.path = path
        self._node = model.store.node(path)
        self.ordered = self._node.ordered

    def module(self) -> TreeModel:
        model = self.model
        return (
            model if self.path == model.at else TreeModel(model.store, model.variables, self.path)
        )

    @property
    def native(self) -> Any:
        return self.model.native(self.path)

    @property
    def identity(self) -> Hashable:
        return id(self._node)

    @property
    def layer_class(self) -> type:
        return self._node.cls

    @property
    def type_name(self) -> str:
        forward = self.model.store.forward
        linen_root = not self.path and hasattr(forward, "apply")
        return self._node.label or (type(forward) if linen_root else self._node.cls).__name__

    @property
    def kind(self) -> str | None:
        return self._node.kind

    @property
    def inputs(self) -> tuple[str, ...]:
        return declared_inputs(self.module())

    @property
    def notes(self) -> Notes:
        return self._node.notes

    def keep(self, notes: Notes) -> None:
        self._node.notes = notes

    def children(self) -> Mapping[str, Layer]:
        return {name: TreeLayer(self.model, (*self.path, name)) for name in self._node.children}

    def child(self, name: str) -> Layer | None:
        return TreeLayer(self.model, (*self.path, name)) if name in self._node.children else None

    def values(self) -> Mapping[str, JaxValue]:
        variables, homes = self.model.variables, self.model.store.homes
        places = self._node.values.items()
        values = {name: TreeValue(variables[homes[at]], self._pin) for name, at in places}
        linen_norm = bool(self.model.store.collections) and values.keys() >= {"mean", "var"}
        for name, value in values.items():
            value.splits, value.find_units = linen_norm, partial(self._units, name)
        return values

    def _pin(self, state: Resolved) -> None:
        self._node.pinned, self._node.free_rows = not state.free, state.rows

    def _units(self, name: str, ndim: int) -> Units:
        if is_equinox(self._node.cls):
            return equinox_units(self.model.tree(self.path), self.kind, name, ndim)
        shapes = {key: value.shape or () for key, value in self.values().items()}
        return tree_units("".join(self.path[-1:]), name, shapes)

    def replace(self, name: str, layer: Layer) -> None:
        if not is_equinox(self.model.store.root.cls):
            raise EngineError(
                "Linen variables and bare pytrees hold arrays, not layers, so none can be "
                "replaced. Change the model's code and wrap it again, or put a head after it "
                "with uf.nn.Sequential(base=block, head=...)."
            )
        replace_layer(self.model, (*self.path, name), layer)

    def set_native(self, native: Any) -> None:
        if self.path:
            raise EngineError(
                "set_native takes the whole tree. Call it on the block that wrap gave."
            )
        frozen: dict[int, tuple[str, JaxValue, Resolved]] = {}
        for path, node in self.model.store.nodes():
            layer = TreeLayer(self.model, path)
            for name, value in layer.values().items():
                if (state := layer._noted_state(name, value)) != Resolved(True):
                    frozen[node.values[name]] = ".".join((*path, name)), value, state
        self.model.take(native, lambda at, new: _unmoved(*frozen[at], new) if at in frozen else new)

    @property
    def _holder(self) -> object:
        return self._node

    def _unwrap(self) -> None:
        self.keep(Notes())
        self._pin(Resolved(True))

    def watch(self) -> Callable[[], bool]:
        return watch_forms(self.model.variables)

    def __reduce__(self) -> tuple[Any, ...]:
        # NNX ignores deepcopy's memo, and would part this node from the copy of its store.
        return TreeLayer, (self.model, self.path)


def _unmoved(path: str, value: JaxValue, state: Resolved, new: Any) -> Any:
    """The array to keep of a frozen value, which may have been cast or moved to other devices."""
    old = value.get()
    if new is old or (isinstance(old, jax.Array) and old.is_deleted()):  # a step was given it
        return new
    held = jax.device_put(old.astype(new.dtype), getattr(new, "sharding", None))
    if state.rows is not None:
        held = by_rows(state.rows, new, held, value.stored_axis(state.axis))
    if not jnp.array_equal(held, new, equal_nan=True):
        what = "is frozen" if state.rows is None else "has frozen rows"
        raise FreezeViolation(
            f'"{path}" {what}, and the new tree holds other numbers there, so it was not taken. '
            "Update with unifreeze_jax.masked or partition, made after the last freeze. To change "
            "it on purpose, call set_native inside block.temporarily(uf.Policy().unfreeze())."
        )
    return held  # XLA takes subnormal numbers for zero, and an update of -0.0 has flushed them
