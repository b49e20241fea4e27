"""The training loop: a `fit`, its epochs, their steps, and the progress bar."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple, SupportsFloat

import numpy as np

from unifreeze._engines import is_main_process
from unifreeze._prefix._runners import Runners
from unifreeze._training._checks import must_merge_last_batch
from unifreeze._training._distributed import Doing
from unifreeze._training._evaluation import Measures, evaluate, metric_names, require_own_names
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._logs import Log
from unifreeze._training._position import Mean, add_each, values_of
from unifreeze._training._replay import Replay, is_marked
from unifreeze._training._stopping import Watch, require_metric
from unifreeze._training._train_state import Step, TrainState
from unifreeze._tree._shape_check import shape_check
from unifreeze.backend import Batch, PrefixRunner
from unifreeze.data._augmented import augmenting
from unifreeze.data._batches import Arrays, BatchIndices, Stream, arrays_in

Metrics = dict[str, float]
Callback = Callable[[Metrics], object]


@dataclass(frozen=True)
class FitOptions:
    """The arguments of one `Trainer.fit`, checked."""

    training: Arrays | Stream
    held_out: Arrays | Stream | None
    epochs: int
    shuffle: bool
    measures: Measures
    callbacks: Sequence[Callback]
    watch: Watch | None
    progress: bool | None
    log_folder: str | os.PathLike[str] | None


def run_fit(state: TrainState, runners: Runners, options: FitOptions) -> list[Metrics]:
    """Opens the log and the prefix runners, and trains the epochs with them."""
    is_main = is_main_process(state.place.backend)
    last_epoch = state.position.epoch + options.epochs
    progress = _Progress(options.progress if is_main else False, last_epoch)
    with ExitStack() as stack:
        log = None
        if options.log_folder is not None and is_main:
            names = metric_names(options.measures, validates=options.held_out is not None)
            log = Log(options.log_folder, names, state.position, state.unlogged)
            stack.enter_context(closing(log))
        stack.enter_context(state.targets.expecting(options.training, options.held_out))
        runner, scorer = stack.enter_context(runners.for_fit(options.training, options.held_out))
        return _Fit(state, options, runner, scorer, log, progress).run()


@dataclass(frozen=True)
class _Fit:
    state: TrainState
    options: FitOptions
    runner: PrefixRunner  # of the training data
    scorer: PrefixRunner  # of the validation data
    log: Log | None
    progress: "_Progress"

    def run(self) -> list[Metrics]:
        state = self.state
        state.begin_fit(self.options.training)
        self._follow_best()
        stops = False
        if state.position.closing:  # an earlier fit was cut off, or saved, among the callbacks
            stops = self._close_epoch(dict(state.history[-1]))
        history: list[Metrics] = []
        while len(history) < self.options.epochs and not stops:
            state.position.closing = False
            metrics = self._train_and_score()
            with uninterrupted():
                self._count_epoch(metrics)
                history.append(metrics)
                self.progress.report(metrics)
                stops = self._close_epoch(metrics)
        with uninterrupted():
            self._end()
        return history

    def _follow_best(self) -> None:
        """Takes over the best epoch of an earlier `fit`, if it is of this model and this data."""
        state, options = self.state, self.options
        if options.watch is None:
            state.best = None
            return
        earlier = state.best
        if earlier and earlier.misfit(state.place.scope()):
            earlier = None
        if earlier and options.held_out and not state.position.batch:
            scores = evaluate(state, self.scorer, options.held_out, options.measures)
            if not earlier.is_of(scores["loss"], state.history):
                earlier = None
        scored_on = options.training
        if options.held_out and options.watch.monitor.startswith("val_"):
            scored_on = options.held_out
        state.best = options.watch.tracker(earlier, scored_on.fingerprint(), state.position.closing)

    def _train_and_score(self) -> Metrics:
        """Runs one epoch, or what is left of it, and then the validation."""
        if self.options.callbacks or self.options.held_out:  # either may run the user's code
            self.runner.recheck()
            self.scorer.recheck()
        epoch = self.state.position.epoch + 1
        self.runner.observed.epochs.add(epoch)
        batches = self._batches_left(epoch)
        loss = train_epoch(self.state, self.runner, batches, self.log, self._check_names)
        metrics = {"epoch": epoch, "loss": loss, **values_of(self.state.position.epoch_parts)}
        if self.options.held_out:
            scores = evaluate(self.state, self.scorer, self.options.held_out, self.options.measures)
            metrics |= {f"val_{name}": score for name, score in scores.items()}
        return metrics

    def _check_names(self) -> None:
        """Checks the names of the metrics against the parts that the last step's loss had."""
        options, parts = self.options, self.state.stepper.parts
        require_own_names(options.measures, parts)
        if options.watch:
            known = metric_names(options.measures, options.held_out is not None, parts)
            require_metric(options.watch.monitor, known)

    def _batches_left(self, epoch: int) -> Iterator[BatchIndices]:
        state, data = self.state, self.options.training
        if isinstance(data, Arrays):
            for array in augmenting(arrays_in(data.whole)):
                array.begin_epoch(epoch)
        if isinstance(data, Arrays) and data.leaves_one:
            merges = must_merge_last_batch(state.place, data, state.may_release())
            data = replace(data, merges_last=merges)

        def read() -> Iterator[BatchIndices]:
            order = np.random.default_rng([state.seed, epoch]) if self.options.shuffle else None
            return data.batches(order)

        batches = state.replay.batches_left(state.position, data, read)
        count = data.count()
        return self.progress.track(batches, epoch, count - state.position.batch if count else count)

    def _count_epoch(self, metrics: Metrics) -> None:
        """Enters a scored epoch in the best, the history and the log: in all of them, or none."""
        state, watch = self.state, self.options.watch
        if watch and state.best:
            scope = state.place.scope() if watch.keeps else None
            state.best.note(watch.score(metrics), state.position.epoch + 1, scope)
        state.end_epoch(metrics, list(map(_name_of, self.options.callbacks)))
        if self.log:
            scores = {
                name if name.startswith("val_") else f"epoch_{name}": x
                for name, x in metrics.items()
                if name != "epoch"
            }
            self.log.add(state.position.step, state.position.epoch, scores)
            self.log.flush()

    def _close_epoch(self, metrics: Metrics) -> bool:
        """Gives the last epoch to the callbacks that have not had it. Says whether to stop."""
        state, watch = self.state, self.options.watch
        with uninterrupted():
            _call_uncalled(self.options.callbacks, state.position.uncalled, metrics)
        out_of_patience = bool(watch and state.best and watch.has_run_out(state.best))
        stops = state.stop_requested or out_of_patience
        return any(flag for (flag,) in state.processes.all_gather(Doing.EPOCH_END, (stops,)))

    def _end(self) -> None:
        """Goes back to the values of the best epoch, if they were kept."""
        state, watch = self.state, self.options.watch
        ends_epoch = state.position.closing
        state.position.closing = False
        if not (watch and watch.keeps and ends_epoch):
            return
        if state.best and state.best.epoch != state.position.epoch:
            state.best.restore(state.place.scope())


def _call_uncalled(callbacks: Sequence[Callback], uncalled: list[str], metrics: Metrics) -> None:
    """Calls the last callbacks, as far as they have the last names, and strikes the names off."""
    names = list(map(_name_of, callbacks))
    while uncalled and names[-len(uncalled) :] != uncalled:
        del uncalled[0]  # this fit no longer has that callback
    for callback in callbacks[len(callbacks) - len(uncalled) :]:
        name = uncalled.pop(0)  # first, since it may save the run
        try:
            callback(metrics)
        except Exception:
            uncalled.insert(0, name)  # so that a failed save, say, is tried again
            raise


def _name_of(callback: Callback) -> str:
    return getattr(callback, "__name__", type(callback).__name__)


def train_step(state: TrainState, runners: Runners, batch: Batch) -> SupportsFloat:
    """Trains on one batch outside a `fit`, and gives its loss without waiting for the device."""
    if state.schedule is not None:
        state.refuse_stages_by_epoch()
    runner = runners.for_step()
    with shape_check(state.place, batch), state.step(BatchIndices(batch)) as step:
        loss = runner.train(step.work, step.batch, None, step.rates, step.seed)
    if state.stepper.synchronous:
        state.finiteness.read(step.number, loss)
    else:
        state.finiteness.read_later(step.number, loss, batch)
    return loss


def train_epoch(
    state: TrainState,
    runner: PrefixRunner,
    batches: Iterable[BatchIndices],
    log: Log | None,
    after_first_step: Callable[[], None] = lambda: None,
) -> float:
    """Trains on the batches that are left of the present epoch, and gives its mean loss."""
    position, processes = state.position, state.processes
    losses = _Losses(state, log)
    # Only where batches add up does a step need to know that it is the last, by reading ahead.
    if state.accumulate > 1:
        flagged = _flag_last(batches, state.replay)
    else:
        flagged = ((indices, False) for indices in batches)
    try:
        for number, (indices, last) in enumerate(flagged):
            own = processes.part(indices, training=True)
            with uninterrupted():
                with shape_check(state.place, indices.source), state.step(own, last) as step:
                    loss = runner.train(step.work, step.batch, own.rows, step.rates, step.seed)
                position.batch += 1
                if is_marked(position.batch):
                    state.replay.note(position, indices)
                weight = _weight(state, indices, step)
                losses.waiting.append(_Waiting(loss, state.stepper.parts, weight, step))
                if not number:
                    after_first_step()
                # Reading losses late keeps an asynchronous engine busy, and bounds its queue.
                if len(losses.waiting) > state.stepper.unread:
                    losses.read(leaving=2)
        position.trained = True
    finally:
        with uninterrupted():
            losses.read(leaving=0)
    mean = position.epoch_loss
    total, weight = processes.all_sum(Doing.EPOCH_END, (mean.total, mean.weight))
    return Mean(total, weight, mean.count).value


def _flag_last(
    batches: Iterable[BatchIndices], replay: Replay
) -> Iterator[tuple[BatchIndices, bool]]:
    for indices, following in itertools.pairwise(itertools.chain(batches, [None])):
        assert indices is not None
        replay.ahead = following
        yield indices, following is None


def _weight(state: TrainState, indices: BatchIndices, step: Step) -> float:
    """What a batch's loss is a mean over, unless finding that out would stall a device."""
    if step.targets is not None:
        return step.targets
    labels = indices.source.named.get("labels", indices.source.target)
    on_device = state.stepper.unread and not getattr(labels, "is_cpu", True)
    return indices.size if on_device else state.targets.count(indices)


class _Waiting(NamedTuple):
    loss: SupportsFloat
    parts: Mapping[str, SupportsFloat]
    examples: float  # or targets
    step: Step


class _Losses:
    """The losses that have not been read yet, and so are in neither the mean nor the log."""

    def __init__(self, state: TrainState, log: Log | None) -> None:
        self._state, self._log = state, log
        self.waiting: deque[_Waiting] = deque()

    def read(self, leaving: int) -> None:
        position = self._state.position
        while len(self.waiting) > leaving:
            loss, unread, examples, step = self.waiting.popleft()
            number = self._state.finiteness.read(step.number, loss)
            parts = {name: float(part) for name, part in unread.items()}
            position.epoch_loss.add(number, examples)
            add_each(position.epoch_parts, parts, examples)
            if self._log:
                position.update_loss.add(number, examples)
                add_each(position.update_parts, parts, examples)
                if step.final:
                    self._add_row(self._log, step)
        if self._log:
            self._log.flush()

    def _add_row(self, log: Log, step: Step) -> None:
        position = self._state.position
        figures = {"loss": position.update_loss.value, **values_of(position.update_parts)}
        if step.rates:
            figures["lr"] = step.rates[0]
        log.add(step.number + 1, position.epoch + 1, figures)
        position.update_loss = Mean()
        position.update_parts = {}


class _Progress:
    """On standard error: a line for each epoch, and on a terminal a bar."""

    def __init__(self, wanted: bool | None, last_epoch: int) -> None:
        self._shown = sys.stderr.isatty() if wanted is None else wanted
        self._last_epoch = last_epoch

    def track(
        self, batches: Iterable[BatchIndices], epoch: int, count: int | None
    ) -> Iterator[BatchIndices]:
        if not (self._shown and sys.stderr.isatty()):
            yield from batches
            return
        from rich.console import Console  # slow to import
        from rich.progress import track

        title = f"epoch {epoch}/{self._last_epoch}"
        yield from track(batches, title, count, console=Console(stderr=True), transient=True)

    def report(self, metrics: Mapping[str, float]) -> None:
        if self._shown:
            figures = "  ".join(f"{k} {v:.4f}" for k, v in metrics.items() if k != "epoch")
            print(f"epoch {metrics['epoch']}/{self._last_epoch}  {figures}", file=sys.stderr)
