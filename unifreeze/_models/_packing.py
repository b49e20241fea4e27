"""Causal attention that keeps apart the texts which are packed into one row."""

from typing import Any

from unifreeze import ops
from unifreeze.backend._arrays import Tensor


def packed_mask(attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor | None:
    """Which tokens each token may see, as (batch, 1, queries, keys), apart from causality.

    Without a mask, a text starts wherever a position does not follow the one before, as in
    transformers. Padding may have any position, so under a mask a text starts at a real token whose
    position is 0. Without positions, the result is the mask itself.
    """
    if position_ids is None:
        return attention_mask
    if attention_mask is None:
        before = ops.concat([position_ids[:, :1], position_ids[:, :-1]], axis=1)
        return _same_text(position_ids != before + 1)
    real = attention_mask != 0
    starts = ops.logical_and(real, position_ids == 0)
    return ops.logical_and(_same_text(starts), real[:, None, None, :])


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, **options: Any
) -> Tensor:
    """`ops.attention` under a tokenizer's mask, or under one from `packed_mask`."""
    if allowed is not None and len(allowed.shape) == 4:
        return ops.attention(query, key, value, mask=allowed, causal=True, **options)
    return ops.attention(query, key, value, padding=allowed, causal=True, **options)


def _same_text(starts: Tensor) -> Tensor:
    texts = ops.cumulative_sum(ops.astype(starts, "int32"), axis=1)
    return texts[:, None, :, None] == texts[:, None, None, :]
