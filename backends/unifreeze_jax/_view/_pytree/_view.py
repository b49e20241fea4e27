"""The nodes of an immutable pytree as layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial

import jax
import jax.numpy as jnp

from unifreeze import EngineError, FreezeViolation
from unifreeze.backend import Layer, Notes, Resolved
from unifreeze_jax._arrays import watch_forms
from unifreeze_jax._view._kinds import Units, equinox_units, tree_units
from unifreeze_jax._view._pins import by_rows
from unifreeze_jax._view._pytree._calls import declared_inputs
from unifreeze_jax._view._pytree._index import is_equinox
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._pytree._replace import replace_layer
from unifreeze_jax._view._stacked import equinox_stacked, tree_stacked
from unifreeze_jax._view._values import JaxValue


class TreeValue(JaxValue):
    @property
    def native(self) -> jax.Array:
        return self.get()


class TreeLayer(Layer):
    def __init__(self, model: TreeModel, path: tuple[str, ...]) -> None:
        self.model = model
        self.path = path
        self._node = model.store.node(path)
        self.ordered = self._node.ordered

    def module(self) -> TreeModel:
        if self.path == self.model.at:
            return self.model
        return TreeModel(self.model.store, self.model.variables, self.path)

    @property
    def native(self) -> object:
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
        store = self.model.store
        linen_norm = bool(store.collections) and self._node.values.keys() >= {"mean", "var"}
        values = {}
        for name, position in self._node.values.items():
            variable = self.model.variables[store.homes[position]]
            values[name] = TreeValue(variable, self._pin, linen_norm, partial(self._units, name))
        return values

    def stacked_along(self, axis: int) -> bool | None:
        if self._node.layers_axis is not None:
            return self._node.layers_axis == axis
        shapes = {key: value.shape or () for key, value in self.values().items()}
        if is_equinox(self._node.cls):
            return equinox_stacked(self.kind, shapes, partial(self.model.tree, self.path), axis)
        return tree_stacked("".join(self.path[-1:]), shapes, axis)

    def _pin(self, state: Resolved) -> None:
        self._node.pinned = not state.free
        self._node.free_rows = state.rows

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

    def set_native(self, native: object) -> None:
        if self.path:
            raise EngineError(
                "set_native takes the whole tree. Call it on the block that wrap gave."
            )
        frozen: dict[int, tuple[str, JaxValue, Resolved]] = {}
        for path, node in self.model.store.nodes():
            layer = TreeLayer(self.model, path)
            for name, value in layer.values().items():
                state = layer.noted_state(name, value)
                if state != Resolved(True):
                    frozen[node.values[name]] = ".".join((*path, name)), value, state
        self.model.take(native, lambda at, new: _unmoved(*frozen[at], new) if at in frozen else new)

    @property
    def holder(self) -> object:
        return self._node

    def unwrap(self) -> None:
        self.keep(Notes())
        self._pin(Resolved(True))

    def watch(self) -> Callable[[], bool]:
        return watch_forms(self.model.variables)

    def __reduce__(self) -> tuple[object, ...]:
        # NNX ignores deepcopy's memo, and would part this node from the copy of its store.
        return TreeLayer, (self.model, self.path)


def _unmoved(path: str, value: JaxValue, state: Resolved, new: jax.Array) -> jax.Array:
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
