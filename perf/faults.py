"""Faults to plant in unifreeze's side, to show that the gate flags them."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np

import unifreeze as uf
from perf.baselines import Job
from perf.contenders import Batches, Contender, Slowed, TrainerSteps, Training
from unifreeze.backend import Choice, map_leaves

FAULTS = ("gradients", "recompile", "slowdown", "twice", "packing")


def steps_with(
    fault: str | None, make_block: Callable[[], uf.Block], job: Job, batches: Batches
) -> Contender:
    """unifreeze's steps with a fault, or without. No fault changes a loss."""
    block = trained = make_block()
    groups: dict[Any, Any] = {}
    if fault == "gradients":
        # The classic false freeze: every gradient is computed, and a rate of zero discards it.
        frozen = [path for path, flag in block.get_trainable().items() if not flag]
        if frozen:
            trained, groups = make_block().unfreeze(frozen), {tuple(frozen): {"lr": 0.0}}
    optimizer = uf.optim.AdamW(job.lr, weight_decay=job.weight_decay, groups=groups)
    training = Training(block, uf.Trainer(trained, optimizer=optimizer))
    if fault == "recompile":
        forget, step = _FORGETTING[block.engine], training.step

        def recompiling(x: Any, y: Any) -> Any:
            forget(block, training.trainer)
            return step(x, y)

        training.step = recompiling
    if fault == "twice":
        batches = [map_leaves(lambda a: np.concatenate([a, a]), batch) for batch in batches]
    steps = TrainerSteps(training, batches)
    return Slowed(steps, 0.15) if fault == "slowdown" else steps


def pack_without_size() -> None:
    """Release 0.1's convolutions: always packed, and for no size of input."""
    import torch

    name = "_reorder_convolution_weight"
    pack = getattr(torch.ops.mkldnn, name)
    setattr(torch.ops.mkldnn, name, lambda *arguments: pack(*arguments[:-1]))
    patch.object(Choice, "settled", "packed").start()


def _forget_on_torch(block: uf.Block, trainer: uf.Trainer) -> None:
    import torch

    torch.compiler.reset()
    block.native.compile(backend="eager")


def _forget_on_jax(block: uf.Block, trainer: uf.Trainer) -> None:
    import jax

    jax.clear_caches()


def _forget_on_mxnet(block: uf.Block, trainer: uf.Trainer) -> None:
    stepper: Any = trainer._train_state.stepper
    if trainer._train_state.work is not None:
        stepper._programs.known.clear()


_FORGETTING = {"torch": _forget_on_torch, "jax": _forget_on_jax, "mxnet": _forget_on_mxnet}
