"""`Trainer`: the same training on every engine."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, SupportsFloat

import numpy as np

from unifreeze._block import Block
from unifreeze._cache._caching import Caching
from unifreeze._cache._fast import run_around
from unifreeze._cache._forward import Forward, Source, forward_for
from unifreeze._cache._store import Cache
from unifreeze._data import Arrays, BatchIndices, make_batch, read_data
from unifreeze._engines import builder_of, leads, runner_of
from unifreeze._errors import PolicyError, UnifreezeError, require_whole
from unifreeze._policy._schedule import Schedule
from unifreeze._training._distributed import SAVE
from unifreeze._training._loop import Progress, evaluate, train_epoch
from unifreeze._training._losses import check_loss, check_target
from unifreeze._training._norms import check_norm_type, named_norms
from unifreeze._training._train_state import TrainState
from unifreeze._tree._shape_check import shape_check
from unifreeze.backend import Setup
from unifreeze.optim import AdamW
from unifreeze.optim._optimizers import Optimizer

Metrics = dict[str, float]


class Trainer:
    """Trains what is trainable in a block, and follows changes of policy between steps.

    If the whole block was loaded and nothing would train, the first step lifts the default that
    loaded values are frozen. Explicit choices stand.

    Args:
        block: The model.
        loss: "cross_entropy", "binary_cross_entropy", "mse", "model" for the output's own
            `.loss`, or a function `(outputs, y)` in the engine's operations.
        optimizer: One of `uf.optim` (by default `AdamW()`), an Optax transformation, or a
            function from parameters to a torch optimizer or a Gluon trainer.
        schedule: Policies to apply at set epochs or steps.
        clip_norm: The largest total norm of the gradients.
        precision: "bfloat16" computes in that type where the engine has it. Stored values keep
            theirs.
        cache: "auto" computes the frozen prefix once for each example of every `fit`, and "off"
            caches nothing. A `Cache` may be shared and kept, and serves `step` and `evaluate`
            too. "inference" is "auto" with no dropout in the frozen prefix during a `fit`.
        frozen_dropout: With False, the frozen prefix runs as at inference. That changes the
            results, and lets a prefix with dropout be cached.
        seed: With the step, decides the order of the data and dropout.
        device: Where to move the model first. By default the trainer runs where the model is.
    """

    def __init__(
        self,
        block: Block,
        *,
        loss: str | Callable[[Any, Any], Any] = "cross_entropy",
        optimizer: Any = None,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        precision: str = "float32",
        cache: str | Cache = "auto",
        frozen_dropout: bool = True,
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        if not isinstance(block, Block):
            raise UnifreezeError(
                f"Trainer takes a Block, not a {type(block).__name__}. "
                "Call uf.wrap on a model, or uf.build on a spec."
            )
        check_loss(loss)
        _require_one_of("precision", precision, ("float32", "bfloat16"))
        caching = Caching.of(cache, frozen_dropout)
        require_whole("seed", seed, 0)
        if not isinstance(schedule, Schedule | None):
            raise PolicyError("schedule takes a uf.Schedule, as in uf.Schedule({0: policy}).")
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise UnifreezeError(f"clip_norm must be above 0, or None, not {clip_norm!r}.")
        if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
            raise UnifreezeError(f"Call the optimizer: uf.optim.{optimizer.__name__}(lr=1e-3).")
        optimizer = AdamW() if optimizer is None else optimizer
        ours = optimizer if isinstance(optimizer, Optimizer) else None
        place = block._place
        native = None if ours else optimizer
        peers = runner_of(place.backend).peers(start=True)
        setup = Setup(loss, partial(check_target, loss), native, clip_norm, precision, peers)
        self._loss, self._caching, self._frozen_dropout = loss, caching, frozen_dropout
        self._single: dict[Any, Forward] = {}
        self._prefix_notes: Callable[[], list[str]] = list
        self._train_state = TrainState(place, setup, ours, schedule, seed)
        if device is not None:
            builder_of(place.backend).place(place.layer(), str(device))

    @property
    def plan(self) -> str:
        """Which fast paths the last step and the last `fit` took, and why any was off."""
        work = self._train_state.work
        if work is None:
            return "No step has run yet. Fast paths are chosen from the policy and the first batch."
        trainable = sum(item.trainable for item in work.items)
        frozen = sum(item.value.nature == "learnable" for item in work.items) - trainable
        counts = f"{trainable} values train; {frozen} get no gradient and no optimizer state."
        steps = [*self._train_state.stepper.notes(), *self._train_state.kernels._notes]
        return "\n".join([counts, *steps, *self._prefix_notes()])

    def step(self, x: Any, y: Any = None) -> SupportsFloat:
        """Train on one batch, and give its loss without waiting for the device.

        `x` is an array, a tuple of them, or a dict of named inputs.
        """
        state, batch = self._train_state, make_batch(x, y, self._loss)
        forward, indices = self._single_forward(), BatchIndices(batch)
        with shape_check(state.place, batch), state.step(indices) as step:
            if forward is None:
                return state.stepper.step(batch, step.rates, step.seed)
            return forward.train(indices, step.work, step.rates, step.seed)

    def fit(
        self,
        data: Any,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        validation: Any = None,
        progress: bool | None = None,
        callbacks: Iterable[Callable[[Metrics], Any]] = (),
    ) -> list[Metrics]:
        """Train for some more epochs, and give one dict of metrics for each.

        Args:
            data: An `(x, y)` pair of arrays, or any iterable of batches.
            epochs: How many passes to make over it.
            batch_size: For arrays; an iterable makes its own batches.
            shuffle: For arrays: whether each epoch takes them in a new order.
            validation: More such data, which adds "val_loss" and "val_accuracy" to "epoch"
                (counted from 1, across calls) and "loss".
            progress: Whether to show progress. By default, only on a terminal.
            callbacks: Functions that get each epoch's metrics. They may change the policy.
        """
        require_whole("epochs", epochs, 0)
        require_whole("batch_size", batch_size, 1)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, callbacks)):
            raise UnifreezeError("Each callback must be a function of an epoch's metrics.")
        read = partial(read_data, loss=self._loss, batch_size=batch_size, passes=epochs)
        training, held_out = read(data), None if validation is None else read(validation)
        state, caching, peers = (
            self._train_state,
            self._caching_now(),
            self._train_state.setup.peers,
        )
        usage = caching.usage(isinstance(training, Arrays), peers)
        source = Source(training, usage, caching.frozen_dropout, True, epochs)
        forward = self._forward(source)
        scoring = self._forward(replace(source, data=held_out, training=False))
        shown = Progress(
            progress if leads(state.place.backend) else False, state.position.epoch + epochs
        )
        history = []
        self._prefix_notes = forward.notes
        try:
            for _ in range(epochs):
                epoch = state.position.epoch + 1
                order = np.random.default_rng([state.seed, epoch]) if shuffle else None
                batches = shown.track(training.batches(order), epoch, training.count())
                metrics = {"epoch": epoch, "loss": train_epoch(state, forward, batches)}
                if held_out:
                    scores = evaluate(state, scoring, held_out)
                    metrics |= {f"val_{name}": score for name, score in scores.items()}
                shown.report(metrics)
                history.append(metrics)
                for callback in callbacks:
                    callback(metrics)
                forward.recheck()
                scoring.recheck()
        finally:
            self._prefix_notes = forward.notes().copy  # which lets go of its copies of weights
        return history

    def evaluate(self, data: Any, *, batch_size: int = 32) -> Metrics:
        """The "loss" at inference, and the "accuracy" where targets are classes."""
        require_whole("batch_size", batch_size, 1)
        state, examples = self._train_state, read_data(data, self._loss, batch_size)
        run, caching = run_around(state.place), self._caching_now()
        usage = caching.usage(False, state.setup.peers) if run or not caching.automatic else None
        forward = self._forward(Source(examples, usage, True, False))
        return evaluate(state, forward, examples)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write all that `restore` needs to go on as if the run had never stopped."""
        from unifreeze._training._resume import save_trainer

        save_trainer(self._train_state, folder)
        self._train_state.processes.meet(SAVE)  # no process reads the folder before it is written

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Take the values, policy, optimizer state and position that `save` wrote."""
        from unifreeze._training._resume import restore_trainer

        restore_trainer(self._train_state, folder)

    def grad_norms(self, *, prefix: str = "grad", norm_type: float = 2) -> Metrics:
        """The last step's gradient norms before clipping, by path and in total."""
        order, work = check_norm_type(norm_type), self._train_state.work
        if work is None:
            raise UnifreezeError("There are no gradients yet. Call step or fit first.")
        norms = self._train_state.stepper.grad_norms(order)
        paths = ((unit.item.path, norms[unit.key]) for unit in work.units if unit.key in norms)
        return named_norms(paths, prefix, order)

    def _forward(self, source: Source) -> Forward:
        state = self._train_state
        return forward_for(state.place, state.stepper, state.setup, source)

    def _caching_now(self) -> Caching:
        """Within `fast`, its options take the place of this trainer's defaults."""
        own, run = self._caching, run_around(self._train_state.place)
        if run is None:
            return own
        quiet = not (own.frozen_dropout and run._caching.frozen_dropout)
        return replace(run._caching if own.automatic else own, frozen_dropout=not quiet)

    def _single_forward(self) -> Forward | None:
        """Single steps pass the frozen prefix by only where the user has asked for it."""
        run, own = run_around(self._train_state.place), self._caching
        if run is None and self._frozen_dropout and (own.automatic or own.cache is None):
            return None
        forwards, key = (self._single if run is None else run._forwards), self._train_state
        if key not in forwards:
            caching = self._caching_now()
            usage = None if caching.automatic else caching.usage(False, key.setup.peers)
            usage = run._usage if run and own.automatic else usage
            forwards[key] = self._forward(Source(None, usage, caching.frozen_dropout, True))
        self._prefix_notes = forwards[key].notes
        return forwards[key]


def _require_one_of(name: str, given: Any, known: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in known:
        choices = ", ".join(f'"{choice}"' for choice in known)
        raise UnifreezeError(f"{name} takes one of {choices}, not {given!r}.")
