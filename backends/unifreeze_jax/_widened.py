"""Multiplying by a 16-bit matrix in float32, and keeping no float32 copy of it."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_vjp
def widened_product(x: Any, matrix: Any) -> Any:
    return x @ _widened_after(x, matrix)


@jax.jit
def _widened_after(x: Any, matrix: Any) -> Any:
    """XLA's CPU compiler would widen every matrix first, and keep it for the backward pass.

    It does so across `checkpoint` and barriers too, so this one waits for `x` to be known.
    """
    first = x.ravel()[:1].sum()
    return jnp.where((first > 1) & (first < 0), 0, matrix).astype(x.dtype)


# By this name the rules of the frozen prefix know that no example changes the result.
WIDENING = _widened_after.__name__


def _forward(x: Any, matrix: Any) -> Any:
    kept = x.value if matrix.perturbed else None
    return widened_product(x.value, matrix.value), (kept, matrix.value)


def _backward(kept: Any, grad: Any) -> Any:
    (x, matrix), batch = kept, list(range(len(grad.shape) - 1))
    if isinstance(grad, jax.custom_derivatives.SymbolicZero):
        return None, None
    own = None if x is None else jnp.tensordot(x, grad, (batch, batch)).astype(matrix.dtype)
    return grad @ _widened_after(grad, matrix).T, own


widened_product.defvjp(_forward, _backward, symbolic_zeros=True)
