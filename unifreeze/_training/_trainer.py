"""`Trainer`: the same training on every engine."""

import os
from collections.abc import Iterable
from numbers import Real
from typing import SupportsFloat

from unifreeze._block import Block, require_block
from unifreeze._cache._store import Cache
from unifreeze._engines import builder_of, runner_of
from unifreeze._errors import UnifreezeError, require_whole
from unifreeze._policy._schedule import Schedule
from unifreeze._prefix._options import Caching
from unifreeze._prefix._runners import Runners
from unifreeze._training._checks import Targets
from unifreeze._training._distributed import Doing
from unifreeze._training._evaluation import Measures, evaluate, metric_names, read_measures
from unifreeze._training._loop import Callback, FitOptions, Metrics, run_fit, train_step
from unifreeze._training._losses import read_loss
from unifreeze._training._norms import check_norm_type, named_norms
from unifreeze._training._stages import require_schedule
from unifreeze._training._stopping import Watch
from unifreeze._training._train_state import TrainState
from unifreeze.backend import Setup
from unifreeze.backend._step import Loss
from unifreeze.data._batches import Arrays, Stream, is_own_loss, make_batch
from unifreeze.data._padded import read_examples
from unifreeze.losses import CrossEntropy
from unifreeze.optim import AdamW
from unifreeze.optim._optimizers import Optimizer


class Trainer:
    """Trains what is trainable in a block, and follows changes of policy between steps.

    If the whole block was loaded and nothing would train, the first step lifts the default that
    loaded values are frozen. Explicit choices stand.

    Args:
        block: The model.
        loss: "cross_entropy", "binary_cross_entropy", "mse", "causal_lm", "model" for the
            output's own `.loss`, one of `uf.losses`, or a function `(outputs, y)` in `uf.ops` or
            the engine's operations. That may give a dict with "loss" and parts to be logged.
        optimizer: One of `uf.optim` (by default `AdamW()`), an Optax transformation, or a
            function from parameters to a torch optimizer or a Gluon trainer.
        schedule: Policies to apply at set epochs or steps.
        clip_norm: The largest total norm of the gradients.
        precision: "bfloat16" computes in that type where the engine has it. Stored values keep
            theirs.
        cache: "auto" computes the frozen prefix once for each example of every `fit`, and "off"
            caches nothing. A `Cache` may be shared and kept, and serves `step` and `evaluate`
            too. "inference" is "auto" with `frozen_dropout=False`.
        frozen_dropout: With False, the frozen prefix runs as at inference. That changes the
            results, and lets a prefix with dropout be cached.
        skip_padding: On the batches of a model that takes an `attention_mask`, None skips the
            masked positions wherever nobody can see them. True says that you ignore those of
            the outputs. False never skips them.
        seed: With the step, decides the order of the data and dropout.
        device: Where to move the model first. By default the trainer runs where the model is.
        accumulate: How many batches make one update, which is that of their joined batch. Steps
            of schedules and rates count updates.
        metrics: Functions `(outputs, y)` by name, which get NumPy arrays for a whole data set.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> x, y = np.eye(4), np.array([0, 1, 0, 1])
        >>> trainer = uf.Trainer(net.freeze("body"), optimizer=uf.optim.AdamW(lr=0.1))
        >>> history = trainer.fit((x, y), epochs=30)
        >>> trainer.evaluate((x, y))["accuracy"]
        1.0
    """

    def __init__(
        self,
        block: Block,
        *,
        loss: Loss = "cross_entropy",
        optimizer: object = None,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        precision: str = "float32",
        cache: str | Cache = "auto",
        frozen_dropout: bool = True,
        skip_padding: bool | None = None,
        seed: int = 0,
        device: str | None = None,
        accumulate: int = 1,
        metrics: Measures | None = None,
    ) -> None:
        require_block(block, "Trainer")
        loss = read_loss(loss, block._place)
        self._measures = read_measures(metrics)
        require_whole("accumulate", accumulate, 1)
        if not isinstance(precision, str) or precision not in ("float32", "bfloat16"):
            raise UnifreezeError(
                f'precision takes one of "float32", "bfloat16", not {precision!r}.'
            )
        caching = Caching.of(cache, frozen_dropout, skip_padding)
        require_whole("seed", seed, 0)
        require_schedule(schedule)
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise UnifreezeError(f"clip_norm must be above 0, or None, not {clip_norm!r}.")
        if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
            raise UnifreezeError(f"Call the optimizer: uf.optim.{optimizer.__name__}(lr=1e-3).")
        optimizer = AdamW() if optimizer is None else optimizer
        ours = optimizer if isinstance(optimizer, Optimizer) else None
        place = block._place
        peers = runner_of(place.backend).peers(start=True)
        targets = Targets(place, loss)
        setup = Setup(
            loss,
            targets.check,
            native_optimizer=None if ours else optimizer,
            clip_norm=clip_norm,
            precision=precision,
            peers=peers,
            logits_shape=loss._logits_shape if isinstance(loss, CrossEntropy) else None,
        )
        self._loss = loss
        self._train_state = TrainState(place, setup, ours, schedule, seed, targets, accumulate)
        stepper = self._train_state.stepper
        self._runners = Runners(place, stepper, setup, caching, measured=bool(self._measures))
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
        lines = [counts, *self._train_state.stepper.notes(), *self._runners.notes()]
        return "\n".join(lines)

    @property
    def history(self) -> list[Metrics]:
        """The metrics of every epoch so far, also after an error or a `restore`."""
        return [dict(metrics) for metrics in self._train_state.history]

    def stop(self) -> None:
        """End the running `fit` after this epoch, in all processes. Call it from a callback."""
        self._train_state.stop_requested = True

    def step(self, x: object, y: object = None) -> SupportsFloat:
        """Train on one batch, and give its loss without waiting for the device.

        Args:
            x: An array, a tuple of them, or a dict of named inputs.
            y: The targets. They may be left out if `x` is a dict that holds "labels".
        """
        return train_step(self._train_state, self._runners, make_batch(x, y, self._loss))

    def fit(
        self,
        data: object,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        validation: object = None,
        progress: bool | None = None,
        callbacks: Iterable[Callback] = (),
        monitor: str = "val_loss",
        mode: str | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        log: str | os.PathLike[str] | None = None,
    ) -> list[Metrics]:
        """Train for some more epochs, and give one dict of metrics for each.

        Args:
            data: An `(x, y)` pair of arrays, a set of examples such as `uf.data.Sequences`, or
                any iterable of batches.
            epochs: How many passes to make over it.
            batch_size: For arrays and sets; an iterable makes its own batches.
            shuffle: For arrays and sets: whether each epoch takes them in a new order.
            validation: More such data, which adds "val_loss" and "val_accuracy" to "epoch"
                (counted from 1, across calls) and "loss".
            progress: Whether to show progress. By default, only on a terminal.
            callbacks: Functions that get each epoch's metrics. They may change the policy.
            monitor: The metric that `patience` and `keep_best` follow.
            mode: "min" or "max". It may be left out for the loss and the accuracy.
            patience: Stop once so many epochs in a row have not improved on the best.
            keep_best: End with the values of the best epoch.
            log: A folder for metrics.csv, and for TensorBoard where that is installed.
        """
        require_whole("epochs", epochs, 0)
        require_whole("batch_size", batch_size, 1)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, callbacks)):
            raise UnifreezeError("Each callback must be a function of an epoch's metrics.")
        training = self._read(data, batch_size, epochs, scored=False)
        held_out = None
        if validation is not None:
            held_out = self._read(validation, batch_size, epochs, scored=True)
        # Only the first step shows which parts a function's loss has, so that checks again.
        parts = [str(monitor).removeprefix("val_")] if is_own_loss(self._loss) else []
        names = metric_names(self._measures, held_out is not None, parts)
        watch = Watch.of(monitor, mode, patience, keep_best, names)
        options = FitOptions(
            training, held_out, epochs, shuffle, self._measures, callbacks, watch, progress, log
        )
        return run_fit(self._train_state, self._runners, options)

    def evaluate(self, data: object, *, batch_size: int = 32) -> Metrics:
        """The "loss" at inference and its parts, the "accuracy" of classes, and the `metrics`."""
        require_whole("batch_size", batch_size, 1)
        state = self._train_state
        examples = self._read(data, batch_size, 1, scored=True)
        with self._runners.for_evaluation(examples) as runner, state.targets.expecting(examples):
            return evaluate(state, runner, examples, self._measures)

    def save(self, folder: str | os.PathLike[str], *, delta: bool = False) -> None:
        """Write all that `restore` needs to go on as if the run had never stopped.

        Args:
            folder: Gets one file, which replaces that of an earlier save.
            delta: Leave out what is frozen and as it was loaded. It restores over the same base.
        """
        from unifreeze._training._resume import save_trainer

        save_trainer(self._train_state, folder, delta)
        # No process may read the folder before it is written.
        self._train_state.processes.all_gather(Doing.SAVE)

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Take the values, policy, optimizer state and position that `save` wrote."""
        from unifreeze._training._resume import restore_trainer

        restore_trainer(self._train_state, folder)

    def grad_norms(self, *, prefix: str = "grad", norm_type: float = 2) -> Metrics:
        """The last step's gradient norms before clipping, by path and in total."""
        order = check_norm_type(norm_type)
        work = self._train_state.work
        if work is None:
            raise UnifreezeError("There are no gradients yet. Call step or fit first.")
        norms = self._train_state.stepper.grad_norms(order)
        paths = ((unit.item.path, norms[unit.key]) for unit in work.units if unit.key in norms)
        return named_norms(paths, prefix, order)

    def _read(self, data: object, batch_size: int, passes: int, scored: bool) -> Arrays | Stream:
        measured = scored and bool(self._measures)
        skips = self._runners.caching_in_force().skip_padding
        place = self._train_state.place
        return read_examples(place, data, self._loss, batch_size, passes, measured, skips)
