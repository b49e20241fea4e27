"""Values that live in an NNX Variable, or bare on a module."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import NDArray

from unifreeze.backend import Nature, Resolved, Value
from unifreeze.backend._rest import Rest
from unifreeze_jax._arrays import get_raw, is_array, is_inexact, set_raw
from unifreeze_jax._peers import local
from unifreeze_jax._view._kinds import Units


class JaxValue(Value):
    """A value in an NNX Variable. JAX has no flag to set: the steps and masks read its state.

    Args:
        pin: Puts the state of a statistic into effect on its norm.
        splits: Whether that norm can be pinned in some channels.
        find_units: Gives the axes of its units from its number of axes.
        reported_dtype: The type that other engines give it, if it is stored in another.
    """

    axes: tuple[int, ...] | None = None  # the stored array's axes, in PyTorch's order
    reported_dtype: str | None = None
    splits = False
    _find_units: Callable[[int], Units] | None = None

    def __init__(
        self,
        variable: nnx.Variable,
        pin: Callable[[Resolved], None] | None = None,
        splits: bool = False,
        find_units: Callable[[int], Units] | None = None,
        reported_dtype: str | None = None,
    ) -> None:
        self.variable = variable
        self.nature = _nature(variable)
        self.axes = getattr(type(variable), "stored_axes", None)
        self._pin = pin
        self.splits = splits
        self._find_units = find_units
        self.reported_dtype = reported_dtype

    def get(self) -> jax.Array:
        return get_raw(self.variable)

    def set(self, array: jax.Array) -> None:
        set_raw(self.variable, array)

    @property
    def native(self) -> nnx.Variable | jax.Array:
        return self.variable

    @property
    def identity(self) -> Hashable:
        return id(self.variable)

    @property
    def units(self) -> Units:
        return self._find_units(self.get().ndim) if self._find_units else None

    def takes_rows(self, axis: int) -> bool:
        if self.nature == "statistic":  # by channel, or by the layers of a stack
            return self.splits and axis == 0 and self.get().ndim <= 2
        return self.nature == "learnable"

    def stored_axis(self, axis: int) -> int:
        return self.axes[axis] if self.axes else axis

    def in_torch_layout(self) -> jax.Array:
        return self.get().transpose(self.axes) if self.axes else self.get()

    @property
    def shape(self) -> tuple[int, ...] | None:
        shape = self.get().shape
        return tuple(shape[axis] for axis in self.axes) if self.axes else shape

    @property
    def dtype(self) -> str:
        return self.reported_dtype or self.get().dtype.name

    def outward(self, stored: jax.Array) -> NDArray[np.generic]:
        """A NumPy copy, in the layout of `read`, of anything laid out like the stored array."""
        array = np.asarray(local(stored))
        return np.array(array.transpose(self.axes) if self.axes else array, order="C")

    def inward(self, array: NDArray[np.generic]) -> NDArray[np.generic]:
        """An array in the layout of `read`, laid out like the stored one."""
        return array.transpose(np.argsort(self.axes)) if self.axes else array

    def read(self) -> NDArray[np.generic]:
        return self.outward(self.get()).astype(self.dtype, copy=False)

    def write(self, array: NDArray[np.generic]) -> None:
        old = self.get()
        # A copy, because on the CPU JAX may go on reading the caller's memory.
        new = np.array(self.inward(array), dtype=old.dtype, order="C")
        self.set(jax.device_put(new, old.sharding if getattr(old, "committed", False) else None))

    def widen(self) -> None:
        self.set(self.get().astype("float32"))

    def resize(self, array: NDArray[np.generic]) -> None:
        self.write(array)

    def apply(self, state: Resolved) -> None:
        follows = self.splits and not self.get().ndim  # a count of batches follows the rest
        if self.nature == "statistic" and self._pin is not None and not follows:
            self._pin(state)


class BareValue(JaxValue):
    """An array held directly by a module, list or dict. NNX never trains those."""

    def __init__(self, holder: Any, key: Hashable) -> None:
        self._holder = holder
        self._key = key
        self.nature = "buffer"

    def get(self) -> jax.Array:
        return self._holder[self._key]

    def set(self, array: jax.Array) -> None:
        self._holder[self._key] = array

    @property
    def native(self) -> jax.Array:
        return self.get()

    @property
    def identity(self) -> Hashable:
        return id(self._holder), self._key


def jax_value(value: Value) -> JaxValue:
    """One of our own values, which the core has handed back as a plain `Value`."""
    assert isinstance(value, JaxValue)
    return value


def _nature(variable: nnx.Variable) -> Nature:
    if isinstance(variable, nnx.BatchStat):
        return "statistic"
    learnable = isinstance(variable, nnx.Param) and is_inexact(get_raw(variable))
    return "learnable" if learnable else "buffer"


class NnxRest(Rest):
    """A module's Variables that hold no array, such as a count that is a Python number."""

    def __init__(self, owner: object, variables: Mapping[str, nnx.Variable]) -> None:
        super().__init__(owner)
        self._variables = variables

    def get(self) -> dict[str, list[object]]:
        held = {name: jax.tree.leaves(get_raw(v)) for name, v in sorted(self._variables.items())}
        return {name: [np.asarray(x) if is_array(x) else x for x in held[name]] for name in held}

    def put(self, tree: Any) -> None:
        for name, variable in self._variables.items():
            leaves = [jax.numpy.asarray(x) if is_array(x) else x for x in tree[name]]
            set_raw(variable, jax.tree.structure(get_raw(variable)).unflatten(leaves))
