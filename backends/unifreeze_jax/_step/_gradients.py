"""A step's gradients, kept for `grad_norms` at little cost."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze_jax._peers import local

_SMALL = 1024

_Sizes = tuple[tuple[int, bool], ...]  # of each gradient, and whether the loss used its value


def is_large(array: jax.Array) -> bool:
    return bool(array.size > _SMALL)


@jax.tree_util.register_pytree_node_class
class Gradients:
    """One step's gradients. Small ones share a buffer, because each output costs a dispatch.

    The next step takes over the buffers of the `large` ones, because new memory is slow to touch.
    """

    def __init__(self, sizes: _Sizes, small: jax.Array | None, large: list[jax.Array]) -> None:
        self._sizes = sizes
        self._small = small
        self.large = large

    @classmethod
    def of(cls, grads: Sequence[jax.Array | None], tensors: Sequence[jax.Array]) -> Gradients:
        pairs = list(zip(grads, tensors, strict=True))
        filled = [jnp.zeros_like(tensor) if grad is None else grad for grad, tensor in pairs]
        small = [grad.ravel() for grad in filled if not is_large(grad)]
        sizes = tuple((tensor.size, grad is not None) for grad, tensor in pairs)
        return cls(sizes, jnp.concatenate(small) if small else None, list(filter(is_large, filled)))

    def each(self) -> list[jax.Array | None]:
        """The gradients in the order of the units, with None where the loss used no value."""
        small = np.asarray(local(self._small))
        large = iter(self.large)
        start = 0
        grads = []
        for size, used in self._sizes:
            if size > _SMALL:
                grad = next(large)
            else:
                grad = small[start : start + size]
                start += size
            grads.append(grad if used else None)
        return grads

    def tree_flatten(self) -> tuple[tuple[jax.Array | None, list[jax.Array]], _Sizes]:
        return (self._small, self.large), self._sizes

    @classmethod
    def tree_unflatten(
        cls, sizes: _Sizes, buffers: tuple[jax.Array | None, list[jax.Array]]
    ) -> Gradients:
        return cls(sizes, *buffers)
