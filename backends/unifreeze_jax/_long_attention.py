"""Attention over a long text. If causal, in blocks of queries that leave the later keys out.

A mask here is added to the scores.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

LONG = 256  # queries
_SHORTEST_BLOCK = 128
_MOST_BLOCKS = 4  # each is compiled
_KEPT = "unifreeze_attention"  # names what the backward pass does not compute again

Drop = Callable[[jax.Array], jax.Array]


def each_head(attend: Callable[..., jax.Array], *parts: jax.Array) -> jax.Array:
    """Calls `attend` on one head at a time, so that only one head's scores are held."""
    by_head = [x.swapaxes(0, 1)[:, :, None] for x in parts]
    return jax.lax.map(lambda head: attend(*head), by_head)[:, :, 0].swapaxes(0, 1)


def in_halves(
    q: jax.Array, k: jax.Array, v: jax.Array, masks: Sequence[jax.Array], drop: Drop | None
) -> jax.Array:
    """Attends with all heads at once. Each head of the queries has its own keys."""
    masks = [jnp.atleast_2d(mask)[..., None, :, :] for mask in masks]
    return _in_blocks(q[:, :, None], k, v, masks, 2, drop)[:, :, 0]


@jax.jit
def head_by_head(q: jax.Array, k: jax.Array, v: jax.Array, masks: Sequence[jax.Array]) -> jax.Array:
    """Attends with one head of the keys at a time, and keeps no weights for the backward pass.

    That pass computes them again, which on a CPU is faster than getting the memory to keep them.
    Only inside a loop does XLA's CPU compiler honour the checkpoint. All heads share the masks.
    """
    blocks = min(q.shape[2] // _SHORTEST_BLOCK, _MOST_BLOCKS)
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)

    @partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def attend(head: Sequence[jax.Array]) -> jax.Array:
        q, k, v = head
        return _in_blocks(q, k, v, masks, blocks, None)

    grouped = q.reshape(*k.shape[:2], -1, *q.shape[2:])
    mixed = jax.lax.map(attend, [x.swapaxes(0, 1) for x in (grouped, k, v)])
    return mixed.swapaxes(0, 1).reshape(*q.shape[:3], -1)


def _in_blocks(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masks: Sequence[jax.Array],
    blocks: int,
    drop: Drop | None,
) -> jax.Array:
    """`q` is (..., heads, queries, width). `k` and `v` have no such axis, and serve all heads."""
    queries, keys = q.shape[-2], k.shape[-2]
    masks = [jnp.broadcast_to(mask, (*mask.shape[:-2], queries, keys)) for mask in masks]
    found = []
    for start, stop in pairwise(queries * block // blocks for block in range(blocks + 1)):
        seen = [mask[..., start:stop, :stop] for mask in masks]
        found.append(_block(q[..., start:stop, :], k[..., :stop, :], v[..., :stop, :], seen, drop))
    return jnp.concatenate(found, -2)


def _block(
    q: jax.Array, k: jax.Array, v: jax.Array, masks: Sequence[jax.Array], drop: Drop | None
) -> jax.Array:
    def as_rows(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x, x.ndim - 3, x.ndim - 1)

    scores = _scores(as_rows(q), k).reshape(*q.shape[:-1], -1)
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    for mask in masks:
        scores = scores + mask
    peak = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = jnp.exp(scores - checkpoint_name(peak, _KEPT))
    rows = as_rows(weights)
    kept = (drop(rows) if drop else rows).astype(v.dtype)
    product = jnp.matmul(kept, v, preferred_element_type=scores.dtype).reshape(*q.shape[:-1], -1)
    # Dividing the product, and not the weights, makes one array of their size less.
    total = checkpoint_name(weights.sum(-1, keepdims=True), _KEPT)
    return (checkpoint_name(product, _KEPT) / total).astype(v.dtype)


@jax.custom_vjp
def _scores(q: jax.Array, k: jax.Array) -> jax.Array:
    """`q @ k.mT`. JAX's own gradient for `k` would transpose an array as large as the result."""
    return q @ k.mT


def _scores_backward(kept: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, ...]:
    q, k = kept
    return (grad @ k).astype(q.dtype), (q.mT @ grad).mT.astype(k.dtype)


_scores.defvjp(lambda q, k: (q @ k.mT, (q, k)), _scores_backward)
