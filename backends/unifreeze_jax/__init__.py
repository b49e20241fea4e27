"""unifreeze on JAX, through masks and partitions.

The helpers here serve your own loop. All but `fast` and `pinned` are snapshots of a block's policy:
after a change of policy, make them again.
"""

try:
    import flax.nnx  # noqa: F401
    import optax  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f'{error}. Install unifreeze with its "jax" extra, or run: pip install jax flax optax'
    ) from error

from unifreeze._pickles import alias_for_pickles as _alias_for_pickles
from unifreeze_jax._backend import JaxBackend as _JaxBackend
from unifreeze_jax._own_loop._fast import fast
from unifreeze_jax._own_loop._masks import combine, mask, nnx_filter, partition
from unifreeze_jax._own_loop._optimizer import carry_state, masked, pinned
from unifreeze_jax._view._guards import guard_nnx_optimizers as _guard_nnx_optimizers

backend = _JaxBackend()
_guard_nnx_optimizers()  # on import, which unpickling a frozen model also brings about

# Where release 0.1 had the modules that its pickles name, and where they are now.
_MOVED = {
    "_view": "_view._view",
    "_pins": "_view._pins",
    "_group": "_build._group",
    "_layers": "_build._layers",
    "_masks": "_own_loop._masks",
    "_step._masks": "_own_loop._masks",
    "_step._own_loop": "_own_loop._optimizer",
    "_tree_model": "_view._pytree._model",
    "_tree_index": "_view._pytree._index",
    "_tree_view": "_view._pytree._view",
    "_tree_guests": "_view._pytree._spec_layers",
}
_alias_for_pickles(__name__, _MOVED, Guest="SpecLayer")

__all__ = [
    "backend",
    "carry_state",
    "combine",
    "fast",
    "mask",
    "masked",
    "nnx_filter",
    "partition",
    "pinned",
]
