"""The weight that an adapted NNX layer shows: base plus update, whose writes reach the base."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from unifreeze import EngineError
from unifreeze.backend._low_rank import update_of
from unifreeze_jax._arrays import get_raw
from unifreeze_jax._build._layers import Embedding
from unifreeze_jax._view._values import JaxValue

WEIGHTS = "weight", "kernel", "embedding"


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
