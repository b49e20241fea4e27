"""Multiplying by a 16-bit matrix in float32, and keeping no float32 copy of it."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from unifreeze_jax._fusion import after


@jax.custom_vjp
def widened_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return x @ _widened_after(x, matrix)


@jax.jit
def _widened_after(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """The matrix in the type of `x`, computed only once `x` is known.

    XLA's CPU compiler would widen every matrix first, and keep it for the backward pass. It does so
    across `checkpoint` and barriers too.
    """
    return after(x, matrix).astype(x.dtype)


# By this name the rules of the frozen prefix know that no example changes the result.
WIDENING = _widened_after.__name__


# What the backward pass needs: the input, if the matrix trains, and the matrix.
_Kept: TypeAlias = "tuple[jax.Array | None, jax.Array]"


def _forward(x: CustomVJPPrimal, matrix: CustomVJPPrimal) -> tuple[jax.Array, _Kept]:
    kept = x.value if matrix.perturbed else None
    return widened_product(x.value, matrix.value), (kept, matrix.value)


def _backward(kept: _Kept, grad: jax.Array) -> "tuple[jax.Array | None, jax.Array | None]":
    if isinstance(grad, SymbolicZero):
        return None, None
    x, matrix = kept
    batch = list(range(grad.ndim - 1))
    own = None if x is None else jnp.tensordot(x, grad, (batch, batch)).astype(matrix.dtype)
    return grad @ _widened_after(grad, matrix).T, own


widened_product.defvjp(_forward, _backward, symbolic_zeros=True)
