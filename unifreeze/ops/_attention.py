"""Attention, which each engine computes in its own fastest way."""

from typing import Any

from unifreeze.ops._dispatch import prepared
from unifreeze.ops._shapes import repeat


def attention(
    query: Any,
    key: Any,
    value: Any,
    /,
    *,
    heads: int | None = None,
    padding: Any = None,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: Any = None,
) -> Any:
    """`softmax(scale * query @ key.mT) @ value`, on arrays of (batch, heads, tokens, width).

    Args:
        query: What each token looks for.
        key: What each token offers. With fewer heads than the query, each serves a run of them.
        value: What each token gives.
        heads: With a number, the arrays and the result are (batch, tokens, heads * width).
        padding: (batch, keys), and 0 for the keys to ignore, as a tokenizer's `attention_mask` is.
        mask: Broadcasts to (batch, heads, queries, keys), and is 0 for the pairs to ignore.
        causal: Whether query `i` sees only the keys up to `i`.
        scale: By default, `width ** -0.5`.
        dropout: A `Dropout` of the calling `Module`, for the attention weights.
    """
    method, (*parts, padding, mask) = prepared("attention", (query, key, value, padding, mask))
    share = (
        1
        if heads or hasattr(method, "groups") or len(parts[1].shape) < 4
        else parts[0].shape[-3] // parts[1].shape[-3]
    )
    if share > 1:
        parts[1:] = [repeat(x, share, axis=-3) for x in parts[1:]]
    return method(parts, heads, padding, mask, causal, scale, dropout)
