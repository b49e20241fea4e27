"""Keeping a stepper in line with the model's policy, the schedule and the carve-out."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import SupportsFloat

from unifreeze._applying import changes_for
from unifreeze._commit import commit, watch
from unifreeze._dry_run import IndexCheck
from unifreeze._engines import runner_of
from unifreeze._place import Place
from unifreeze._schedule import Schedule
from unifreeze._scope import Scope
from unifreeze._training._carve_out import carve_out
from unifreeze._training._crowd import Crowd, policy_digest
from unifreeze._training._data import Portion
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._ledger import Ledger
from unifreeze.backend import Setup, Work
from unifreeze.optim._optimizers import Optimizer

# (a batch, a learning rate for each group, a seed) -> the loss
Step = Callable[[Portion, Sequence[float], int], SupportsFloat]


@dataclass
class Position:
    """How far a trainer has come. It runs on across `fit` calls."""

    step: int = 0
    epoch: int = 0  # finished epochs
    batch: int = 0  # batches done in an epoch that was interrupted
    staged: int = -1  # the schedule's stages up to here have applied


class Steering:
    def __init__(
        self,
        place: Place,
        setup: Setup,
        optimizer: Optimizer | None,
        schedule: Schedule | None,
        seed: int,
    ) -> None:
        self.place = place
        self.loss, self.kernels = setup.loss, setup.kernels
        self.stepper = runner_of(place.backend).stepper(setup)
        self.crowd = Crowd(place.backend, setup.peers)
        self.optimizer = optimizer
        self.schedule = schedule
        self.seed = seed
        self.position = Position()
        self.ledger = Ledger(self.stepper)
        self.work: Work | None = None
        self._unchanged: Callable[[], bool] = lambda: False
        self._unmarked = False
        self._policy = 0
        # A mistyped selector fails now, not hours into the run.
        scope = place.scope()
        if optimizer is not None:
            optimizer._assign(place, scope)
        if schedule is not None:
            changes_for(schedule._between(-1, math.inf)._rules, place, scope)

    def step(self, portion: Portion, run: Step) -> SupportsFloat:
        """Takes one step, which `run` computes once the policy is settled."""
        with uninterrupted():
            if self.position.step:
                return self._step(portion, run)
            with self._undone_on_error():
                return self._step(portion, run)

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

    def _step(self, portion: Portion, run: Step) -> SupportsFloat:
        work, step = self._prepare(portion), self.position.step
        if portion.rows is None:  # arrays are checked whole, before their epoch
            self._check_indices(portion.source)
        rates = [float(group.rate(step)) for group in work.groups]
        loss = run(portion, rates, zlib.crc32(b"%d %d" % (self.seed, step)) >> 1)
        self.position.step += 1
        if self._unmarked:
            self._mark_trained()
        return loss

    def _prepare(self, portion: Portion) -> Work:
        """The work of the next step. It is a new object whenever something may have changed."""
        if self.schedule is not None:
            self._apply_due_stages(self.schedule)
        scope = None
        if self.work is None or not self._unchanged():
            self.work, scope = None, self.place.scope()
            if not self.position.step and (lifted := carve_out(scope)):
                commit(lifted)
        if self.crowd.peers is not None:
            scope = self._agree(portion, scope)
        if scope is not None:
            self._configure(scope)
        assert self.work is not None
        return self.work

    def _agree(self, portion: Portion, scope: Scope | None) -> Scope | None:
        """Setting up takes exchanges of its own, so if one process must, all do."""
        if scope is not None:
            self._policy = policy_digest(scope)
        share, anew = self.crowd.share(portion, self.loss, self._policy, scope is not None)
        self.stepper.share(share)
        if anew:
            scope = scope or self.place.scope()
            self.crowd.equalise(scope)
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
        options = {} if self.optimizer is None else self.optimizer._assign(place, scope)
        self.work = self.ledger.follow(place.runnable(), scope, options)
        self._check_indices = IndexCheck(place)
        self._unmarked = any(e.state.free and not e.record.trained for e in scope.entries)
        self._unchanged = watch(place.root)

    def _mark_trained(self) -> None:
        """Notes what has trained, so that reloading the best weights does not freeze it."""
        entries = self.place.scope().entries
        commit({e: replace(e.record, trained=True) for e in entries if e.state.free})
        self._unmarked = False
        self._unchanged = watch(self.place.root)
