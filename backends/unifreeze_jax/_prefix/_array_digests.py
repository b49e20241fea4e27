"""The digests of frozen arrays."""

import weakref

import jax
import numpy as np

from unifreeze._digests import array_digest
from unifreeze_jax._peers import local


class ArrayDigests:
    """JAX's arrays never change, so each is read once. NumPy's are read every time."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[jax.Array], bytes]] = {}

    def of(self, array: jax.Array) -> bytes:
        known, key = self._known, id(array)
        if key in known:
            return known[key][1]
        digest = array_digest(np.asarray(local(array)))
        if isinstance(array, jax.Array):
            known[key] = weakref.ref(array, lambda _: known.pop(key, None)), digest
        return digest


def numeric_settings() -> str:
    """What changes a graph's numbers by more than rounding. Each platform has its own precision."""
    config = jax.config
    return f"{jax.default_backend()} {config.jax_default_matmul_precision} {config.jax_enable_x64}"
