"""What the trials of a search have in common, a fresh block for each, and the run of one."""

import inspect
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from unifreeze._block import Block, require_block
from unifreeze._digests import array_digest
from unifreeze._engines import runner_of
from unifreeze._errors import DataError, UnifreezeError, listing, require_whole
from unifreeze._policy._policy import Policy
from unifreeze._prefix._options import Caching
from unifreeze._search._result import Trial
from unifreeze._training._evaluation import Measure, metric_names, read_measures
from unifreeze._training._loop import Metrics, train_epoch
from unifreeze._training._losses import read_loss
from unifreeze._training._stopping import Watch
from unifreeze._training._trainer import Trainer
from unifreeze._tree._scan import Use
from unifreeze.backend import CacheSession, leaves_in
from unifreeze.data._batches import Arrays, Stream, read_data
from unifreeze.data._padded import sequences_in
from unifreeze.optim import AdamW

_OPTIONS = [n for n in inspect.signature(Trainer).parameters if n not in ("block", "optimizer")]
_BYTES_TO_TRAIN = 3 * 4  # for each element: its gradient and AdamW's two moments, in float32
_ANEW = "Load, build or deep-copy the model inside make_block"
_LAZY = (
    "Values without a shape yet, here {}, are drawn anew in each trial, which adds noise to the "
    "scores. Run the model once inside make_block."
)


class Trials:
    """Checks the arguments of a search, and runs its trials with them."""

    def __init__(
        self,
        data: object,
        validation: object,
        epochs: int,
        batch_size: int,
        monitor: str,
        mode: str | None,
        options: Mapping[str, Any],
    ) -> None:
        if "optimizer" in options:
            raise UnifreezeError("Each trial uses AdamW, so search takes no optimizer. Pass lrs=.")
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise UnifreezeError(
                f'search has no option "{unknown[0]}". It hands these to each Trainer: '
                f"{', '.join(_OPTIONS)}."
            )
        require_whole("epochs", epochs, 1)
        require_whole("batch_size", batch_size, 1)
        if isinstance(data, Iterator) or isinstance(validation, Iterator):
            raise DataError(
                "An iterator can be read only once, but every trial needs the data and the "
                "validation data. Pass arrays, a list or a DataLoader."
            )
        loss = read_loss(options.get("loss", "cross_entropy"))
        for each in (data,) if validation is None else (data, validation):
            if not sequences_in(each):  # which are read for a model
                read_data(each, loss, batch_size)  # so that a fault shows before any trial
        measures = read_measures(options.get("metrics"))
        known = metric_names(measures, validates=validation is not None)
        watch = Watch.of(monitor, mode, patience=None, keep_best=True, known=known)
        assert watch is not None
        self.watch = watch
        caching = Caching.of(options.get("cache", "auto"), options.get("frozen_dropout", True))
        self._options: dict[str, Any] = {
            **options,
            "cache": caching.cache or "off",
            "frozen_dropout": caching.frozen_dropout,
            "metrics": {name: partial(_measured, each) for name, each in measures.items()},
        }
        self._epochs, self._batch_size = epochs, batch_size
        self._data, self._validation = data, validation
        self._kept: dict[str, int | None] = {}  # by policy, since the rate makes no difference
        self._notes: dict[str, str] = {}  # by topic
        self._chosen: dict[str, str] = {}  # kernels, and which calls may skip their padding

    def check(self, block: Block) -> None:
        """Checks the options that only a trainer can judge."""
        Trainer(block, **{name: x for name, x in self._options.items() if name != "device"})

    def notes(self) -> list[str]:
        return list(self._notes.values())

    def run(
        self, block: Block, name: str, policy: Policy, lr: float, advance: Callable[[], None]
    ) -> Trial:
        from unifreeze._summary._parts import snapshot  # rich is slow to import

        trainer = Trainer(block.apply_policy(policy), optimizer=AdamW(lr), **self._options)
        # Some rates are meant to be too high, and the table says which were.
        trainer._train_state.finiteness.silent = True
        # The trials are of one model, so what one has found out holds for the next.
        trainer._train_state.setup.kernels.chosen = self._chosen
        scores: list[float] = []
        times = [time.perf_counter()]

        def end_epoch(metrics: Metrics) -> None:
            times.append(time.perf_counter())
            scores.append(self.watch.score(metrics))
            advance()
            if _diverged(metrics):
                trainer.stop()

        with np.errstate(over="ignore", invalid="ignore"):
            history = trainer.fit(
                self._data,
                epochs=self._epochs,
                batch_size=self._batch_size,
                validation=self._validation,
                progress=False,
                callbacks=[end_epoch],
            )
        tally = snapshot(block._place.scope()).tally
        if plan := trainer._runners.plan():
            self._notes |= plan.obstacles()
        if name not in self._kept:
            self._kept[name] = self._count_memory(trainer)
        kept = self._kept[name]
        held = tally.total_bytes + _BYTES_TO_TRAIN * tally.trainable
        diverged = _diverged(history[-1])
        scored = [(score, n) for n, score in enumerate(scores, 1) if math.isfinite(score)]
        score, epoch = (math.nan, None) if diverged or not scored else min(scored)
        return Trial(
            name,
            policy,
            lr,
            score=self.watch.sign * score,
            history=history,
            trainable=tally.trainable,
            seconds=times[-1] - times[0],
            _total=tally.total,
            _epoch=epoch,
            _diverged=diverged,
            _epoch_seconds=float(np.diff(times).min()),
            _bytes=None if kept is None else held + kept,
        )

    def _count_memory(self, trainer: Trainer) -> int | None:
        try:
            examples = trainer._read(self._data, self._batch_size, 1, scored=False)
            return _kept_for_backward(trainer, examples)
        except Exception as error:  # a model that trains may still refuse to be watched
            self._notes["memory"] = f"Memory could not be counted: {error!r:.200}"
            return None


def _kept_for_backward(trainer: Trainer, data: Arrays | Stream) -> int | None:
    """The bytes that the engine is seen to keep in one more step, or None if it cannot tell.

    They are counted, since the process's size would follow the cache and the order of the trials.
    """
    state, caching = trainer._train_state, trainer._runners.caching
    meter = runner_of(state.place.backend).meter()
    if meter is None:
        return None
    session = None
    if caching.cache:
        processes = state.setup.peers.size if state.setup.peers else 1
        session = _Uncounted(caching.cache, automatic=False, finite=True, processes=processes)
    runner = trainer._runners.runner(session, caching, data)
    step = partial(train_epoch, state, runner, [next(data.batches(None))], None)
    return meter.profile(state.place.runnable().native, step).activation_bytes


class _Uncounted(CacheSession):
    """Counts no hits or misses, for a step that is no part of a trial."""

    def count(self, hits: int, misses: int) -> None:
        pass


def _diverged(metrics: Metrics) -> bool:
    return not math.isfinite(metrics["loss"] + metrics.get("val_loss", 0))


def _measured(measure: Measure, outputs: object, y: object) -> object:
    """A metric, or NaN if it raises on a diverged model's outputs, as scikit-learn's do."""
    try:
        return measure(outputs, y)
    except Exception:
        if all(np.isfinite(leaf).all() for leaf in leaves_in(outputs) if leaf is not None):
            raise
        return math.nan


def made_by(make_block: object) -> Block:
    """Calls the user's function, and checks what it gives."""
    if not callable(make_block) or hasattr(make_block, "parameters"):
        raise UnifreezeError(
            f"make_block takes a function that makes the model, not a {type(make_block).__name__}, "
            "since each trial needs its own. Pass one such as lambda: uf.load(...)."
        )
    return require_block(make_block(), "From make_block, search")


class FreshBlocks:
    """Makes the trials' blocks, and sees that each starts as the first one did.

    `trained` has the paths of the values that some trial changes.
    """

    def __init__(
        self, make_block: Callable[[], Block], first: Block, trained: Collection[str]
    ) -> None:
        self._make_block = make_block
        uses = _uses(first)
        self._shapes = {path: use.value.shape for path, use in uses.items()}
        held = {p: use for p, use in uses.items() if use.value.shape is not None}
        new = (path for path, use in held.items() if not use.entry.record.loaded)
        self._starts = {path: held[path].value.read() for path in new}
        loaded = (path for path in held if path in trained and path not in self._starts)
        self._digests = {path: array_digest(held[path].value.read()) for path in loaded}
        lazy = [path for path in uses if path not in held]
        self.notes = [_LAZY.format(listing(lazy, 2))] if lazy else []
        # Only while these live is their identity their own. The rest of the model can go.
        self._first = {path: use.value for path, use in uses.items() if path in trained}

    def next(self) -> Block:
        block = made_by(self._make_block)
        uses = _uses(block)
        taken = {value.identity for value in self._first.values()}
        if shared := [path for path, use in uses.items() if use.value.identity in taken]:
            raise UnifreezeError(
                f'make_block gave the same "{shared[0]}" twice, so one trial would go on from '
                f"where another ended. {_ANEW}."
            )
        self._first = {}
        shapes = {path: use.value.shape for path, use in uses.items()}
        other = sorted(path for path, _ in shapes.items() ^ self._shapes.items())
        if not other:
            digests = self._digests.items()
            other = [path for path, was in digests if array_digest(uses[path].value.read()) != was]
        if other:
            raise UnifreezeError(
                f'make_block gave another "{other[0]}" than the first time, so the trials cannot '
                f"be compared. {_ANEW}, from the same weights, and share no memory with them."
            )
        # An engine's own layers draw other values at each call, which would pass for a difference.
        for path, start in self._starts.items():
            if array_digest(uses[path].value.read()) != array_digest(start):
                uses[path].value.write(start)
        return block


def _uses(block: Block) -> dict[str, Use]:
    return {use.path: use for use in block._place.scope().entries.values()}
