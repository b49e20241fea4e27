"""`replace` on an Equinox model: a new tree in the old store, so that other views stay live."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import jax
from flax import nnx

from unifreeze import EngineError, nn
from unifreeze.backend import Layer, Wiring
from unifreeze_jax._arrays import get_raw
from unifreeze_jax._layout import BRIDGE
from unifreeze_jax._view._pytree._index import (
    TreeNode,
    follow,
    is_equinox,
    state_indices,
    with_member,
)
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._pytree._spec_layers import Plan, SpecLayer
from unifreeze_jax._view._values import jax_value


def replace_layer(model: TreeModel, path: tuple[str, ...], layer: Layer) -> None:
    store = model.store
    part = _as_tree(layer)
    if state_indices(part) and not state_indices(model.tree(path)):
        raise EngineError(
            f'The model passes no state to "{".".join(path)}", so a layer with statistics cannot '
            "stand there. Change the model itself and wrap it again."
        )
    old = store.node(path)
    old_arrays = _arrays(model)
    leaves = list(store.constants)  # not the model's tree, in which pins override flags
    for position, array in old_arrays.items():
        leaves[position] = array
    tree = _swapped(store.treedef.unflatten(leaves), old.routes[0], part)
    fresh = TreeModel.holding(tree, store.forward)
    _inherit(fresh.store.node(path), layer)
    # What the new layer holds of the old one, as LoRA does, goes on being the same layer.
    leaving = {_contents(node, old_arrays): node for node in _below(old) if node.values}
    new_arrays = _arrays(fresh)
    successors = {}
    for at, node in fresh.store.nodes():
        if at[: len(path)] != path:
            successors[node] = store.node(at)
        elif kept := leaving.pop(_contents(node, new_arrays), None):
            successors[node] = kept
            if kept.inference is not None and node.inference is not None:
                fresh.store.constants[node.inference] = store.constants[kept.inference]
    for _, node in list(fresh.store.nodes()):
        staying = successors.get(node, node)
        staying.children = {name: successors.get(n, n) for name, n in node.children.items()}
        staying.values = node.values
        staying.routes = node.routes
        staying.inference = node.inference
    variables = {id(get_raw(variable)): variable for variable in model.variables}
    model.variables[:] = [variables.get(id(get_raw(v)), v) for v in fresh.variables]
    store.treedef = fresh.store.treedef
    store.constants = fresh.store.constants
    store.homes = fresh.store.homes


def rewire_layer(model: TreeModel, path: tuple[str, ...], wiring: Wiring) -> None:
    """Gives a group another wiring, which is part of the tree's structure."""
    store = model.store
    tree = store.treedef.unflatten([0] * len(store.constants))
    group = follow(tree, store.node(path).routes[0])
    group.plan = replace(group.plan, wiring=wiring)
    store.treedef = jax.tree.structure(tree)


def _arrays(model: TreeModel) -> dict[int, jax.Array]:
    return {at: get_raw(model.variables[home]) for at, home in model.store.homes.items()}


def _contents(node: TreeNode, arrays: dict[int, jax.Array]) -> Hashable:
    return node.cls, *((name, id(arrays[at])) for name, at in node.values.items())


def _below(node: TreeNode) -> list[TreeNode]:
    return [node, *(below for child in node.children.values() for below in _below(child))]


def _swapped(tree: object, route: tuple[int, ...], new: object) -> object:
    if not route:
        return new
    member = follow(tree, route[:1])
    return with_member(tree, route[0], _swapped(member, route[1:], new))


def _inherit(node: TreeNode, layer: Layer) -> None:
    node.notes = layer.notes
    for name, child in layer.children().items():
        _inherit(node.children[name], child)


def _as_tree(layer: Layer) -> object:
    import equinox

    native = layer.native
    spec = layer.notes.spec
    if is_equinox(type(native)):
        return native
    if not isinstance(native, nnx.Module) or spec is None:
        raise EngineError(
            f"An Equinox model cannot hold this {layer.type_name}. "
            "Give an Equinox module or a uf.nn spec."
        )
    if isinstance(spec, nn.Dropout):
        return equinox.nn.Dropout(spec.p)
    values = {name: jax_value(value) for name, value in layer.values().items()}
    parts = {name: _as_tree(child) for name, child in layer.children().items()}
    if state_indices(parts) or any(value.nature == "statistic" for value in values.values()):
        raise EngineError(
            "Equinox passes statistics in a State, which layers from specs do not take. "
            "Use equinox.nn.BatchNorm, and equinox.nn.Sequential around it."
        )
    wiring = vars(native).get("_wiring")
    if wiring is not None:
        if any(value.nature == "buffer" for value in values.values()):
            raise EngineError("Equinox would train a constant Weight. Compute it in forward.")
        bridge = vars(native).get(BRIDGE)
        parts = {n: v.get() for n, v in values.items()} | parts
        return SpecLayer(Plan(layer.type_name, layer.notes.kind, wiring, bridge=bridge), parts)
    axes = tuple((name, value.axes) for name, value in values.items() if value.axes)
    arrays = {name: value.in_torch_layout() for name, value in values.items()}
    return SpecLayer(Plan(layer.type_name, layer.kind, None, nnx.graphdef(native), axes), arrays)
