"""Calling a pytree model: through its Linen module, as an Equinox module, or by a function."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import jax
from flax import linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from unifreeze import EngineError
from unifreeze.backend import input_names
from unifreeze_jax._arrays import set_raw
from unifreeze_jax._view._pins import IS_FREE, Args, Kwargs, pinning, row_flags
from unifreeze_jax._view._pytree._index import is_equinox, is_state_index, parted, state_indices

if TYPE_CHECKING:
    import equinox

# The arguments by which models are told their mode, with the value that each has in training.
_MODES = {"train": True, "training": True, "is_training": True, "deterministic": False}
_MODES |= {"use_running_average": False}


class CalledModel(Protocol):
    """What a call needs of a `TreeModel`."""

    store: Any
    variables: list[nnx.Variable]
    at: tuple[str, ...]
    deterministic: bool
    rngs: nnx.Rngs

    def tree(self, path: tuple[str, ...] = ()) -> Any: ...


def declared_inputs(model: CalledModel) -> tuple[str, ...]:
    forward = None if model.at else model.store.forward
    if isinstance(forward, linen.Module):
        return input_names(type(forward).__call__)
    if forward is not None:
        return tuple(inspect.signature(forward).parameters)[1:]
    cls = model.store.node(model.at).cls
    return input_names(cls.__call__) if is_equinox(cls) else ()


def call(model: CalledModel, inputs: Args, named: Kwargs) -> object:
    forward = None if model.at else model.store.forward
    open_names = declared_inputs(model)[len(inputs) :]
    modes = {n: on != model.deterministic for n, on in _MODES.items() if n in open_names}
    if isinstance(forward, linen.Module):
        return _call_linen(model, forward, inputs, modes | named)
    tree = model.tree(model.at)
    if is_equinox(type(tree)):
        tree = _equinox_in_mode(model, tree)
        if forward is None:
            return _call_equinox(model, tree, inputs, named, open_names)
    if forward is None:
        raise EngineError(
            "Only its own code can run a pytree, and only the whole of it. Call "
            "uf.wrap(tree, forward=...) with a Linen module or a function (tree, *inputs)."
        )
    keys = {"key": model.rngs()} if "key" in open_names else {}
    tree = parted(tree) if model.store.paired else _with_flags(model, tree)
    with pinning(_pins(model), model.deterministic):
        return forward(tree, *inputs, **modes | keys | named)


def _pins(model: CalledModel) -> dict[tuple[str, ...], tuple[int, ...] | None]:
    return {path: n.free_rows for path, n in model.store.nodes() if n.pinned or n.free_rows}


def _with_flags(model: CalledModel, variables: Any) -> Any:
    """Linen's variables, in which a stack of norms is told which of them are free."""
    split = {("batch_stats", *path): rows for path, rows in _pins(model).items() if rows}
    flat = flatten_dict(variables, keep_empty_nodes=True) if split else {}
    flags = {}
    for path, rows in split.items():
        for mean in jax.tree.leaves(flat.get((*path, "mean"))):  # which may be in a box
            if mean.ndim == 2:
                flags[(*path, IS_FREE)] = row_flags(rows, len(mean))
    return unflatten_dict(flat | flags) if flags else variables


def _without_flags(collections: Any) -> Any:
    flat = flatten_dict(collections, keep_empty_nodes=True)
    return unflatten_dict({path: leaf for path, leaf in flat.items() if path[-1] != IS_FREE})


def _call_linen(model: CalledModel, module: linen.Module, inputs: Args, named: Kwargs) -> object:
    store = model.store
    tree = model.tree()
    variables = _with_flags(model, tree) if store.collections else {"params": tree}
    moving = [name for name in store.collections if name != "params"]
    mutable = [] if model.deterministic else moving
    # Linen falls back on the "params" stream for any name that it is not given.
    rngs = {"params": model.rngs(), "dropout": model.rngs()}
    with pinning(_pins(model), model.deterministic):
        output, updates = module.apply(variables, *inputs, **named, rngs=rngs, mutable=mutable)
    if updates:
        updates = _without_flags(updates)
        merged = {**tree, **{name: updates.get(name, tree[name]) for name in mutable}}
        _keep_moved(model, jax.tree.leaves(merged))
    return output


def _equinox_in_mode(model: CalledModel, tree: equinox.Module) -> equinox.Module:
    import equinox

    def flags(part: equinox.Module) -> list[bool]:
        return [reach(part, path[len(model.at) :]).inference for path in pinned]

    nodes = dict(model.store.nodes())
    inside = (path for path in _pins(model) if path[: len(model.at)] == model.at)
    pinned = [path for path in inside if nodes[path].inference is not None]
    tree = equinox.nn.inference_mode(tree, model.deterministic)
    return equinox.tree_at(flags, tree, [True] * len(pinned)) if pinned else tree


def _call_equinox(
    model: CalledModel, tree: equinox.Module, inputs: Args, named: Kwargs, open_names: Sequence[str]
) -> object:
    """Maps an Equinox module, which takes one example, over the batch."""
    import equinox

    stateful = "state" in open_names and bool(state_indices(tree))
    state = {"state": equinox.nn.State(tree)} if stateful else {}
    size = len(jax.tree.leaves((inputs, named))[0])
    keys = {"key": jax.random.split(model.rngs(), size)} if "key" in open_names else {}

    def one(inputs: Args, named: Kwargs) -> object:
        return tree(*inputs, **named, **state)

    axes = [part.axis_name for part in jax.tree.leaves(tree, _has_axis) if _has_axis(part)]
    out_axes = (0, None) if stateful else 0
    batched = jax.vmap(one, out_axes=out_axes, axis_name=next(iter(axes), None))
    output = batched(inputs, keys | named)
    if not stateful:
        return output
    output, moved = output
    # The statistics live where Equinox keeps their initial values.
    inside = {index.marker for index in state_indices(tree)}
    parts = [
        moved.get(part) if is_state_index(part) and part.marker in inside else part
        for part in jax.tree.leaves(model.tree(), is_state_index)
    ]
    _keep_moved(model, jax.tree.leaves(parts))
    return output


def _has_axis(part: object) -> bool:
    return hasattr(part, "axis_name")


def reach(part: object, path: tuple[str, ...]) -> Any:
    for name in path:
        if isinstance(part, list | tuple):
            part = part[int(name)]
        else:
            part = part[name] if isinstance(part, dict) else getattr(part, name)
    return part


def _keep_moved(model: CalledModel, leaves: list[object]) -> None:
    for position, home in model.store.homes.items():
        if not isinstance(model.variables[home], nnx.Param):
            set_raw(model.variables[home], leaves[position])
