"""`uf.ops` on JAX's arrays, and how wirings get those."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from unifreeze import nn
from unifreeze._dtypes import is_half
from unifreeze.backend import Ops
from unifreeze.backend._arrays import Dropout, NumpyArrays
from unifreeze.backend._build import Child, native_of
from unifreeze_jax._fusion import after, computed_once
from unifreeze_jax._layout import ChannelsLast, channels_last, plain
from unifreeze_jax._long_attention import LONG, each_head, head_by_head, in_halves
from unifreeze_jax._random import next_key
from unifreeze_jax._widened import widened_product


class JaxOps(Ops):
    """Gives a wiring its images in NCHW, whichever layout the layer before has left them in."""

    def lift(self, array: object) -> jax.Array:
        return plain(array)

    def flatten(self, x: jax.Array | ChannelsLast, start: int) -> jax.Array:
        return super().flatten(plain(x), start)

    def add_update(
        self, x: jax.Array | ChannelsLast, update: jax.Array | ChannelsLast
    ) -> jax.Array | ChannelsLast:
        if isinstance(x, ChannelsLast):
            return ChannelsLast(self.add_update(x.array, channels_last(update)))
        return (x + plain(update).reshape(x.shape)).astype(x.dtype)


class LayoutOps(JaxOps):
    """For the library's own modules, which only add images up, and may keep them in NHWC."""

    plain = True


class JaxArrays(NumpyArrays):
    groups_heads = True
    after = staticmethod(after)

    def __init__(self) -> None:
        super().__init__(jnp)
        names = "relu", "sigmoid", "silu", "softmax", "log_softmax"
        vars(self).update({name: getattr(jax.nn, name) for name in names})
        vars(self)["stop_gradient"] = jax.lax.stop_gradient

    def owns(self, array: object) -> bool:
        return isinstance(array, jax.Array)

    def convert(self, array: NDArray[np.generic], like: jax.Array) -> jax.Array:
        floats = array.dtype.kind == "f" and jnp.issubdtype(like.dtype, jnp.floating)
        return jnp.asarray(array, like.dtype if floats else None)

    def astype(self, x: jax.Array, dtype: str) -> jax.Array:
        return x.astype(jax.dtypes.canonicalize_dtype(dtype))  # which has no 64 bits by default

    def matmul(self, a: jax.Array, b: jax.Array) -> jax.Array:
        mixed = b.ndim == 2 and is_half(b.dtype) and a.dtype == jnp.float32
        return widened_product(a, b) if mixed else jnp.matmul(a, b)

    def pow(self, a: jax.Array, b: jax.Array) -> jax.Array:
        # JAX's gradient for the base is NaN at 0 ** 0, unless the exponent is a Python int.
        if self.owns(a) and not isinstance(b, int) and jnp.issubdtype(a.dtype, jnp.floating):
            a = a + ((a == 0) & (b == 0))
        return jnp.pow(a, b)

    def sin(self, x: jax.Array) -> jax.Array:
        return computed_once(jnp.sin(x))

    def cos(self, x: jax.Array) -> jax.Array:
        return computed_once(jnp.cos(x))

    def gelu(self, x: jax.Array, approximate: str) -> jax.Array:
        return jax.nn.gelu(x, approximate=approximate == "tanh")

    def take(self, x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
        return jnp.take(x, indices.astype("int32"), axis)

    def take_along_axis(self, x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
        return jnp.take_along_axis(x, indices.astype("int32"), axis)

    def _stable_argsort(self, x: jax.Array, axis: int) -> jax.Array:
        return jnp.argsort(x, axis, stable=True)

    def normal(self, like: jax.Array) -> jax.Array:
        return jax.random.normal(next_key(like), like.shape, _float_type(like))

    def uniform(self, like: jax.Array) -> jax.Array:
        return jax.random.uniform(next_key(like), like.shape, _float_type(like))

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        penalties: list[jax.Array],
        causal: bool,
        drop: Dropout | None,
    ) -> jax.Array:
        by_head = q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k) == len(v)
        grouped = by_head and k.shape[1] == v.shape[1] and not q.shape[1] % k.shape[1]
        is_long = grouped and q.shape[2] >= LONG
        shares_masks = all(mask.ndim < 3 or mask.shape[-3] == 1 for mask in penalties)
        may_loop = is_long and shares_masks and jax.default_backend() == "cpu"
        if may_loop and causal and _never_drops(drop):
            return head_by_head(q, k, v, penalties)
        if k.ndim >= 4 and (share := q.shape[-3] // k.shape[-3]) > 1:
            k, v = (jnp.repeat(x, share, -3) for x in (k, v))
        if is_long and causal:
            return in_halves(q, k, v, penalties, drop)
        if may_loop and (_never_drops(drop) or _is_at_inference(drop)):
            attend = partial(super()._attend, penalties=penalties, causal=False, drop=None)
            return each_head(attend, q, k, v)
        return super()._attend(q, k, v, penalties, causal, drop)


def _is_at_inference(drop: Dropout | None) -> bool:
    layer = native_of(drop) if isinstance(drop, Child) else None
    return isinstance(getattr(layer, "spec", None), nn.Dropout) and vars(layer)["deterministic"]


def _never_drops(drop: Dropout | None) -> bool:
    """Whether there is no dropout in any mode."""
    if not isinstance(drop, Child):
        return drop is None
    spec = getattr(native_of(drop), "spec", None)
    return isinstance(spec, nn.Identity) or (isinstance(spec, nn.Dropout) and not spec.p)


def _float_type(like: jax.Array) -> jax.typing.DTypeLike:
    return like.dtype if jnp.issubdtype(like.dtype, jnp.floating) else jnp.float32
