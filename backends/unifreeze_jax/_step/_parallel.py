"""Data-parallel steps: one program over all devices, with the batch sharded among them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from unifreeze import DataError
from unifreeze.backend import Share
from unifreeze_jax._arrays import Packed
from unifreeze_jax._peers import local
from unifreeze_jax._view._values import JaxValue


class Parallel:
    """Lays a step out over the user's mesh where a value has one, else over every device."""

    def __init__(self, values: Sequence[JaxValue], own: Mesh) -> None:
        # The compiler may lay out the step as it likes only over axes that are not explicit.
        self.mesh = Mesh(own.devices, own.axis_names)
        self._explicit = own != self.mesh
        taken = set()
        for value in values:
            sharding = getattr(value.get(), "sharding", None)
            if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
                taken.update(jax.tree.leaves(tuple(sharding.spec)))
            else:
                value.set(_spread(np.asarray(value.get()), NamedSharding(own, PartitionSpec())))
        self._axes = tuple(a for a in own.axis_names if a not in taken) or own.axis_names[:1]
        self.ways = int(np.prod([own.shape[axis] for axis in self._axes]))

    @staticmethod
    def of(values: Sequence[JaxValue]) -> Parallel | None:
        """None on one device, and for a model that the user has put on one."""
        if jax.device_count() == 1:
            return None
        arrays = [value.get() for value in values]
        for array in arrays:
            sharding = getattr(array, "sharding", None)
            if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
                return Parallel(values, sharding.mesh)
        if jax.process_count() == 1 and any(getattr(a, "committed", False) for a in arrays):
            return None
        return Parallel(values, Mesh(np.array(jax.devices()), ("data",)))

    def inward(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """Values as the step takes them."""
        if not self._explicit:
            return arrays
        return [_relabel(array, _automatic(array.sharding)) for array in arrays]

    def outward(
        self, arrays: Sequence[jax.Array], shardings: Sequence[Sharding]
    ) -> list[jax.Array]:
        """The step's results with the shardings that their values had."""
        pairs = zip(arrays, shardings, strict=True)
        return [None if array is None else _relabel(array, sharding) for array, sharding in pairs]

    def batch(self, packed: Packed, share: Share | None) -> Packed:
        """The joined batch. One that does not divide evenly is computed whole on every device."""
        if share is None or share.whole:
            return Packed([self._shard(array) for array in packed.arrays], packed.layout)
        if not share.alike:
            raise DataError(
                "JAX joins the batches of all processes into one array, so they need one shape. "
                "Pad them to the same length."
            )
        return Packed(
            [self._join(np.asarray(a), share.sizes) for a in packed.arrays], packed.layout
        )

    def _sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        even = shape and shape[0] % self.ways == 0
        return NamedSharding(self.mesh, PartitionSpec(self._axes) if even else PartitionSpec())

    def _shard(self, array: jax.Array) -> jax.Array:
        sharding = self._sharding(array.shape)
        on_mesh = isinstance(getattr(array, "sharding", None), NamedSharding)
        return _relabel(array, sharding) if on_mesh else _spread(np.asarray(array), sharding)

    def _join(self, own: NDArray[np.generic], sizes: Sequence[int]) -> jax.Array:
        if not own.ndim:
            return self._shard(own)
        shape = (sum(sizes), *own.shape[1:])
        sharding = self._sharding(shape)
        # Each process's devices must want just the rows that it has.
        wanted = {
            i[0].indices(shape[0]) for i in sharding.addressable_devices_indices_map(shape).values()
        }
        if len(set(sizes)) == 1 and sum(stop - start for start, stop, _ in wanted) == len(own):
            return jax.make_array_from_process_local_data(sharding, own, shape)
        padded = np.zeros((max(sizes), *own.shape[1:]), own.dtype)
        padded[: len(own)] = own
        heard = multihost_utils.process_allgather(padded)
        return self._shard(np.concatenate([rows[:n] for rows, n in zip(heard, sizes, strict=True)]))


def inference_arrays(values: Iterable[JaxValue]) -> list[jax.Array]:
    """The arrays of a model for inference, in which each process has batches of its own."""
    arrays = [local(value.get()) for value in values]
    if jax.device_count() == 1:
        return arrays
    return [_relabel(a, _automatic(a.sharding)) if isinstance(a, jax.Array) else a for a in arrays]


def _automatic(sharding: Sharding) -> Sharding:
    if not isinstance(sharding, NamedSharding):
        return sharding
    return NamedSharding(Mesh(sharding.mesh.devices, sharding.mesh.axis_names), sharding.spec)


def _spread(array: NDArray[np.generic], sharding: Sharding) -> jax.Array:
    """A host array that every process holds, put on the devices without any exchange."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _relabel(array: jax.Array, sharding: Sharding) -> jax.Array:
    return array if array.sharding == sharding else jax.device_put(array, sharding)
