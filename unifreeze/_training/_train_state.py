"""A trainer's state, which keeps its stepper in line with the policy and the schedule."""

import logging
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from unifreeze._edit._freeze import warn_of_overrides
from unifreeze._edit._matching import require_unquantised
from unifreeze._edit._replace import require_adapters_on
from unifreeze._engines import runner_of
from unifreeze._errors import PolicyError
from unifreeze._policy._schedule import Schedule
from unifreeze._state import lift
from unifreeze._training._checks import Finiteness, Targets
from unifreeze._training._distributed import ProcessGroup, policy_digest
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._logs import Row
from unifreeze._training._losses import follow_policy, without_logits
from unifreeze._training._optimizer_state import OptimizerState
from unifreeze._training._position import Position
from unifreeze._training._replay import Replay, start_again
from unifreeze._training._stages import apply_due_stages, check_stages, rules_after
from unifreeze._training._stopping import Best
from unifreeze._tree._commit import Changes, commit, watch
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope
from unifreeze._tree._shape_check import IndexCheck
from unifreeze.backend import Batch, Setup, Value, Work
from unifreeze.data._batches import Arrays, BatchIndices, Stream, is_own_loss
from unifreeze.optim._optimizers import Optimizer

# Each is told of every trainer that begins a step. `uf.bench.measure` finds the trainer so.
step_listeners: list[Callable[["TrainState"], None]] = []

_NOTHING = nullcontext()


class Step(NamedTuple):
    """What is settled when a step begins."""

    work: Work
    batch: Batch  # as the model is called on it
    rates: list[float]  # one for each group
    seed: int
    number: int  # of the update that it belongs to
    final: bool  # whether it makes that update
    targets: float | None  # in all processes, if they had to be counted


class TrainState:
    """All that a trainer keeps from one step to the next."""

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
        self.place = place
        self.setup = setup
        self.loss = setup.loss
        self.optimizer = optimizer
        self.schedule = schedule
        self.seed = seed
        self.targets = targets
        self.accumulate = accumulate

        self.stepper = runner_of(place.backend).stepper(setup)
        self.optimizer_state = OptimizerState(self.stepper)
        self.processes = ProcessGroup(place.backend, setup.peers)
        self.replay = Replay(place.backend, self.processes)
        self.finiteness = Finiteness()

        self.position = Position()
        self.history: list[dict[str, float]] = []
        self.best: Best | None = None
        self.unlogged: list[Row] = []  # rows that a full disk has kept from the log
        self.stop_requested = False
        self._checks_stages = True  # for ones by epoch, until a fit or the first step has run
        self._layouts: set[Hashable] = set()  # the shapes of the batches that have trained
        self._warned: set[str] = set()

        # What follows from the present policy. `_configure` sets it.
        self.work: Work | None = None
        self._unchanged: Callable[[], bool] = lambda: False
        self._check_indices = IndexCheck(place)
        self._guarded: list[Value] = []  # statistics that a failed step must not move
        self._unmarked = False  # some free value is not yet recorded as trained
        self._policy_digest = 0

        # A mistyped selector fails now, not hours into the run.
        if optimizer is not None:
            optimizer._assign(place, place.scope())
        check_stages(schedule, place)

    @contextmanager
    def step(self, indices: BatchIndices, last: bool = False) -> Iterator[Step]:
        """Begins a step by settling the policy, and ends it once the body has run it.

        `last` says that no batch follows in this epoch, so that an update is due.
        """
        for listener in step_listeners:
            listener(self)
        require_adapters_on(self.place.root, "train")
        position, source = self.position, indices.source
        parts = (*source.inputs, *source.named.values(), source.target)
        layout = indices.size, *[getattr(part, "shape", None) for part in parts]
        # A batch like those that have trained is checked before anything moves.
        known = layout in self._layouts
        with uninterrupted(), _NOTHING if known else self._undone_on_error():
            accumulates = self.accumulate > 1 or position.pending > 0
            counts = accumulates or self.processes.peers is not None
            work, count = self._prepare(indices, self.targets.count(indices) if counts else 1)
            if not known:
                self.targets.check_first(indices, work, alone=self.processes.peers is None)
            self._check_indices(source)
            self.targets.check_inputs(indices.batch)
            weight = position.weight + count
            final = last or position.pending + 1 >= self.accumulate
            if accumulates:
                self.stepper.accumulate(count / weight if weight else 1.0, final)
            rates = [float(group.rate(position.step)) for group in work.groups]
            targets = count if counts else None
            batch = without_logits(self.loss, indices.batch)
            with _put_back_on_error(self._guarded) if self._guarded else _NOTHING:
                yield Step(work, batch, rates, self._step_seed(), position.step, final, targets)
            if final:
                position.step += 1
                position.pending = 0
                position.weight = 0.0
            else:
                position.pending += 1
                position.weight = weight
            self._layouts.add(layout)
            if self._unmarked:
                self._mark_trained()

    def begin_fit(self, data: Arrays | Stream) -> None:
        """Gets ready for a `fit`. An interrupted epoch goes on only over the same data."""
        position = self.position
        fingerprint = data.fingerprint()
        if position.data not in ("", fingerprint):
            position.closing = False
            position.uncalled = []
            if position.batch:
                start_again(position, "this fit has other data, or another batch size")
        position.data = fingerprint
        self._layouts = set()  # its first step also checks all of the targets
        if not position.closing:  # else the fit that was asked to stop has yet to end
            self.stop_requested = False
        self._checks_stages = False

    def refuse_stages_by_epoch(self) -> None:
        """Raises if stages wait for epochs, in a trainer that only takes single steps."""
        if self.schedule is None or not self._checks_stages:
            return
        if self.schedule._unit == "epoch" and rules_after(self.schedule, self.position.epoch):
            raise PolicyError(
                "This schedule goes by epochs, which only fit counts, so under step its later "
                'stages would never apply. Make it with unit="step", or apply schedule.at(n) '
                "yourself."
            )
        self._checks_stages = False  # once is enough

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
        position.closing = True
        position.uncalled = callbacks
        self.history.append(dict(metrics))
        self._check_indices = IndexCheck(self.place)  # a callback may write to the data

    def _step_seed(self) -> int:
        """The seed of the next batch, which a resumed run finds again."""
        text = b"%d %d" % (self.seed, self.position.step) + b"+" * self.position.pending
        return zlib.crc32(text) >> 1

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Undoes the carve-out, the schedule's stages and moved statistics, if the body fails."""
        entries = self.place.scope().entries
        staged = self.position.staged
        records = {entry: entry.record for entry in entries}
        # The carve-out or a stage may release statistics that are frozen now.
        moving = [e for e in entries if e.value.nature == "statistic"]
        buffers = (e for e in entries if e.value.nature == "buffer" and e.value.persistent)
        moving += [entry for entry in buffers if entry.state.free]
        try:
            # They are put back while they are free, or an audit calls it a move.
            with _put_back_on_error([entry.value for entry in moving], Exception):
                yield
        except Exception:
            commit(records)
            self.position.staged = staged
            self.work = None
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
            self.work = None
            scope = self.place.scope()
            lifted = {} if position.step else carve_out(scope)
            if lifted:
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
        """Agrees on the step with the other processes. Gives a scope if it must be set up anew.

        Setting up takes exchanges of its own, so if one process must, all do.
        """
        anew = scope is not None
        if scope is not None:
            self._policy_digest = policy_digest(scope)
        share, anew, count = self.processes.share(indices, count, self._policy_digest, anew)
        self.stepper.share(share)
        if anew:
            scope = scope or self.place.scope()
            self.processes.equalise(scope)
        return scope, count

    def _configure(self, scope: Scope) -> None:
        """Sets the stepper up for the present policy."""
        place = self.place
        scope.require_trainable()
        warn_of_overrides(scope, self._warned)
        if self.best is not None:
            self.best.cover(scope)
        options = {} if self.optimizer is None else self.optimizer._assign(place, scope)
        self.work = self.optimizer_state.follow(place.runnable(), scope, options)
        self._check_indices = IndexCheck(place)
        follow_policy(self.loss, scope)
        # A user's loss runs after statistics have moved. Copying them would stall a device.
        self._guarded = []
        if is_own_loss(self.loss) and self.stepper.synchronous:
            free = (item.value for item in self.work.items if item.state.free)
            self._guarded = [value for value in free if value.nature == "statistic"]
        self._unmarked = any(e.state.free and not e.record.trained for e in scope.entries)
        self._unchanged = watch(place.root)

    def _mark_trained(self) -> None:
        """Notes what has trained, so that reloading the best weights does not freeze it."""
        entries = self.place.scope().entries
        commit({e: replace(e.record, trained=True) for e in entries if e.state.free})
        self._unmarked = False
        self._unchanged = watch(self.place.root)


@contextmanager
def _put_back_on_error(
    values: Iterable[Value], errors: type[BaseException] = BaseException
) -> Iterator[None]:
    """Gives values their present arrays again if the body raises."""
    before = [(value, value.read()) for value in values if value.shape is not None]
    try:
        yield
    except errors:
        for value, array in before:
            value.write(array)
        raise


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
        scope.title,
        released,
        len(learnable),
    )
    return changes
