"""What the core's wirings do with arrays."""

from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backend import Ops
from unifreeze_jax._layout import ChannelsLast, channels_last, plain


class JaxOps(Ops):
    def add(self, a: Any, b: Any) -> Any:
        if isinstance(a, ChannelsLast) or isinstance(b, ChannelsLast):
            return ChannelsLast(channels_last(a) + channels_last(b))
        return a + b

    def add_update(self, x: Any, update: Any) -> Any:
        return (x + update.reshape(x.shape)).astype(x.dtype)

    def scale(self, x: Any, factor: float) -> Any:
        return plain(x) * factor

    def flatten(self, x: Any, start: int) -> Any:
        x = plain(x)
        return x.reshape(*x.shape[:start], -1)

    def first_token(self, x: Any) -> Any:
        return plain(x)[:, 0]

    def mean_token(self, x: Any, mask: Any | None) -> Any:
        x = plain(x)
        if mask is None:
            return x.mean(1)
        weights = mask[..., None].astype(x.dtype)
        return (x * weights).sum(1) / jnp.maximum(weights.sum(1), 1)

    def positions(self, ids: Any) -> Any:
        return jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)

    def attend(
        self, query: Any, key: Any, value: Any, mask: Any | None, heads: int, dropout: Any
    ) -> Any:
        # jax.nn.dot_product_attention takes no dropout, and XLA fuses these lines as it does those.
        q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (query, key, value))
        scores = ((q * q.shape[-1] ** -0.5) @ k.swapaxes(2, 3)).astype(jnp.float32)
        if mask is not None:
            scores = scores + (1 - mask[:, None, None].astype(scores.dtype)) * self.MASKED
        weights = dropout(jax.nn.softmax(scores).astype(v.dtype))
        return (weights @ v).swapaxes(1, 2).reshape(query.shape)
