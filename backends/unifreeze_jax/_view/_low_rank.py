"""LoRA's update as one array, for code that reads an adapted layer's weight."""

import jax


def update_of(down: jax.Array, up: jax.Array, scale: float, table: bool) -> jax.Array:
    """The factors and the result have PyTorch's layouts. A `table` is an embedding's."""
    if table:
        return down @ up.T * scale
    return jax.numpy.tensordot(up.reshape(up.shape[:2]), down, 1) * scale
