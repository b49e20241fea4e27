"""A step's gradients, kept for `grad_norms` at as little cost as can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze_jax._peers import local

_SMALL = 1024


def is_large(array: Any) -> bool:
    return bool(array.size > _SMALL)


@jax.tree_util.register_pytree_node_class
class Gradients:
    """Small ones share one buffer, because each output of a step costs a dispatch.

    The next step takes over the buffers of the `large` ones, because new memory is slow to touch.
    """

    def __init__(self, sizes: tuple[tuple[int, bool], ...], small: Any, large: list[Any]) -> None:
        self._sizes = sizes  # of each gradient, and whether the loss used its value
        self._small, self.large = small, large

    @classmethod
    def of(cls, grads: Sequence[Any], tensors: Sequence[Any]) -> Gradients:
        pairs = list(zip(grads, tensors, strict=True))
        filled = [jnp.zeros_like(tensor) if grad is None else grad for grad, tensor in pairs]
        small = [grad.ravel() for grad in filled if not is_large(grad)]
        sizes = tuple((tensor.size, grad is not None) for grad, tensor in pairs)
        return cls(sizes, jnp.concatenate(small) if small else None, list(filter(is_large, filled)))

    def each(self) -> list[Any]:
        """In the order of the units, with None for those that the loss did not use."""
        small, large, at = np.asarray(local(self._small)), iter(self.large), 0
        grads = []
        for size, used in self._sizes:
            grad = next(large) if size > _SMALL else small[at : (at := at + size)]
            grads.append(grad if used else None)
        return grads

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return (self._small, self.large), self._sizes

    @classmethod
    def tree_unflatten(cls, sizes: Any, buffers: Any) -> Gradients:
        return cls(sizes, *buffers)
