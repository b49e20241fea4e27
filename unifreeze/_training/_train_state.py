"""A trainer's state, which keeps its stepper in line with the policy and the schedule."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from unifreeze._data import BatchIndices
from unifreeze._engines import runner_of
from unifreeze._freeze import changes_for, warn_of_overrides
from unifreeze._policy._schedule import Schedule
from unifreeze._state import lift
from unifreeze._training._distributed import ProcessGroup, policy_digest
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._optimizer_state import OptimizerState
from unifreeze._tree._commit import Changes, commit, watch
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope
from unifreeze._tree._shape_check import IndexCheck
from unifreeze.backend import Setup, Work
from unifreeze.optim._optimizers import Optimizer


class Step(NamedTuple):
    """What is settled when a step begins."""

    work: Work
    rates: list[float]  # one for each group
    seed: int


@dataclass
class Position:
    """How far a trainer has come. It runs on across `fit` calls."""

    step: int = 0
    epoch: int = 0  # finished epochs
    batch: int = 0  # batches done in an epoch that was interrupted
    staged: int = -1  # the schedule's stages up to here have applied


class TrainState:
    def __init__(
        self,
        place: Place,
        setup: Setup,
        optimizer: Optimizer | None,
        schedule: Schedule | None,
        seed: int,
    ) -> None:
        self.place = place
        self.setup, self.loss, self.kernels = setup, setup.loss, setup.kernels
        self.stepper = runner_of(place.backend).stepper(setup)
        self.processes = ProcessGroup(place.backend, setup.peers)
        self.optimizer = optimizer
        self.schedule = schedule
        self.seed = seed
        self.position = Position()
        self.optimizer_state = OptimizerState(self.stepper)
        self.work: Work | None = None
        self._unchanged: Callable[[], bool] = lambda: False
        self._unmarked = False
        self._policy = 0
        self._warned: set[str] = set()
        # A mistyped selector fails now, not hours into the run.
        scope = place.scope()
        if optimizer is not None:
            optimizer._assign(place, scope)
        if schedule is not None:
            changes_for(schedule._between(-1, math.inf)._rules, place, scope)

    @contextmanager
    def step(self, indices: BatchIndices) -> Iterator[Step]:
        """Begins a step by settling the policy, and ends it once the body has run it."""
        number = self.position.step
        with uninterrupted(), nullcontext() if number else self._undone_on_error():
            work = self._prepare(indices)
            self._check_indices(indices.source)
            rates = [float(group.rate(number)) for group in work.groups]
            yield Step(work, rates, zlib.crc32(b"%d %d" % (self.seed, number)) >> 1)
            self.position.step += 1
            if self._unmarked:
                self._mark_trained()

    def end_epoch(self) -> None:
        self.position.epoch += 1
        self.position.batch = 0
        self._check_indices = IndexCheck(self.place)  # a callback may write to the data

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Bad data shows on the first step, and must leave no carve-out or moved statistic."""
        entries, staged = self.place.scope().entries, self.position.staged
        records = {entry: entry.record for entry in entries}
        values = [entry.value for entry in entries if entry.value.nature == "statistic"]
        statistics = [(value, value.read()) for value in values if value.shape is not None]
        try:
            yield
        except Exception:
            for value, array in statistics:  # while they are free, or an audit calls it a move
                value.write(array)
            commit(records)
            self.position.staged, self.work = staged, None
            raise

    def _prepare(self, indices: BatchIndices) -> Work:
        """The work of the next step. It is a new object whenever something may have changed."""
        if self.schedule is not None:
            self._apply_due_stages(self.schedule)
        scope = None
        if self.work is None or not self._unchanged():
            self.work, scope = None, self.place.scope()
            if not self.position.step and (lifted := carve_out(scope)):
                commit(lifted)
        if self.processes.peers is not None:
            scope = self._agree(indices, scope)
        if scope is not None:
            self._configure(scope)
        assert self.work is not None
        return self.work

    def _agree(self, indices: BatchIndices, scope: Scope | None) -> Scope | None:
        """Setting up takes exchanges of its own, so if one process must, all do."""
        if scope is not None:
            self._policy = policy_digest(scope)
        share, anew = self.processes.share(indices, self.loss, self._policy, scope is not None)
        self.stepper.share(share)
        if anew:
            scope = scope or self.place.scope()
            self.processes.equalise(scope)
        return scope

    def _apply_due_stages(self, schedule: Schedule) -> None:
        position = self.position
        now = position.epoch if schedule._unit == "epoch" else position.step
        if now > position.staged:
            if rules := schedule._between(position.staged, now)._rules:
                commit(changes_for(rules, self.place, self.place.scope()))
            position.staged = now

    def _configure(self, scope: Scope) -> None:
        place = self.place
        scope.require_trainable()
        warn_of_overrides(scope, self._warned)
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


def carve_out(scope: Scope) -> Changes:
    """Lifts the default, and only the default, where it keeps a loaded block from training."""
    learnable = [entry for entry in scope.entries if entry.learnable]
    if any(entry.state.free for entry in learnable) or not scope.was_loaded:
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
