"""The top 2 of 8 transformer layers on NNX, stacked for `scan`, against the same unrolled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from flax import nnx

import unifreeze as uf
from perf.contenders import (
    EPOCHS,
    FIT_LR,
    Batches,
    Contender,
    Group,
    TrainerSteps,
    Training,
    WholeFits,
)
from unifreeze.bench._counts import Counts

LAYERS, TRAINABLE, VOCABULARY, CLASSES = 8, 2, 1000, 10
MOST_WORK = 1.25  # of the unrolled model's


@dataclass(frozen=True)
class Size:
    width: int = 256
    tokens: int = 64
    batch: int = 8
    batches: int = 3


class Layer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.before_attention = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.before_mlp = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.before_attention(x))
        return x + self.down(nnx.gelu(self.up(self.before_mlp(x))))


class Encoder(nnx.Module):
    def __init__(self, width: int, is_stacked: bool) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, width, rngs=rngs)
        keys = jax.random.split(rngs(), LAYERS)
        stack = nnx.vmap(lambda key: Layer(width, nnx.Rngs(key)))(keys)
        self.layers = stack if is_stacked else nnx.List(_row(stack, row) for row in range(LAYERS))
        self.head = nnx.Linear(width, CLASSES, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.embed(ids)
        if isinstance(self.layers, Layer):
            x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)
        else:
            for layer in self.layers:
                x = layer(x)
        return self.head(x.mean(1))


def _row(stack: Layer, row: int) -> Layer:
    graphdef, state = nnx.split(stack)
    return nnx.merge(graphdef, jax.tree.map(lambda array: array[row], state))


def group(size: Size = Size()) -> Group:
    rng = np.random.default_rng(0)
    count = size.batch * size.batches
    x, y = rng.integers(0, VOCABULARY, (count, size.tokens)), rng.integers(0, CLASSES, count)
    batches = list(zip(np.split(x, size.batches), np.split(y, size.batches), strict=True))

    def make(who: str, what: str) -> Contender:
        block = uf.wrap(Encoder(size.width, is_stacked=who == "stacked"))
        block.freeze().unfreeze(uf.last_blocks(TRAINABLE))
        trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(FIT_LR / 10))
        if what == "fit":
            return _CachedFits(trainer, (x, y), size.batch, EPOCHS)
        training = Training(block, trainer)
        if who == "stacked":
            return _StackedSteps(training, batches, partial(make, "unrolled", what))
        return TrainerSteps(training, batches)

    setting = f"{size.batches} batches of {size.batch} by {size.tokens} tokens, {size.width} wide"
    return Group(setting, make, 0, warm_runs=1)


class _StackedSteps(TrainerSteps):
    """Steps whose counted work is held to that of the unrolled model."""

    def __init__(
        self,
        training: Training,
        batches: Batches,
        unrolled: Callable[[], Contender],
    ) -> None:
        super().__init__(training, batches)
        self._unrolled = unrolled
        self._faults: list[str] = []

    def counts(self, detour: bool) -> Counts:
        unrolled = self._unrolled()
        unrolled.sample(1)
        ours, theirs = super().counts(detour), unrolled.counts(detour)
        assert theirs is not None
        if ours.work > MOST_WORK * theirs.work:
            self._faults = [f"{ours.work:,} {ours.unit}, where unrolled it takes {theirs.work:,}"]
        return ours

    def faults(self) -> list[str]:
        return self._faults


class _CachedFits(WholeFits):
    """Fits in which each example must pass through the frozen layers once."""

    def faults(self) -> list[str]:
        hits = self._cache.hits if self._cache else 0
        wanted = len(self._data[1]) * (EPOCHS - 1)
        return [] if hits >= wanted else [f"{hits} hits of the cache in a fit, and not {wanted}"]
