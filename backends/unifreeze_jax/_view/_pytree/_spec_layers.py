"""Layers from specs as members of an Equinox model: immutable pytrees that take one example."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.tree_util import GetAttrKey

from unifreeze import EngineError
from unifreeze.backend import Children, LowRank, Wiring, input_names
from unifreeze.backend._low_rank import update_of
from unifreeze_jax._arrays import is_array
from unifreeze_jax._layout import bridged
from unifreeze_jax._ops import JaxOps
from unifreeze_jax._random import drawing_from_given, watching_draws
from unifreeze_jax._view._pins import Args, Kwargs


@dataclass(frozen=True)
class Plan:
    """All of a spec layer but its members: a group's wiring, or the graph of an NNX layer."""

    label: str
    kind: str | None
    wiring: Wiring | None = None
    graphdef: nnx.GraphDef | None = None
    axes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # where that layer has its own layout
    bridge: str | None = None  # the 16-bit type of the model around a group


@jax.tree_util.register_pytree_with_keys_class
class SpecLayer:
    """A layer from a spec, as a pytree. Its members are attributes, so its paths are the spec's."""

    def __init__(self, plan: Plan, members: dict[str, Any]) -> None:
        self.plan = plan
        self._members = members

    def __getattr__(self, name: str) -> Any:
        """A LoRA group stands in for its base layer, since models read their layers' attributes."""
        members = vars(self).get("_members", {})
        if name in members:
            return members[name]
        if name.startswith("_") or not members or not isinstance(self.plan.wiring, LowRank):
            raise AttributeError(name)
        own = getattr(members["base_layer"], name)
        return self._updated(own, self.plan.wiring.scale) if name == "weight" else own

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("plan", "_members"):
            raise EngineError(
                f'A layer of an Equinox model is immutable, so "{name}" cannot be set. '
                "Call block[path].assign(array), or equinox.tree_at."
            )
        super().__setattr__(name, value)

    def _updated(self, weight: jax.Array, scale: float) -> jax.Array:
        down, up = self.lora_A.weight, self.lora_B.weight
        if not all(map(is_array, (weight, down, up))):  # as in the tree that `tree_at` asks
            raise EngineError(
                "The weight of a layer with LoRA is computed at each read, and is no leaf of the "
                "tree. Name layer.base_layer.weight instead."
            )
        if not scale:
            return weight
        update = update_of(down, up, scale, self.lora_A.plan.kind == "embedding")
        return (weight + update).astype(weight.dtype)

    def __call__(self, *inputs: object, key: jax.Array | None = None, **named: object) -> object:
        inputs, named = jax.tree.map(lambda x: jax.numpy.asarray(x)[None], (inputs, named))
        with drawing_from_given(key):
            return jax.tree.map(lambda y: y[0], self._batched(key, inputs, named))

    def _batched(self, key: jax.Array | None, inputs: Args, named: Kwargs) -> object:
        """Runs the layer on a batch of one example, since specs compute on batches."""
        plan = self.plan
        if plan.wiring is not None:
            members = _Members(self._members, key)
            with watching_draws(plan.wiring):
                output = plan.wiring.forward(JaxOps(), members, *inputs, **named)
            return bridged(plan.bridge, output, (inputs, named))
        arrays = dict(self._members)
        for name, axes in plan.axes:
            arrays[name] = arrays[name].transpose(np.argsort(axes))
        return nnx.merge(plan.graphdef, arrays)(*inputs, **named)

    def __repr__(self) -> str:
        members = (f"{n}={getattr(m, 'shape', m)!r}" for n, m in self._members.items())
        return f"{self.plan.label}({', '.join(members)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, object]], Hashable]:
        keyed = [(GetAttrKey(name), m) for name, m in self._members.items()]
        return keyed, (self.plan, tuple(self._members))

    @classmethod
    def tree_unflatten(
        cls, static: tuple[Plan, tuple[str, ...]], members: Iterable[object]
    ) -> SpecLayer:
        plan, names = static
        return cls(plan, dict(zip(names, members, strict=True)))


class _Members(Children):
    def __init__(self, members: dict[str, Any], key: jax.Array | None) -> None:
        self._members = members
        self._key = key

    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self._members if name not in self.values())

    def values(self) -> Mapping[str, jax.Array]:
        return {name: member for name, member in self._members.items() if is_array(member)}

    def native(self, name: str) -> object:
        return self._members[name]

    def inside(self, name: str) -> tuple[Wiring | None, Children]:
        child = self._members[name]
        if not isinstance(child, SpecLayer):
            return None, _Members(vars(child), self._key_of(name))
        return child.plan.wiring, _Members(child._members, self._key_of(name))

    def _key_of(self, name: str) -> jax.Array | None:
        key = self._key
        return None if key is None else jax.random.fold_in(key, self.names().index(name))

    def inputs(self, name: str) -> tuple[str, ...]:
        child = self._members[name]
        if not isinstance(child, SpecLayer):
            return tuple(n for n in input_names(type(child).__call__) if n != "key")
        wiring = child.plan.wiring
        return wiring.inputs(_Members(child._members, None)) if wiring else ("input",)

    def call(self, name: str, /, *inputs: object, **named: object) -> Any:
        child = self._members[name]
        key = self._key_of(name)
        if isinstance(child, SpecLayer):
            return child._batched(key, inputs, named)
        keys = {"key": key} if "key" in input_names(type(child).__call__) else {}
        inputs, named = jax.tree.map(lambda x: x[0], (inputs, named))
        return jax.tree.map(lambda y: y[None], child(*inputs, **named, **keys))
