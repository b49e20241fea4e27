"""Attention, which each engine computes in its own fastest way."""

from collections.abc import Callable

from unifreeze.backend import Array
from unifreeze.ops._dispatch import A, groups_heads, prepared
from unifreeze.ops._shapes import repeat


def attention(
    query: A,
    key: A,
    value: A,
    /,
    *,
    heads: int | None = None,
    padding: Array | None = None,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: Callable[[A], A] | None = None,
) -> A:
    """`softmax(scale * query @ key.mT) @ value`, on arrays of (batch, heads, tokens, width).

    Args:
        query: What each token looks for.
        key: What each token offers. With fewer heads than the query, each serves a run of them.
        value: What each token gives.
        heads: With a number, all three arrays and the result are (batch, tokens, heads * width).
        padding: (batch, keys), and 0 for the keys to ignore, as a tokenizer's `attention_mask` is.
        mask: Broadcasts to (batch, heads, queries, keys), and is 0 for the pairs to ignore.
        causal: Whether query `i` sees only the keys up to `i`.
        scale: By default, `width ** -0.5`.
        dropout: A `Dropout` of the calling `Module`, for the attention weights.
    """
    method, (*parts, padding, mask) = prepared("attention", (query, key, value, padding, mask))
    query, key, value = parts
    if not (heads or groups_heads(query)) and len(key.shape) >= 4:
        share = query.shape[-3] // key.shape[-3]
        if share > 1:
            parts = [query, repeat(key, share, axis=-3), repeat(value, share, axis=-3)]
    return method(parts, heads, padding, mask, causal, scale, dropout)
