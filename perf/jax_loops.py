"""A head in a hand-written JAX step under `unifreeze_jax.fast`, and `uf.search` on JAX.

The subjects' times leave out the tracing and compiling that they log, which is reported beside.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import unifreeze as uf
import unifreeze_jax as ufj
from perf import workloads
from perf.baselines.jax_encoders import EquinoxEncoder, LinenEncoder, NnxEncoder, Sizes
from perf.contenders import EPOCHS, FIT_LR, Contender, Epochs, Group, _Logged

MINILM = Sizes()


def group_named(name: str, folder: Path) -> Group:
    return search(folder) if name == "search" else own_steps(name)


@dataclass
class OwnLoop:
    """A jitted `update(*state, batch)`, which gives the loss and the parts that it replaces."""

    block: uf.Block
    update: Callable[..., Any]
    state: list[Any]

    def step(self, x: Any, y: Any) -> Any:
        self._loss, *changed = self.update(*self.state, (x, y))
        self.state[: len(changed)] = changed
        return self._loss

    def wait(self) -> None:
        self._loss.block_until_ready()


def _loss(logits: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def on_nnx(sizes: Sizes) -> OwnLoop:
    """A filter for the gradient and the optimizer, and updates in place."""
    model = NnxEncoder(sizes, nnx.Rngs(0))
    block = uf.wrap(model, was_loaded=True, new="head")
    wrt = ufj.nnx_filter(block)

    @partial(nnx.jit, donate_argnums=(0, 1))
    def update(model: Any, optimizer: Any, batch: Any) -> Any:
        def objective(model: Any) -> jax.Array:
            return _loss(model(batch[0]), batch[1])

        loss, grads = nnx.value_and_grad(objective, argnums=nnx.DiffState(0, wrt))(model)
        optimizer.update(model, grads)
        return (loss,)

    return OwnLoop(block, update, [model, nnx.Optimizer(model, optax.adamw(FIT_LR), wrt=wrt)])


def on_linen(sizes: Sizes) -> OwnLoop:
    """A donated `TrainState`, with gradients by everything and masked updates."""
    module = LinenEncoder(sizes)
    variables = module.init(jax.random.key(0), np.zeros((1, 1), "int32"))
    block = uf.wrap(variables, was_loaded=True, new="head")
    tx = ufj.masked(optax.adamw(FIT_LR), block)

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, batch: Any) -> Any:
        def objective(params: Any) -> jax.Array:
            return _loss(state.apply_fn({"params": params}, batch[0]), batch[1])

        loss, grads = jax.value_and_grad(objective)(state.params)
        return loss, state.apply_gradients(grads=grads)

    state = TrainState.create(apply_fn=module.apply, params=variables["params"], tx=tx)
    return OwnLoop(block, update, [state])


def on_equinox(sizes: Sizes) -> OwnLoop:
    """Equinox's own partition."""
    block = uf.wrap(EquinoxEncoder(sizes, jax.random.key(0)), was_loaded=True, new="head")
    trainable, frozen = eqx.partition(block.native, ufj.mask(block))
    tx = optax.adamw(FIT_LR)

    @eqx.filter_jit
    def update(trainable: Any, state: Any, frozen: Any, batch: Any) -> Any:
        def objective(trainable: Any) -> jax.Array:
            return _loss(jax.vmap(eqx.combine(trainable, frozen))(batch[0]), batch[1])

        loss, grads = eqx.filter_value_and_grad(objective)(trainable)
        updates, state = tx.update(grads, state, trainable)
        return loss, eqx.apply_updates(trainable, updates), state

    return OwnLoop(block, update, [trainable, tx.init(trainable), frozen])


LOOPS = {"nnx": on_nnx, "linen": on_linen, "equinox": on_equinox}


class _LessCompiling(Contender):
    """Runs that each trace and compile anew, timed without that."""

    def __init__(self, run: Callable[[], list[float]], units: int) -> None:
        self.losses, self._run, self._units = [], run, units

    def sample(self, repeats: int) -> float:
        with _Logged() as logged:
            seconds = self._timed(lambda: self.losses.extend(self._run()), repeats)
        return (seconds - logged.compiling / repeats) / self._units


def _fast_epochs(loop: OwnLoop, x: Any, y: Any, size: int) -> list[float]:
    """Ten epochs under a new `fast`, whose cache is empty, in the order of `Epochs`."""
    update = ufj.fast(loop.update, loop.block, batch=len(loop.state))
    fast, means = OwnLoop(loop.block, update, loop.state), []
    for epoch in range(1, EPOCHS + 1):
        order = np.random.default_rng([0, epoch]).permutation(len(y))
        losses = [fast.step(x[rows], y[rows]) for rows in order.reshape(-1, size)]
        means.append(sum(map(float, losses)) / len(losses))
    return means


def own_steps(
    library: str, sizes: Sizes = MINILM, size: int = 32, tokens: int = 64, batches: int = 10
) -> Group:
    rng = np.random.default_rng(0)
    x = rng.integers(0, sizes.words, (size * batches, tokens), "int32")
    y = rng.integers(0, sizes.classes, size * batches, "int32")

    def make(who: str, what: str) -> Contender:
        loop = LOOPS[library](sizes)
        if who == "expert":
            return Epochs(loop, (x, y), size, 2)
        return _LessCompiling(partial(_fast_epochs, loop, x, y, size), EPOCHS)

    setting = f"MiniLM's sizes, {batches} batches of {size} texts of {tokens} tokens"
    return Group(setting, make, 0, warm_runs=1)


def search(folder: Path, depth: int = 12, width: int = 768, examples: int = 1024) -> Group:
    """The default policies at one rate, against the same search with the cache off.

    The layers are plain ones, which compile quickly, since each trial compiles its step.
    """
    workload = workloads.mlp(folder, depth, width)
    data, validation = workload.data(examples), workload.data(examples // 4, seed=1)
    file = folder / "pretrained.safetensors"
    workload.build("jax").save(file)

    def make_block() -> uf.Block:
        return uf.load(file, engine="jax").replace("fc", uf.nn.Linear(width, workloads.CLASSES))

    def scores(cache: str) -> list[float]:
        sizes = {"validation": validation, "lrs": [FIT_LR], "batch_size": examples // 4}
        options: Any = sizes | {"cache": cache, "progress": False}
        return [trial.score for trial in uf.search(make_block, data, **options).trials]

    def make(cache: str, what: str) -> Contender:
        return _LessCompiling(partial(scores, cache), 1)

    setting = f"{depth} layers of width {width}, {examples} examples, three trials"
    return Group(setting, make, 0, warm_runs=1)
