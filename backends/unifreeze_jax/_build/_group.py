"""A module that runs one of the core's wirings, and the weight that it shows under LoRA."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from unifreeze import EngineError
from unifreeze.backend import Children, LowRank, Wiring, has_kwargs, input_names
from unifreeze.backend._low_rank import update_of
from unifreeze.backend._refusals import refuse_setting, refuse_taken
from unifreeze_jax._arrays import get_raw
from unifreeze_jax._build._layers import Embedding, Linear
from unifreeze_jax._layout import Built, ChannelsLast, channels_last, plain
from unifreeze_jax._ops import JaxOps, LayoutOps
from unifreeze_jax._random import watching_draws
from unifreeze_jax._view._pins import unpinned_class
from unifreeze_jax._view._pytree._calls import declared_inputs
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._values import JaxValue
from unifreeze_jax._view._view import NnxLayer

_OPS = JaxOps()
_LAYOUT_OPS = LayoutOps()
WEIGHTS = "weight", "kernel", "embedding"


class Group(Built):
    _wiring: Any

    def __init__(self, wiring: Wiring, children: Mapping[str, object]) -> None:
        if wiring.custom:
            self.deterministic = False  # which NNX's `train` and `eval` set
        self._wiring = wiring
        self._names = tuple(children)
        for name, child in children.items():
            refuse_taken(self, name, "An NNX module")
            setattr(self, name, nnx.data(child))

    def __call__(self, *inputs: jax.Array, **named: jax.Array) -> jax.Array:
        return plain(self.typed(*inputs, **named))

    def flow(self, *inputs: jax.Array, **named: jax.Array) -> jax.Array:
        ops = _OPS if self._wiring.shaped else _LAYOUT_OPS
        with watching_draws(self._wiring):
            return self._wiring.forward(ops, _Members(self), *inputs, **named)

    def _in_training(self) -> bool:
        return not self.deterministic

    def __getattr__(self, name: str) -> Any:
        """A LoRA group stands in for its base layer, since models read their layers' attributes."""
        if not self._is_the_bases(name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        if name in WEIGHTS and self._wiring.scale:
            return updated_weight(self, name)
        return getattr(self.base_layer, name)

    def __setattr__(self, name: str, value: object) -> None:
        refuse_setting(self, name)
        if isinstance(value, UpdatedWeight):
            raise EngineError(
                "The weight of a layer with LoRA is computed at each read, so it cannot be tied. "
                "Assign layer.base_layer's instead."
            )
        if self._is_the_bases(name):
            setattr(self.base_layer, name, value)
        else:
            super().__setattr__(name, value)

    def _is_the_bases(self, name: str) -> bool:
        """Whether this is a LoRA group, and the attribute belongs to its base layer."""
        own = vars(self)
        if name.startswith("_") or name in own.get("_names", ()):
            return False
        return isinstance(own.get("_wiring"), LowRank) and hasattr(own.get("base_layer"), name)


class _Members(Children):
    def __init__(self, group: nnx.Module) -> None:
        self._group = group

    def names(self) -> tuple[str, ...]:
        if isinstance(self._group, TreeModel):
            raise EngineError("A Module can call a wrapped pytree, but cannot reach into it.")
        if isinstance(self._group, Group):
            return self._group._names
        return tuple(NnxLayer(self._group).children())

    def inputs(self, name: str) -> tuple[str, ...]:
        child = self.native(name)
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        if isinstance(child, TreeModel):
            return declared_inputs(child)
        return input_names(unpinned_class(child).__call__)

    def takes_any(self, name: str) -> bool:
        child = self.native(name)
        if isinstance(child, Group):
            return child._wiring.takes_any(_Members(child))
        return not isinstance(child, TreeModel) and has_kwargs(unpinned_class(child).__call__)

    def native(self, name: str) -> Any:
        if isinstance(self._group, Group):
            return getattr(self._group, name)
        layer = NnxLayer(self._group).children()[name]
        if isinstance(layer, NnxLayer) and not isinstance(layer.native, list | tuple | dict):
            return layer.native
        raise EngineError(f'A Module cannot reach into "{name}". Hold those layers in an nnx.List.')

    def training(self) -> bool:
        if "deterministic" not in vars(self._group):  # it is the library's own, or an old pickle
            return super().training()
        return self._group._in_training()

    def values(self) -> Mapping[str, jax.Array]:
        held: Any = NnxLayer(self._group).values()
        arrays = {n: v.get().transpose(v.axes) if v.axes else v.get() for n, v in held.items()}
        # `ops.matmul` widens a linear layer's matrix, and keeps no copy.
        if isinstance(self._group, Group) and self._group._wiring.kind != "linear":
            return {name: self._group.widened(array) for name, array in arrays.items()}
        return arrays

    def matrix(self, name: str) -> "jax.Array | None":
        child = self.native(name)
        if type(child) is not Linear or "bias" in vars(child):
            return None
        return _Members(child).values()["weight"]

    def inside(self, name: str) -> tuple[Wiring | None, Children]:
        child = self.native(name)
        return vars(child).get("_wiring"), _Members(child)

    def call(self, name: str, /, *inputs: object, **named: object) -> object:
        child = self.native(name)
        if isinstance(child, Group) or (isinstance(child, Built) and inputs):
            return child.typed(*inputs, **named)
        return child(*map(plain, inputs), **named)


class AdaptedConv(Group):
    """LoRA on NNX's own convolution, which takes and gives NHWC."""

    def flow(self, *inputs: jax.Array, **named: jax.Array) -> jax.Array:
        return self._wiring.forward(_OPS, _ConvMembers(self), ChannelsLast(*inputs), **named).array


class AdaptedEmbed(Group):
    """LoRA on NNX's own embedding, which also serves as a tied output layer."""

    _wiring: LowRank

    def attend(self, query: jax.Array) -> jax.Array:
        if not self._wiring.scale:
            return self.base_layer.attend(query)
        down = _Members(self.lora_A).values()["weight"]
        up = _Members(self.lora_B).values()["weight"]
        return _OPS.add_update(
            self.base_layer.attend(query), query @ up * self._wiring.scale @ down.T
        )


class _ConvMembers(_Members):
    """Calls NNX's own convolution in NHWC."""

    def call(self, name: str, /, *inputs: object, **named: object) -> object:
        if name == "base_layer":
            return ChannelsLast(self.native(name)(channels_last(inputs[0]), **named))
        return super().call(name, *inputs, **named)


class UpdatedWeight(nnx.Param):
    """A weight with its update. `land` passes a write on to the base; a copy has no `land`."""

    __slots__ = ("land",)
    land: Callable[[jax.Array, jax.Array], None]

    def __setattr__(self, name: str, value: object) -> None:
        land = getattr(self, "land", None)
        before = get_raw(self) if land else None
        super().__setattr__(name, value)
        if land and get_raw(self) is not before:
            land(before, get_raw(self))


def updated_weight(group: nnx.Module, name: str) -> nnx.Variable[jax.Array]:
    """A LoRA group's weight with its update, laid out like the base's variable of that name."""
    base = getattr(group.base_layer, name)
    parts = base, group.lora_A.weight, group.lora_B.weight
    seen = list(map(get_raw, parts))
    update = _update(group, name)

    def land(before: jax.Array, written: jax.Array) -> None:
        if not all(map(operator.is_, seen, map(get_raw, parts))):
            raise EngineError(f"This {name} was read before its LoRA layer changed. Read it again.")
        if written.shape != before.shape:
            raise EngineError(
                f"The {name} of a layer with LoRA cannot change its shape. Do that before "
                "uf.recipes.lora or after uf.recipes.merge."
            )
        wanted = (written - update).astype(before.dtype)
        base[...] = seen[0] = jnp.where(written != before, wanted, seen[0])

    shown = UpdatedWeight((seen[0] + update).astype(seen[0].dtype))
    object.__setattr__(shown, "land", land)
    return shown


def _update(group: nnx.Module, name: str) -> jax.Array:
    base = JaxValue(getattr(group.base_layer, name))
    down = JaxValue(group.lora_A.weight).in_torch_layout()
    up = JaxValue(group.lora_B.weight).in_torch_layout()
    update = update_of(down, up, group._wiring.scale, isinstance(group.lora_A, Embedding))
    if name == "kernel" and update.ndim == 3:  # a stack
        return update.swapaxes(1, 2).reshape(base.get().shape)
    if name == "kernel":  # Flax has the inputs and the outputs last
        return update.transpose(*range(2, update.ndim), 1, 0).reshape(base.get().shape)
    return update.transpose(np.argsort(base.axes)) if base.axes else update
