"""What the trials of a search have in common, and the run of one."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, SupportsFloat

import numpy as np

from unifreeze._block import Block
from unifreeze._errors import DataError, UnifreezeError, require_whole
from unifreeze._policy._policy import Policy
from unifreeze._prefix._options import Caching
from unifreeze._search._memory import kept_for_backward, training_bytes
from unifreeze._search._result import Trial
from unifreeze._training._checks import Finiteness
from unifreeze._training._evaluation import read_measures
from unifreeze._training._losses import read_loss
from unifreeze._training._stopping import Watch
from unifreeze._training._trainer import Metrics, Trainer
from unifreeze.backend import leaves_in
from unifreeze.data._batches import read_data
from unifreeze.optim import AdamW

_OPTIONS = [n for n in inspect.signature(Trainer).parameters if n not in ("block", "optimizer")]


class Trials:
    def __init__(
        self,
        data: Any,
        validation: Any,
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
        self._examples = read_data(data, loss, batch_size)
        held_out = validation is not None and read_data(validation, loss, batch_size)
        measures = read_measures(options.get("metrics"))
        known = ["loss", *(f"val_{name}" for name in ("loss", "accuracy", *measures) if held_out)]
        self.watch: Watch = Watch.of(monitor, mode, None, True, known)
        caching = Caching.of(options.get("cache", "auto"), options.get("frozen_dropout", True))
        self._options: dict[str, Any] = {
            **options,
            "cache": caching.cache or "off",
            "frozen_dropout": caching.frozen_dropout,
            "metrics": {name: partial(_measured, each) for name, each in measures.items()},
        }
        self._fit: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "progress": False}
        self._data, self._validation = data, validation
        self._kept: dict[str, int | None] = {}  # by policy, since the rate makes no difference
        self._notes: dict[str, str] = {}  # by topic

    def check(self, block: Block) -> None:
        """The options that only a trainer can judge."""
        Trainer(block, **{name: x for name, x in self._options.items() if name != "device"})

    def notes(self) -> list[str]:
        return list(self._notes.values())

    def run(
        self, block: Block, name: str, policy: Policy, lr: float, advance: Callable[[], None]
    ) -> Trial:
        from unifreeze._summary._parts import snapshot  # rich is slow to import

        trainer = Trainer(block.apply_policy(policy), optimizer=AdamW(lr), **self._options)
        trainer._train_state.finiteness = _Quiet()
        scores, times = list[float](), [time.perf_counter()]

        def end_epoch(metrics: Metrics) -> None:
            times.append(time.perf_counter())
            scores.append(self.watch.score(metrics))
            advance()
            if _diverged(metrics):
                trainer.stop()

        with np.errstate(over="ignore", invalid="ignore"):
            history = trainer.fit(
                self._data, validation=self._validation, callbacks=[end_epoch], **self._fit
            )
        tally = snapshot(block._place.scope()).tally
        if plan := trainer._runners.plan():
            self._notes |= plan.obstacles()
        if name not in self._kept:
            self._kept[name] = self._count_memory(trainer)
        diverged = _diverged(history[-1])
        scored = [(score, n) for n, score in enumerate(scores, 1) if math.isfinite(score)]
        score, epoch = (math.nan, None) if diverged or not scored else min(scored)
        return Trial(
            *(name, policy, lr, self.watch.sign * score, history, tally.trainable),
            seconds=times[-1] - times[0],
            _total=tally.total,
            _epoch=epoch,
            _diverged=diverged,
            _epoch_seconds=float(np.diff(times).min()),
            _bytes=training_bytes(tally.total_bytes, tally.trainable, self._kept[name]),
        )

    def _count_memory(self, trainer: Trainer) -> int | None:
        try:
            return kept_for_backward(trainer, self._examples)
        except Exception as error:  # a model that trains may still refuse to be watched
            self._notes["memory"] = f"Memory could not be counted: {error!r:.200}"
            return None


class _Quiet(Finiteness):
    """Some rates are meant to be too high, and the table says which were."""

    def read(self, step: int, loss: SupportsFloat) -> float:
        return float(loss)


def _diverged(metrics: Metrics) -> bool:
    return not math.isfinite(metrics["loss"] + metrics.get("val_loss", 0))


def _measured(measure: Callable[[Any, Any], Any], outputs: Any, y: Any) -> Any:
    """Many metrics, such as scikit-learn's, raise on the outputs of a model that has diverged."""
    try:
        return measure(outputs, y)
    except Exception:
        if all(np.isfinite(leaf).all() for leaf in leaves_in(outputs) if leaf is not None):
            raise
        return math.nan
