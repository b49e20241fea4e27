"""Running the trials of a search, one after another."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from unifreeze._engines import runner_of
from unifreeze._policy._policy import Policy
from unifreeze._search._progress import Progress
from unifreeze._search._result import SearchResult, Trial, label_of, title_of
from unifreeze._training._loop import Metrics, train_epoch
from unifreeze._training._stopping import Watch
from unifreeze._training._trainer import Trainer
from unifreeze.backend import CacheSession
from unifreeze.data._batches import Arrays, Stream

_BYTES_TO_TRAIN = 3 * 4  # for each element: its gradient and AdamW's two moments, in float32

# Whether a trial should stop, given its latest epoch and the trials that have finished.
IsLosing = Callable[[Metrics, Sequence[Trial]], bool]


@dataclass(frozen=True)
class Course:
    """What a trial's `fit` is given."""

    data: object
    validation: object
    epochs: int
    batch_size: int


@dataclass(frozen=True)
class Candidate:
    """A trial that has yet to run.

    Attributes:
        lr: 0 if `make_trainer` chooses the rate.
        trained: How many values it may change.
        make_trainer: Gives a trainer of a fresh block, under the policy.
        model: Its model's name, in a search of several.
    """

    name: str
    policy: Policy
    lr: float
    trained: int
    course: Course
    make_trainer: Callable[[], Trainer]
    model: str = ""

    @property
    def title(self) -> str:
        return title_of(self.model, self.name)


class Trials:
    """Runs some candidates, and keeps what one trial finds out for the next."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        watch: Watch,
        notes: Sequence[str],
        is_losing: IsLosing | None = None,
    ) -> None:
        self._candidates, self._watch, self._is_losing = candidates, watch, is_losing
        self._done: dict[int, Trial] = {}  # by the place of its candidate
        self._notes = {note: note for note in notes}  # by topic
        self._kept: dict[str, int | None] = {}  # by title, since the rate makes no difference
        # For each model: its kernels, and which calls may skip their padding.
        self._chosen: dict[str, dict[str, str]] = defaultdict(dict)

    def run(self, progress: bool | None) -> SearchResult:
        candidates = self._candidates
        models = [each.model for each in candidates]
        # The shortest frozen prefix goes first, so that the longer ones can go on from its entries.
        order = sorted(
            range(len(candidates)),
            key=lambda at: (models.index(models[at]), -candidates[at].trained),
        )
        shown = Progress(progress, len(candidates), candidates[0].course.epochs)
        with shown.running():
            for place in order:
                candidate = candidates[place]
                label = label_of(candidate.title, candidate.lr)
                try:
                    gc.collect()  # a model is full of circles, and two may not fit in memory
                    shown.begin(label)
                    self._done[place] = self._run_one(candidate, shown)
                    shown.end(self._done[place], self._watch.monitor)
                except BaseException as error:
                    finished = f" These had finished:\n{self._result()}" if self._done else ""
                    error.add_note(f"The search stopped at {label}.{finished}")
                    raise
        gc.collect()
        return self._result()

    def _result(self) -> SearchResult:
        trials = tuple(self._done[place] for place in sorted(self._done))
        return SearchResult(trials, self._watch.monitor, self._watch.sign, [*self._notes.values()])

    def _run_one(self, candidate: Candidate, shown: Progress) -> Trial:
        from unifreeze._summary._parts import snapshot  # rich is slow to import

        trainer, course = candidate.make_trainer(), candidate.course
        state = trainer._train_state
        # Some rates are meant to be too high, and the table says which were.
        state.finiteness.silent = True
        state.setup.kernels.chosen = self._chosen[candidate.model]
        scores: list[float] = []
        times = [time.perf_counter()]

        def end_epoch(metrics: Metrics) -> None:
            times.append(time.perf_counter())
            scores.append(self._watch.score(metrics))
            shown.advance()
            is_losing = self._is_losing and self._is_losing(metrics, list(self._done.values()))
            if is_losing or _diverged(metrics):
                trainer.stop()

        with np.errstate(over="ignore", invalid="ignore"):
            history = trainer.fit(
                course.data,
                epochs=course.epochs,
                batch_size=course.batch_size,
                validation=course.validation,
                progress=False,
                callbacks=[end_epoch],
            )
        tally = snapshot(state.place.scope()).tally
        if plan := trainer._runners.plan():
            self._notes |= plan.obstacles()
        if candidate.title not in self._kept:
            self._kept[candidate.title] = self._count_memory(trainer, course)
        kept = self._kept[candidate.title]
        held = tally.total_bytes + _BYTES_TO_TRAIN * tally.trainable
        diverged = _diverged(history[-1])
        scored = [(score, n) for n, score in enumerate(scores, 1) if math.isfinite(score)]
        score, epoch = (math.nan, None) if diverged or not scored else min(scored)
        return Trial(
            candidate.name,
            candidate.policy,
            candidate.lr,
            score=self._watch.sign * score,
            history=history,
            trainable=tally.trainable,
            seconds=times[-1] - times[0],
            _model=candidate.model,
            _total=tally.total,
            _epoch=epoch,
            _diverged=diverged,
            _stopped=len(history) < course.epochs and not diverged,
            _epoch_seconds=float(np.diff(times).min()),
            _bytes=None if kept is None else held + kept,
        )

    def _count_memory(self, trainer: Trainer, course: Course) -> int | None:
        try:
            examples = trainer._read(course.data, course.batch_size, 1, scored=False)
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
