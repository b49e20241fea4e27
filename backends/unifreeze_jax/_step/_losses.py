"""The named losses."""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def named_loss(name: str, logits: Any, target: Any) -> Any:
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    if name == "cross_entropy":
        classes = target.astype(jnp.int32)
        counted = classes != -100
        places = jnp.where(counted, classes, 0)[..., None]
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), places, axis=-1)[..., 0]
        return -jnp.where(counted, picked, 0).sum() / jnp.maximum(counted.sum(), 1)
    target = target.reshape(logits.shape).astype(logits.dtype)
    if name == "mse":
        return jnp.square(logits - target).mean()
    return optax.sigmoid_binary_cross_entropy(logits, target).mean()
