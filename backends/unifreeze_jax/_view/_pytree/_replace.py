"""`replace` on an Equinox model: a new tree in the old store, so that other views stay live."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from unifreeze import EngineError, nn
from unifreeze.backend import Layer, Wiring
from unifreeze_jax._arrays import get_raw
from unifreeze_jax._layout import BRIDGE
from unifreeze_jax._view._pytree._index import TreeNode, is_equinox, one_level, with_member
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._pytree._pairs import state_indices
from unifreeze_jax._view._pytree._spec_layers import Plan, SpecLayer


def replace_layer(model: TreeModel, path: tuple[str, ...], layer: Layer) -> None:
    store, part = model.store, _as_tree(layer)
    if state_indices(part) and not state_indices(model.tree(path)):
        raise EngineError(
            f'The model passes no state to "{".".join(path)}", so a layer with statistics cannot '
            "stand there. Change the model itself and wrap it again."
        )
    old, old_arrays = store.node(path), _arrays(model)
    leaves = list(store.constants)  # not the model's tree, in which pins override flags
    for position, array in old_arrays.items():
        leaves[position] = array
    tree = _swapped(store.treedef.unflatten(leaves), old.routes[0], part)
    fresh = TreeModel.holding(tree, store.forward)
    _inherit(fresh.store.node(path), layer)
    # What the new layer holds of the old one, as LoRA does, goes on being the same layer.
    leaving = {_contents(node, old_arrays): node for node in _below(old) if node.values}
    new_arrays, successors = _arrays(fresh), {}
    for at, node in fresh.store.nodes():
        if at[: len(path)] != path:
            successors[node] = store.node(at)
        elif kept := leaving.pop(_contents(node, new_arrays), None):
            successors[node] = kept
            if kept.inference is not None and node.inference is not None:
                fresh.store.constants[node.inference] = store.constants[kept.inference]
    for _, node in list(fresh.store.nodes()):
        heir = successors.get(node, node)
        heir.children = {name: successors.get(n, n) for name, n in node.children.items()}
        heir.values, heir.routes, heir.inference = node.values, node.routes, node.inference
    variables = {id(get_raw(variable)): variable for variable in model.variables}
    model.variables[:] = [variables.get(id(get_raw(v)), v) for v in fresh.variables]
    store.treedef, store.constants = fresh.store.treedef, fresh.store.constants
    store.homes = fresh.store.homes


def rewire_layer(model: TreeModel, path: tuple[str, ...], wiring: Wiring) -> None:
    """Gives a group another wiring, which is part of the tree's structure."""
    store = model.store
    tree = group = store.treedef.unflatten([0] * len(store.constants))
    route = store.node(path).routes[0]
    for position in route:
        group = (one_level(group) or [])[position][1]
    group.plan = replace(group.plan, wiring=wiring)
    store.treedef = jax.tree.structure(tree)


def _arrays(model: TreeModel) -> dict[int, Any]:
    return {at: get_raw(model.variables[home]) for at, home in model.store.homes.items()}


def _contents(node: TreeNode, arrays: dict[int, Any]) -> Any:
    return node.cls, *((name, id(arrays[at])) for name, at in node.values.items())


def _below(node: TreeNode) -> list[TreeNode]:
    return [node, *(below for child in node.children.values() for below in _below(child))]


def _swapped(tree: Any, route: tuple[int, ...], new: Any) -> Any:
    if not route:
        return new
    member = (one_level(tree) or [])[route[0]][1]
    return with_member(tree, route[0], _swapped(member, route[1:], new))


def _inherit(node: TreeNode, layer: Layer) -> None:
    node.notes = layer.notes
    for name, child in layer.children().items():
        _inherit(node.children[name], child)


def _as_tree(layer: Layer) -> Any:
    import equinox

    native, spec = layer.native, layer.notes.spec
    if is_equinox(type(native)):
        return native
    if not isinstance(native, nnx.Module) or spec is None:
        raise EngineError(
            f"An Equinox model cannot hold this {layer.type_name}. "
            "Give an Equinox module or a uf.nn spec."
        )
    if isinstance(spec, nn.Dropout):
        return equinox.nn.Dropout(spec.p)
    values: Any = layer.values()
    parts = {name: _as_tree(child) for name, child in layer.children().items()}
    if state_indices(parts) or any(value.nature == "statistic" for value in values.values()):
        raise EngineError(
            "Equinox passes statistics in a State, which layers from specs do not take. "
            "Use equinox.nn.BatchNorm, and equinox.nn.Sequential around it."
        )
    if (wiring := vars(native).get("_wiring")) is not None:
        if any(value.nature == "buffer" for value in values.values()):
            raise EngineError("Equinox would train a constant Weight. Compute it in forward.")
        bridge, parts = vars(native).get(BRIDGE), {n: v.get() for n, v in values.items()} | parts
        return SpecLayer(Plan(layer.type_name, layer.notes.kind, wiring, bridge=bridge), parts)
    axes = tuple((name, value.axes) for name, value in values.items() if value.axes)
    arrays = {n: v.get().transpose(v.axes) if v.axes else v.get() for n, v in values.items()}
    return SpecLayer(Plan(layer.type_name, layer.kind, None, nnx.graphdef(native), axes), arrays)
