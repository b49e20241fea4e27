"""Values that live in an NNX Variable, or bare on a module."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import NDArray

from unifreeze.backend import Nature, Resolved, Value
from unifreeze_jax._arrays import get_raw, is_inexact, set_raw
from unifreeze_jax._peers import local


class JaxValue(Value):
    """JAX has no flag to set: the stepper and the masks read each value's state."""

    axes: tuple[int, ...] | None = None  # the stored array's axes, in PyTorch's order
    reported_dtype: str | None = None
    splits = False  # of a statistic: its norm can be pinned in some channels
    find_units: Callable[[int], Mapping[str, int] | None] | None = None  # from the number of axes

    def __init__(self, variable: Any, pin: Callable[[Resolved], None] | None = None) -> None:
        self.variable = variable
        self.nature = _nature(variable)
        self.axes = getattr(type(variable), "stored_axes", None)
        self._pin = pin

    def get(self) -> Any:
        return get_raw(self.variable)

    def set(self, array: Any) -> None:
        set_raw(self.variable, array)

    @property
    def native(self) -> Any:
        return self.variable

    @property
    def identity(self) -> Hashable:
        return id(self.variable)

    @property
    def units(self) -> Mapping[str, int] | None:
        return self.find_units(self.get().ndim) if self.find_units else None

    def takes_rows(self, axis: int) -> bool:
        return self.nature == "learnable" or (self.nature == "statistic" and self.splits)

    def stored_axis(self, axis: int) -> int:
        return self.axes[axis] if self.axes else axis

    @property
    def shape(self) -> tuple[int, ...] | None:
        shape = self.get().shape
        return tuple(shape[axis] for axis in self.axes) if self.axes else shape

    @property
    def dtype(self) -> str:
        return self.reported_dtype or self.get().dtype.name

    def outward(self, stored: Any) -> NDArray[Any]:
        """A NumPy copy, in the layout of `read`, of anything laid out like the stored array."""
        array = np.asarray(local(stored))
        return np.array(array.transpose(self.axes) if self.axes else array, order="C")

    def inward(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.transpose(np.argsort(self.axes)) if self.axes else array

    def read(self) -> NDArray[Any]:
        return self.outward(self.get()).astype(self.dtype, copy=False)

    def write(self, array: NDArray[Any]) -> None:
        old = self.get()
        # A copy, because on the CPU JAX may go on reading the caller's memory.
        new = np.array(self.inward(array), dtype=old.dtype, order="C")
        self.set(jax.device_put(new, old.sharding if getattr(old, "committed", False) else None))

    def widen(self) -> None:
        self.set(self.get().astype("float32"))

    def resize(self, array: NDArray[Any]) -> None:
        self.write(array)

    def apply(self, state: Resolved) -> None:
        follows = self.splits and not self.get().ndim  # a count of batches follows the rest
        if self.nature == "statistic" and self._pin is not None and not follows:
            self._pin(state)


class BareValue(JaxValue):
    """An array held directly by a module, list or dict. NNX never trains those."""

    def __init__(self, holder: Any, key: Any) -> None:
        self._holder, self._key = holder, key
        self.nature = "buffer"

    def get(self) -> Any:
        return self._holder[self._key]

    def set(self, array: Any) -> None:
        self._holder[self._key] = array

    @property
    def native(self) -> Any:
        return self.get()

    @property
    def identity(self) -> Hashable:
        return id(self._holder), self._key


def _nature(variable: Any) -> Nature:
    if isinstance(variable, nnx.BatchStat):
        return "statistic"
    learnable = isinstance(variable, nnx.Param) and is_inexact(get_raw(variable))
    return "learnable" if learnable else "buffer"
