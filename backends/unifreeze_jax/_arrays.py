"""Arrays on their way into and out of compiled functions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import TypeAlias, TypeGuard

import jax
import numpy as np
from flax import nnx
from jax.tree_util import PyTreeDef
from numpy.typing import NDArray

from unifreeze.backend import Batch, map_leaves

# The public accessors dispatch an operation, or map over a tree, for every value of every step.
_SLOT = "_raw_value" if hasattr(nnx.Variable, "get_raw_value") else "raw_value"
get_raw = attrgetter(_SLOT)
_shape = attrgetter("shape")

# A batch's structure, and each leaf that is no array, with None in the places of the arrays.
_BatchLayout: TypeAlias = tuple[PyTreeDef, tuple[object, ...]]


def set_raw(variable: nnx.Variable, array: object) -> None:
    object.__setattr__(variable, _SLOT, array)


def watch_forms(variables: Iterable[object]) -> Callable[[], bool]:
    """Returns a test that other code has neither cast nor resized a parameter since."""
    held = [v for v in variables if isinstance(v, nnx.Param) and is_array(get_raw(v))]
    form = attrgetter(f"{_SLOT}.dtype", f"{_SLOT}.shape")
    seen = list(map(form, held))
    aval = attrgetter(f"{_SLOT}.aval")
    avals: list[object] = []

    def unchanged() -> bool:
        nonlocal avals
        # A step's results share their abstract values, which are far quicker to read than forms.
        try:
            now = list(map(aval, held))
        except AttributeError:  # NumPy's arrays have none
            return list(map(form, held)) == seen
        if now != avals and list(map(form, held)) != seen:
            return False
        avals = now
        return True

    return unchanged


def is_array(leaf: object) -> TypeGuard[jax.Array]:
    """Whether it is an array of JAX or NumPy, and no random key."""
    return isinstance(leaf, jax.Array | np.ndarray) and not _is_key(leaf)


def is_inexact(array: jax.Array) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.numpy.inexact))


def host_view(target: object) -> jax.Array | NDArray[np.generic]:
    """A target as NumPy, unless reading it would stall a device."""
    if isinstance(target, jax.Array) and any(d.platform != "cpu" for d in target.devices()):
        return target
    return np.asarray(target)


@jax.tree_util.register_pytree_node_class
class Packed:
    """A batch as a pytree, in which whatever is not an array is a constant of the trace."""

    def __init__(self, arrays: list[jax.Array], layout: _BatchLayout) -> None:
        self.arrays = arrays
        self.layout = layout

    @staticmethod
    def of(batch: Batch) -> Packed:
        parts = map_leaves(_convert, (batch.inputs, dict(batch.named), batch.target))
        leaves, treedef = jax.tree.flatten(parts)
        constants = tuple(None if hasattr(leaf, "shape") else leaf for leaf in leaves)
        return Packed([leaf for leaf in leaves if hasattr(leaf, "shape")], (treedef, constants))

    def unpack(self) -> Batch:
        treedef, constants = self.layout
        arrays = iter(self.arrays)
        return Batch(*treedef.unflatten([next(arrays) if c is None else c for c in constants]))

    def sizes(self) -> Hashable:
        return self.layout, *map(_shape, self.arrays)

    def tree_flatten(self) -> tuple[list[jax.Array], _BatchLayout]:
        return self.arrays, self.layout

    @classmethod
    def tree_unflatten(cls, layout: _BatchLayout, arrays: Iterable[jax.Array]) -> Packed:
        return cls(list(arrays), layout)


def _convert(leaf: object) -> object:
    # A copy: the step may run after its call has returned, and read the caller's memory then.
    on_host = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
    return np.asarray(leaf).copy() if on_host else leaf


def _is_key(array: jax.Array) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))
