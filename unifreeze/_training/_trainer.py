"""`Trainer`: the same training on every engine."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, SupportsFloat

import numpy as np

from unifreeze._block import Block
from unifreeze._cache._store import Cache
from unifreeze._engines import builder_of, is_main_process, runner_of
from unifreeze._errors import PolicyError, UnifreezeError, require_whole
from unifreeze._policy._schedule import Schedule
from unifreeze._prefix._options import Caching
from unifreeze._prefix._runners import Runners
from unifreeze._training._checks import Targets, must_merge_last_batch
from unifreeze._training._distributed import EPOCH_END, SAVE
from unifreeze._training._evaluation import Measures, evaluate, read_measures
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._logs import Log
from unifreeze._training._loop import Progress, train_epoch
from unifreeze._training._losses import read_loss
from unifreeze._training._norms import check_norm_type, named_norms
from unifreeze._training._stopping import Watch
from unifreeze._training._train_state import TrainState
from unifreeze._tree._shape_check import shape_check
from unifreeze.backend import PrefixRunner, Setup
from unifreeze.data._batches import Arrays, BatchIndices, Stream, make_batch, read_data
from unifreeze.losses import CrossEntropy
from unifreeze.optim import AdamW
from unifreeze.optim._optimizers import Optimizer

Metrics = dict[str, float]
Callback = Callable[[Metrics], object]


class Trainer:
    """Trains what is trainable in a block, and follows changes of policy between steps.

    If the whole block was loaded and nothing would train, the first step lifts the default that
    loaded values are frozen. Explicit choices stand.

    Args:
        block: The model.
        loss: "cross_entropy", "binary_cross_entropy", "mse", "causal_lm", "model" for the
            output's own `.loss`, one of `uf.losses`, or a function `(outputs, y)` in `uf.ops` or
            the engine's operations.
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
        loss: str | Callable[[Any, Any], Any] = "cross_entropy",
        optimizer: Any = None,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        precision: str = "float32",
        cache: str | Cache = "auto",
        frozen_dropout: bool = True,
        seed: int = 0,
        device: str | None = None,
        accumulate: int = 1,
        metrics: Measures | None = None,
    ) -> None:
        if not isinstance(block, Block):
            raise UnifreezeError(
                f"Trainer takes a Block, not a {type(block).__name__}. "
                "Call uf.wrap on a model, or uf.build on a spec."
            )
        loss, self._measures = read_loss(loss), read_measures(metrics)
        require_whole("accumulate", accumulate, 1)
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
        targets = Targets(place, loss)
        shape = loss._logits_shape if isinstance(loss, CrossEntropy) else None
        setup = Setup(loss, targets.check, native, clip_norm, precision, peers, logits_shape=shape)
        self._loss = loss
        self._train_state = TrainState(place, setup, ours, schedule, seed, targets, accumulate)
        self._runners = Runners(place, self._train_state.stepper, setup, caching)
        self._stopping = self._has_fit = False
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
        self._stopping = True

    def step(self, x: Any, y: Any = None) -> SupportsFloat:
        """Train on one batch, and give its loss without waiting for the device.

        Args:
            x: An array, a tuple of them, or a dict of named inputs.
            y: The targets. They may be left out if `x` is a dict that holds "labels".
        """
        state, batch = self._train_state, make_batch(x, y, self._loss)
        if state.schedule and not self._has_fit:
            self._refuse_epochs(state.schedule)
        runner, indices = self._runners.for_step(), BatchIndices(batch)
        with shape_check(state.place, batch), state.step(indices) as step:
            loss = runner.train(step.work, batch, None, step.rates, step.seed)
        if state.stepper.synchronous:
            state.finiteness.read(step.number, loss)
        else:
            state.finiteness.glance(step.number, loss, batch)
        return loss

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
        monitor: str = "val_loss",
        mode: str | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        log: str | os.PathLike[str] | None = None,
    ) -> list[Metrics]:
        """Train for some more epochs, and give one dict of metrics for each.

        Args:
            data: An `(x, y)` pair of arrays, a set of examples, or any iterable of batches.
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
        read = partial(read_data, loss=self._loss, batch_size=batch_size, passes=epochs)
        training, held_out = read(data), None if validation is None else read(validation)
        state, names = self._train_state, ("loss", "accuracy", *self._measures)
        known = ["loss", *(f"val_{name}" for name in names if held_out)]
        watch = Watch.of(monitor, mode, patience, keep_best, known)
        leading, history = is_main_process(state.place.backend), list[Metrics]()
        shown = Progress(progress if leading else False, state.position.epoch + epochs)
        with ExitStack() as stack:
            book = None
            if log is not None and leading:
                book = Log(log, known[1:], state.position, state.unlogged)
                stack.enter_context(closing(book))
            stack.enter_context(state.targets.expecting(training, held_out))
            runner, scoring = stack.enter_context(self._runners.for_fit(training, held_out))
            state.begin_fit(training)
            self._follow_best(watch, training, held_out, scoring)
            self._stopping, self._has_fit = False, True
            # An earlier call may have been cut off, or saved, among the callbacks of an epoch.
            stops = state.position.closing and self._close_epoch(callbacks, watch)
            while len(history) < epochs and not stops:
                state.position.closing = False
                runner.recheck()
                scoring.recheck()
                epoch = state.position.epoch + 1
                batches = self._batches(training, epoch, shuffle, shown)
                metrics = {"epoch": epoch, "loss": train_epoch(state, runner, batches, book)}
                if held_out:
                    scores = evaluate(state, scoring, held_out, self._measures)
                    metrics |= {f"val_{name}": score for name, score in scores.items()}
                with uninterrupted():
                    self._count_epoch(metrics, callbacks, watch, book)
                    history.append(metrics)
                    shown.report(metrics)
                    stops = self._close_epoch(callbacks, watch, metrics)
            with uninterrupted():
                self._end_fit(keep_best)
        return history

    def evaluate(self, data: Any, *, batch_size: int = 32) -> Metrics:
        """The "loss" at inference, the "accuracy" where targets are classes, and the `metrics`."""
        require_whole("batch_size", batch_size, 1)
        state, examples = self._train_state, read_data(data, self._loss, batch_size)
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
        self._train_state.processes.all_gather(
            SAVE
        )  # no process reads the folder before it is written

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

    def _follow_best(
        self,
        watch: Watch | None,
        training: Arrays | Stream,
        held_out: Arrays | Stream | None,
        scoring: PrefixRunner,
    ) -> None:
        """Takes over the best epoch of an earlier `fit`, if it is of this model and this data."""
        state, earlier = self._train_state, self._train_state.best
        if watch is None:
            state.best = None
            return
        if earlier and earlier.misfit(state.place.scope()):
            earlier = None
        if earlier and held_out and not state.position.batch:
            now = evaluate(state, scoring, held_out, self._measures)["loss"]
            earlier = earlier if earlier.is_of(now, state.history) else None
        scored_on = held_out if held_out and watch.monitor != "loss" else training
        state.best = watch.tracker(earlier, scored_on.fingerprint(), state.position.closing)

    def _batches(
        self, data: Arrays | Stream, epoch: int, shuffle: bool, shown: Progress
    ) -> Iterator[BatchIndices]:
        """Those that are left of an epoch."""
        state = self._train_state
        if isinstance(data, Arrays) and data.leaves_one:
            data = replace(
                data, joins=must_merge_last_batch(state.place, data, state.may_release())
            )

        def read() -> Iterator[BatchIndices]:
            return data.batches(np.random.default_rng([state.seed, epoch]) if shuffle else None)

        rest, count = state.replay.rest(state.position, data, read), data.count()
        return shown.track(rest, epoch, count and count - state.position.batch)

    def _count_epoch(
        self, metrics: Metrics, callbacks: Sequence[Callback], watch: Watch | None, log: Log | None
    ) -> None:
        """Enters a scored epoch in the best, the history and the log: in all of them, or none."""
        state = self._train_state
        if watch and state.best:
            scope = state.place.scope() if watch.keeps else None
            state.best.note(watch.score(metrics), state.position.epoch + 1, scope)
        state.end_epoch(metrics, list(map(_name_of, callbacks)))
        if log:
            scores = {name: x for name, x in metrics.items() if name.startswith("val_")}
            scores["epoch_loss"] = metrics["loss"]
            log.add(state.position.step, state.position.epoch, scores)
            log.flush()

    def _close_epoch(
        self, callbacks: Sequence[Callback], watch: Watch | None, metrics: Metrics | None = None
    ) -> bool:
        """Gives the last epoch to the callbacks that have not had it. Says whether to stop."""
        state = self._train_state
        uncalled, metrics = state.position.uncalled, metrics or self.history[-1]
        due = callbacks[-len(uncalled) :] if uncalled else ()
        with uninterrupted():
            if list(map(_name_of, due)) == uncalled:
                for callback in due:
                    del uncalled[0]  # first, since it may save the run
                    callback(metrics)
            uncalled.clear()
        stopping = self._stopping or bool(watch and state.best and watch.has_run_out(state.best))
        return any(flag for (flag,) in state.processes.all_gather(EPOCH_END, (stopping,)))

    def _end_fit(self, keep_best: bool) -> None:
        state = self._train_state
        position, best = state.position, state.best
        ends_epoch, position.closing = position.closing, False
        if keep_best and ends_epoch and best and best.epoch != position.epoch:
            best.restore(state.place.scope())

    def _refuse_epochs(self, schedule: Schedule) -> None:
        later = schedule._between(self._train_state.position.epoch, math.inf)._rules
        if schedule._unit == "epoch" and later:
            raise PolicyError(
                "This schedule goes by epochs, which only fit counts, so under step its later "
                'stages would never apply. Make it with unit="step", or apply schedule.at(n) '
                "yourself."
            )
        self._has_fit = True  # once is enough


def _name_of(callback: Callback) -> str:
    return getattr(callback, "__name__", type(callback).__name__)


def _require_one_of(name: str, given: Any, known: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in known:
        choices = ", ".join(f'"{choice}"' for choice in known)
        raise UnifreezeError(f"{name} takes one of {choices}, not {given!r}.")
