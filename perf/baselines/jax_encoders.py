"""One transformer encoder with a head, in each of JAX's libraries' own layers."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
from flax import linen, nnx


@dataclass(frozen=True)
class Sizes:
    """Those of MiniLM, by default."""

    words: int = 30522
    width: int = 384
    heads: int = 12
    depth: int = 6
    classes: int = 10


class NnxLayer(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        width = sizes.width
        self.attention = nnx.MultiHeadAttention(sizes.heads, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm1(x + self.attention(x))
        return self.norm2(x + self.down(nnx.gelu(self.up(x))))


class NnxEncoder(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(sizes.words, sizes.width, rngs=rngs)
        self.layers = nnx.Sequential(*(NnxLayer(sizes, rngs) for _ in range(sizes.depth)))
        self.head = nnx.Linear(sizes.width, sizes.classes, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.head(self.layers(self.embed(ids)).mean(1))


class LinenEncoder(linen.Module):
    sizes: Sizes

    @linen.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        sizes = self.sizes
        x = linen.Embed(sizes.words, sizes.width)(ids)
        for _ in range(sizes.depth):
            x = linen.LayerNorm()(x + linen.MultiHeadDotProductAttention(sizes.heads)(x))
            wide = linen.gelu(linen.Dense(4 * sizes.width)(x))
            x = linen.LayerNorm()(x + linen.Dense(sizes.width)(wide))
        return linen.Dense(sizes.classes, name="head")(x.mean(1))


class EquinoxLayer(eqx.Module):
    attention: Any
    mlp: Any
    norm1: Any
    norm2: Any

    def __init__(self, sizes: Sizes, key: jax.Array) -> None:
        width, keys = sizes.width, jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(sizes.heads, width, key=keys[0])
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=keys[1])
        self.norm1, self.norm2 = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.vmap(self.norm1)(x + self.attention(x, x, x))
        return jax.vmap(self.norm2)(x + jax.vmap(self.mlp)(x))


class EquinoxEncoder(eqx.Module):
    embed: Any
    layers: list[EquinoxLayer]
    head: Any

    def __init__(self, sizes: Sizes, key: jax.Array) -> None:
        first, last, *keys = jax.random.split(key, sizes.depth + 2)
        self.embed = eqx.nn.Embedding(sizes.words, sizes.width, key=first)
        self.layers = [EquinoxLayer(sizes, key) for key in keys]
        self.head = eqx.nn.Linear(sizes.width, sizes.classes, key=last)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = jax.vmap(self.embed)(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(0))
