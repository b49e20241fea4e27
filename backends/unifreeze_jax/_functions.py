"""`uf.ops` on JAX's arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from unifreeze._dtypes import is_half
from unifreeze.backend._arrays import NumpyArrays
from unifreeze_jax._widened import widened_product

_LONG = 256  # queries


class JaxArrays(NumpyArrays):
    def __init__(self) -> None:
        super().__init__(jnp)
        names = "relu", "sigmoid", "silu", "softmax", "log_softmax"
        vars(self).update({name: getattr(jax.nn, name) for name in names})
        vars(self)["stop_gradient"] = jax.lax.stop_gradient

    def owns(self, array: Any) -> bool:
        return isinstance(array, jax.Array)

    def convert(self, array: NDArray[Any], like: Any) -> Any:
        floats = array.dtype.kind == "f" and jnp.issubdtype(like.dtype, jnp.floating)
        return jnp.asarray(array, like.dtype if floats else None)

    def astype(self, x: Any, dtype: str) -> Any:
        return x.astype(jax.dtypes.canonicalize_dtype(dtype))  # which has no 64 bits by default

    def matmul(self, a: Any, b: Any) -> Any:
        mixed = b.ndim == 2 and is_half(b.dtype) and a.dtype == jnp.float32
        return widened_product(a, b) if mixed else jnp.matmul(a, b)

    def pow(self, a: Any, b: Any) -> Any:
        """JAX's gradient for the base is NaN at 0 ** 0, unless the exponent is a Python int."""
        both = self.owns(a) and not isinstance(b, int) and jnp.issubdtype(a.dtype, jnp.floating)
        return jnp.pow(a + ((a == 0) & (b == 0)) if both else a, b)

    def gelu(self, x: Any, approximate: str) -> Any:
        return jax.nn.gelu(x, approximate=approximate == "tanh")

    def take(self, x: Any, indices: Any, axis: int) -> Any:
        return jnp.take(x, indices.astype("int32"), axis)

    def take_along_axis(self, x: Any, indices: Any, axis: int) -> Any:
        return jnp.take_along_axis(x, indices.astype("int32"), axis)

    def _mixed(self, q: Any, k: Any, v: Any, masks: list[Any], causal: bool, dropout: Any) -> Any:
        """A long causal text goes in halves, since the first needs no keys of the second.

        Quarters gain little more, and take nearly twice as long to compile.
        """
        queries, keys = q.shape[-2], k.shape[-2]
        if not causal or queries < _LONG:
            return super()._mixed(q, k, v, masks, causal, dropout)
        masks = [jnp.broadcast_to(m, (*m.shape[:-2], queries, keys)) for m in masks]
        found = []
        for start, stop in (0, queries // 2), (queries // 2, queries):
            seen = [m[..., start:stop, :stop] for m in masks]
            scores = self._scores(q[..., start:stop, :], k[..., :stop, :], seen)
            # Dividing the product, and not the weights, keeps one array of their size less.
            weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
            kept = (dropout(weights) if dropout else weights).astype(v.dtype)
            product = jnp.matmul(kept, v[..., :stop, :], preferred_element_type=scores.dtype)
            found.append((product / weights.sum(-1, keepdims=True)).astype(v.dtype))
        return jnp.concatenate(found, -2)
