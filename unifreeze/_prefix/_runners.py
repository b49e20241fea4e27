"""The prefix runners of one trainer: for a fit, for an evaluation, and for single steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from unifreeze import nn
from unifreeze._prefix._fast import OpenRun, run_around
from unifreeze._prefix._options import Caching, prefix_options
from unifreeze._prefix._plan import Plan
from unifreeze._tree._place import Place
from unifreeze.backend import (
    CacheSession,
    GraphRunner,
    NoCut,
    PrefixOptions,
    PrefixRunner,
    Setup,
    Stepper,
)
from unifreeze.data._batches import Arrays, Stream

_NO_COPIES = "a single step would not repay copies of the weights"


class Runners:
    """Gives a trainer the runner for each piece of work, and keeps the plan of the last one.

    Inside `with uf.fast` on its model, that run's options take the place of its defaults.
    `measured` says that metrics of the user's get the outputs of evaluation.
    """

    def __init__(
        self, place: Place, stepper: Stepper, setup: Setup, caching: Caching, measured: bool = False
    ) -> None:
        self.caching = caching
        self._measured = measured
        self._place, self._stepper, self._setup = place, stepper, setup
        self._last: Plan | Sequence[PrefixRunner] = ()  # a finished fit, or runners that are in use
        self._step_runner: PrefixRunner | None = None  # outside `uf.fast`
        own_cache = caching.cache is not None and not caching.automatic
        self._steps_skip = own_cache or not caching.frozen_dropout

    def caching_in_force(self) -> Caching:
        """The trainer's options, with those of a `uf.fast` around it."""
        return self._caching_in(run_around(self._place))

    def plan(self) -> Plan | None:
        """The plan of the last fit, or of later single steps that skipped the frozen prefix."""
        if isinstance(self._last, Plan):
            return self._last
        return _plan_of(self._last) if self._last else None

    def notes(self) -> list[str]:
        """The notes of plain single steps, and then the lines of the plan."""
        notes = self._step_runner.notes() if self._step_runner and not self._steps_skip else []
        if plan := self.plan():
            return [note for note in notes if note not in plan.notes] + plan.lines()
        return notes

    @contextmanager
    def for_fit(
        self, training: Arrays | Stream, held_out: Arrays | Stream | None
    ) -> Iterator[tuple[PrefixRunner, PrefixRunner]]:
        """The runners of a fit's training data and validation data, which share a session."""
        run = run_around(self._place)
        caching = self._caching_in(run)
        session = caching.session(self._setup.peers, training, held_out)
        trains = self.runner(session, caching, training)
        scores = self._scorer(session, caching, held_out)
        self._last = trains, scores
        try:
            yield trains, scores
        finally:
            plan = _plan_of((trains, scores))
            self._last = plan  # which lets go of copies of weights
            if run:
                run.finished.add(plan.observed)

    @contextmanager
    def for_evaluation(self, data: Arrays | Stream) -> Iterator[PrefixRunner]:
        """The runner of one evaluation, which caches only where the user has asked for it."""
        run = run_around(self._place)
        caching = self._caching_in(run)
        session = caching.session(self._setup.peers) if run or not caching.automatic else None
        runner = self._scorer(session, caching, data)
        yield runner
        if run:
            run.finished.add(runner.observed)

    def for_step(self) -> PrefixRunner:
        """The runner of single steps, which caches only where the user has asked for it."""
        if run := run_around(self._place):
            if self not in run.step_runners:
                run.step_runners[self] = self._new_step_runner(run)
            self._last = (run.step_runners[self],)
            return run.step_runners[self]
        if self._step_runner is None:
            self._step_runner = self._new_step_runner(None)
        if self._steps_skip:
            self._last = (self._step_runner,)
        return self._step_runner

    def runner(
        self, session: CacheSession | None, caching: Caching, data: Arrays | Stream | None
    ) -> PrefixRunner:
        """A new runner for a data set."""
        return self._runner_with(prefix_options(session, caching, self._setup, data))

    def _scorer(
        self, session: CacheSession | None, caching: Caching, data: Arrays | Stream | None
    ) -> PrefixRunner:
        options = prefix_options(session, replace(caching, frozen_dropout=True), self._setup, data)
        # A metric may read the positions that the loss ignores.
        return self._runner_with(replace(options, label_shift=None) if self._measured else options)

    def _new_step_runner(self, run: OpenRun | None) -> PrefixRunner:
        caching = self._caching_in(run)
        if self.caching.automatic:
            session = run.session if run else None
        else:
            session = caching.session(self._setup.peers)
        options = prefix_options(session, caching, self._setup, None)
        if not (run or self._steps_skip):
            options = replace(options, no_copies=_NO_COPIES)
        return self._runner_with(options)

    def _runner_with(self, options: PrefixOptions) -> PrefixRunner:
        if self.caching.cache is None and isinstance(self._place.layer().notes.spec, nn.Linear):
            no_cut = NoCut("the model is one linear layer")  # which spares the self-checks' seconds
        elif runner := self._stepper.prefix(options):
            return runner
        else:
            no_cut = NoCut("this engine cannot cut a model")
        return GraphRunner(self._stepper, self._setup, options, lambda *_: no_cut)

    def _caching_in(self, run: OpenRun | None) -> Caching:
        return self.caching.within(run.caching) if run else self.caching


def _plan_of(runners: Sequence[PrefixRunner]) -> Plan:
    """The plan of some runners that share a session. The first is the one that trains."""
    options = runners[0].options
    observations = [runner.observed for runner in runners]
    notes = [note for runner in runners for note in runner.notes()]
    return Plan.of(observations, options.frozen_dropout, notes, options.cache)
