"""What the core's wirings do with arrays."""

from typing import Any

import jax.numpy as jnp

from unifreeze.backend import Ops
from unifreeze_jax._layout import ChannelsLast, channels_last, plain


class JaxOps(Ops):
    def lift(self, array: Any) -> Any:
        return plain(array)

    def lower(self, array: Any) -> Any:
        return array

    def add(self, a: Any, b: Any) -> Any:
        if isinstance(a, ChannelsLast) or isinstance(b, ChannelsLast):
            return ChannelsLast(channels_last(a) + channels_last(b))
        return a + b

    def add_update(self, x: Any, update: Any) -> Any:
        if isinstance(x, ChannelsLast):
            return ChannelsLast(self.add_update(x.array, channels_last(update)))
        return (x + plain(update).reshape(x.shape)).astype(x.dtype)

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
        weights = (mask != 0)[..., None].astype(x.dtype)
        return (x * weights).sum(1) / jnp.maximum(weights.sum(1), 1)


class LayoutOps(JaxOps):
    """For the library's own modules, which only add images up, and may keep them in NHWC."""

    plain = True
