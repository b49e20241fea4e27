"""A trainer's state, which keeps its stepper in line with the policy and the schedule."""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from unifreeze._edit._freeze import warn_of_overrides
from unifreeze._edit._matching import require_unquantised
from unifreeze._edit._replace import require_adapters_on
from unifreeze._engines import runner_of
from unifreeze._policy._schedule import Schedule
from unifreeze._state import lift
from unifreeze._training._checks import Finiteness, Targets
from unifreeze._training._distributed import ProcessGroup, policy_digest
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._logs import Row
from unifreeze._training._losses import wanted_of
from unifreeze._training._optimizer_state import OptimizerState
from unifreeze._training._position import Position
from unifreeze._training._replay import Replay, start_again
from unifreeze._training._stages import apply_due_stages, check_stages
from unifreeze._training._stopping import Best
from unifreeze._tree._commit import Changes, commit, watch
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope
from unifreeze._tree._shape_check import IndexCheck
from unifreeze.backend import Setup, Work
from unifreeze.data._batches import Arrays, BatchIndices, Stream
from unifreeze.losses._causal import Wanted, in_parts
from unifreeze.optim._optimizers import Optimizer


class Step(NamedTuple):
    """What is settled when a step begins."""

    work: Work
    rates: list[float]  # one for each group
    seed: int
    number: int  # of the update that it belongs to
    final: bool  # whether it makes that update
    targets: float | None  # in all processes, if they had to be counted


class TrainState:
    def __init__(
        self,
        place: Place,
        setup: Setup,
        optimizer: Optimizer | None,
        schedule: Schedule | None,
        seed: int,
        targets: Targets,
        accumulate: int,
    ) -> None:
        self.place, self.targets, self.accumulate = place, targets, accumulate
        self.history: list[dict[str, float]] = []
        self.best: Best | None = None
        self.finiteness = Finiteness()
        self._layouts: set[Any] = set()  # the shapes of the batches that have trained
        self.unlogged: list[Row] = []  # rows that a full disk has kept from the log
        self.setup, self.loss, self.kernels = setup, setup.loss, setup.kernels
        self.stepper = runner_of(place.backend).stepper(setup)
        self.processes = ProcessGroup(place.backend, setup.peers)
        self.replay = Replay(place.backend, self.processes)
        self.optimizer = optimizer
        self.schedule = schedule
        self.seed = seed
        self.position = Position()
        self.optimizer_state = OptimizerState(self.stepper)
        self.work: Work | None = None
        self._unchanged: Callable[[], bool] = lambda: False
        self._asked: tuple[Work | None, Wanted | None] = None, None  # of a language model
        self._unmarked = False
        self._policy = 0
        self._warned: set[str] = set()
        # A mistyped selector fails now, not hours into the run.
        if optimizer is not None:
            optimizer._assign(place, place.scope())
        check_stages(schedule, place)

    @contextmanager
    def step(self, indices: BatchIndices, last: bool = False) -> Iterator[Step]:
        """Begins a step by settling the policy, and ends it once the body has run it.

        `last` says that no batch follows in this epoch, so that an update is due.
        """
        require_adapters_on(self.place.root, "train")
        position, source = self.position, indices.source
        parts = (*source.inputs, *source.named.values(), source.target)
        layout = indices.size, *[getattr(part, "shape", None) for part in parts]
        # A batch like those that have trained is checked before anything moves.
        known = layout in self._layouts
        with uninterrupted(), nullcontext() if known else self._undone_on_error():
            piles = self.accumulate > 1 or position.pending
            counts = piles or self.processes.peers is not None
            work, count = self._prepare(indices, self.targets.count(indices) if counts else 1)
            if not known:
                self.targets.vet(indices, work, self.processes.peers is None)
            self._check_indices(source)
            number, weight = position.step, position.weight + count
            final = last or position.pending + 1 >= self.accumulate
            if piles:
                self.stepper.accumulate(count / weight if weight else 1.0, final)
            rates = [float(group.rate(number)) for group in work.groups]
            place = b"%d %d" % (self.seed, number) + b"+" * position.pending
            if work is not self._asked[0]:
                self._asked = work, wanted_of(self.loss, self.place, True)
            with in_parts(self._asked[1]) if self._asked[1] else nullcontext():
                seed = zlib.crc32(place) >> 1
                yield Step(work, rates, seed, number, final, count if counts else None)
            position.step += final
            position.pending = 0 if final else position.pending + 1
            position.weight = 0.0 if final else weight
            self._layouts.add(layout)
            if self._unmarked:
                self._mark_trained()

    def begin_fit(self, data: Arrays | Stream) -> None:
        """An interrupted epoch goes on only over the data that it was reading."""
        position, fingerprint = self.position, data.fingerprint()
        if position.data not in ("", fingerprint):
            position.closing, position.uncalled = False, []
            if position.batch:
                start_again(position, "this fit has other data, or another batch size")
        position.data = fingerprint
        self._layouts = set()  # its first step also checks all of the targets

    def current_work(self) -> Work | None:
        """The work of the last step, unless the model or its policy has changed since."""
        return self.work if self._unchanged() else None

    def may_release(self) -> bool:
        """Whether the carve-out or a stage could still change the policy."""
        return self.schedule is not None or _needs_carve_out(self.place.scope())

    def end_epoch(self, metrics: dict[str, float], callbacks: list[str]) -> None:
        """Counts an epoch that has been scored. `callbacks` names those that are to get it."""
        position = self.position
        position.epoch += 1
        position.restart_epoch()
        position.closing, position.uncalled = True, callbacks
        self.history.append(dict(metrics))
        self._check_indices = IndexCheck(self.place)  # a callback may write to the data

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Bad data must leave no carve-out, no stage of the schedule and no moved statistic."""
        entries, staged = self.place.scope().entries, self.position.staged
        records = {entry: entry.record for entry in entries}
        # The carve-out or a stage may release statistics that are frozen now.
        buffers = (e for e in entries if e.value.nature == "buffer" and e.value.persistent)
        moving = [e for e in entries if e.value.nature == "statistic"]
        moving += [entry for entry in buffers if entry.state.free]
        statistics = [(e.value, e.value.read()) for e in moving if e.value.shape is not None]
        try:
            yield
        except Exception:
            for value, array in statistics:  # while they are free, or an audit calls it a move
                value.write(array)
            commit(records)
            self.position.staged, self.work = staged, None
            raise

    def _prepare(self, indices: BatchIndices, count: float) -> tuple[Work, float]:
        """The work of the next step, and its targets in all processes.

        The work is a new object whenever something may have changed.
        """
        position = self.position
        position.staged = apply_due_stages(
            self.schedule, self.place, position.staged, position.epoch, position.step
        )
        scope = None
        if self.work is None or not self._unchanged():
            self.work, scope = None, self.place.scope()
            if not self.position.step and (lifted := carve_out(scope)):
                require_unquantised(None, self.place, scope)
                commit(lifted)
        if self.processes.peers is not None:
            scope, count = self._agree(indices, count, scope)
        if scope is not None:
            self._configure(scope)
        assert self.work is not None
        return self.work, count

    def _agree(
        self, indices: BatchIndices, count: float, scope: Scope | None
    ) -> tuple[Scope | None, float]:
        """Setting up takes exchanges of its own, so if one process must, all do."""
        if scope is not None:
            self._policy = policy_digest(scope)
        share, anew, count = self.processes.share(indices, count, self._policy, scope is not None)
        self.stepper.share(share)
        if anew:
            scope = scope or self.place.scope()
            self.processes.equalise(scope)
        return scope, count

    def _configure(self, scope: Scope) -> None:
        place = self.place
        scope.require_trainable()
        warn_of_overrides(scope, self._warned)
        if self.best is not None:
            self.best.cover(scope)
        options = {} if self.optimizer is None else self.optimizer._assign(place, scope)
        self.work = self.optimizer_state.follow(place.runnable(), scope, options)
        self._check_indices = IndexCheck(place)
        self._unmarked = any(e.state.free and not e.record.trained for e in scope.entries)
        self._unchanged = watch(place.root)

    def _mark_trained(self) -> None:
        """Notes what has trained, so that reloading the best weights does not freeze it."""
        entries = self.place.scope().entries
        commit({e: replace(e.record, trained=True) for e in entries if e.state.free})
        self._unmarked = False
        self._unchanged = watch(self.place.root)


def _needs_carve_out(scope: Scope) -> bool:
    return not any(e.learnable and e.state.free for e in scope.entries) and scope.was_loaded


def carve_out(scope: Scope) -> Changes:
    """Lifts the default, and only the default, where it keeps a loaded block from training."""
    learnable = [entry for entry in scope.entries if entry.learnable]
    if not _needs_carve_out(scope):
        return {}
    cause = "a Trainer, which found nothing else to train"
    changes = {entry: lift(entry.record, cause) for entry in scope.entries}
    released = sum(entry.resolve(changes[entry]).free for entry in learnable)
    if not released:
        return {}
    logging.getLogger("unifreeze").info(
        "All of %s was loaded and nothing would train, so the default that loaded values are "
        "frozen is lifted: %d of its %d learnable values now train.",
        *(scope.title, released, len(learnable)),
    )
    return changes
