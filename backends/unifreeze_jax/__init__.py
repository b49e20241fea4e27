"""unifreeze on JAX, through masks and partitions.

The helpers here serve your own loop. Each is a snapshot of a block's policy: after a change of
policy, make it again.
"""

try:
    import flax.nnx  # noqa: F401
    import optax  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f'{error}. Install unifreeze with its "jax" extra, or run: pip install jax flax optax'
    ) from error

from unifreeze_jax._backend import JaxBackend as _JaxBackend
from unifreeze_jax._masks import combine, mask, nnx_filter, partition
from unifreeze_jax._own_loop import carry_state, masked, pinned

backend = _JaxBackend()

__all__ = [
    "backend",
    "carry_state",
    "combine",
    "mask",
    "masked",
    "nnx_filter",
    "partition",
    "pinned",
]
