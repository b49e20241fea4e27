"""Steering when XLA's CPU compiler computes an array, and which arrays it keeps.

It ignores `jax.checkpoint` and barriers. It computes an array as early as it can, repeats what it
takes for cheap in every loop that reads it, and keeps all else until its last use. Memory is not
free: each step gets its own from the system, page by page.
"""

import jax
import jax.numpy as jnp


def after(result: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, computed only once the result is known."""
    first = result.ravel()[:1].sum()
    return jnp.where((first > 1) & (first < 0), 0, x)


def computed_once(wave: jax.Array) -> jax.Array:
    """The same sines or cosines. XLA takes those for cheap, but never repeats a division."""
    return wave / jnp.where(jnp.isnan(wave), wave, 1)


@jax.custom_jvp
def silu(x: jax.Array) -> jax.Array:
    """`jax.nn.silu`, whose backward pass keeps only `x`, and not its sigmoid too."""
    return jax.nn.silu(x)


@silu.defjvp
def _silu_tangent(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, ...]:
    (x,), (tangent,) = primals, tangents
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    rest = jax.nn.sigmoid(-wide)  # XLA would share sigmoid(x) with the forward pass
    return silu(x), tangent * ((1 - rest) * (1 + wide * rest)).astype(x.dtype)
