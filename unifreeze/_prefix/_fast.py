"""`fast`: a `Trainer`'s fast paths, for any loop."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from unifreeze._block import Block, require_block
from unifreeze._cache._store import Cache
from unifreeze._prefix._options import Caching
from unifreeze._prefix._plan import Plan
from unifreeze._tree._commit import layers_in
from unifreeze._tree._place import Place
from unifreeze.backend import Kernels, Layer, Observed, PrefixOptions, PrefixRunner

_open_runs: list["OpenRun"] = []  # the innermost last


class OpenRun:
    """A `with uf.fast` while it lasts.

    Attributes:
        place: Its model.
        caching: Its options.
        session: Its use of the cache.
        loop: What serves the user's own loop, on an engine that can.
        step_runners: Those of the trainers that have taken single steps within it, by trainer.
        finished: What the fits and evaluations within it have observed.
    """

    def __init__(self, place: Place, caching: Caching) -> None:
        runner = place.backend.runner
        self.place, self.caching = place, caching
        self.session = caching.session(runner.peers(start=False) if runner else None)
        options = PrefixOptions(
            self.session,
            caching.frozen_dropout,
            Kernels(),
            skip_padding=caching.skip_padding,
        )
        self.loop = runner.loop_runner(place.runnable(), options) if runner else None
        self.step_runners: dict[object, PrefixRunner] = {}
        self.finished = Observed()

    def describe(self) -> str:
        """The text of its plan."""
        runners = [runner for runner in (self.loop, *self.step_runners.values()) if runner]
        if not runners and self.finished == Observed():
            backend = self.place.backend
            advice = backend.runner.own_loops if backend.runner else ""
            return (
                f"Nothing was changed. On {backend.name}, uf.fast serves a Trainer's steps, and "
                f"leaves a hand-written loop as it is. {advice}"
            ).rstrip()
        observations = [self.finished, *(runner.observed for runner in runners)]
        notes = [note for runner in runners for note in runner.notes()]
        plan = Plan.of(observations, self.caching.frozen_dropout, notes, self.session)
        unseen = "No call of the model was seen. Calls under torch.compile are left alone."
        return "\n".join(plan.lines()) or unseen


class Run:
    """What `fast` gives."""

    def __init__(self, run: OpenRun) -> None:
        self._run: OpenRun | str = run

    @property
    def plan(self) -> str:
        """For training and for evaluation: what was skipped, and what would gain most."""
        return self._run if isinstance(self._run, str) else self._run.describe()


@contextmanager
def fast(
    block: Block,
    *,
    cache: str | Cache = "auto",
    frozen_dropout: bool = True,
    skip_padding: bool | None = None,
) -> Iterator[Run]:
    """Within the `with`, do for any loop what a `Trainer` does for speed and memory.

    It serves every call of a torch model, and a `Trainer` on every engine. It gives a run, whose
    `plan` says what was done. Nothing is left on the model afterwards.

    Args:
        block: The model.
        cache: "auto" computes the frozen prefix once for each example, and "off" caches nothing.
            A `Cache` may be shared and kept. "inference" is "auto" with `frozen_dropout=False`.
        frozen_dropout: With False, the frozen prefix runs as at inference. That changes the
            results, and lets a prefix with dropout be cached.
        skip_padding: On the batches of a model that takes an `attention_mask`, None skips the
            masked positions wherever nobody can see them. True says that you ignore those of
            the outputs. False never skips them.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> with uf.fast(uf.wrap(model).freeze("0")) as run:
        ...     for epoch in range(3):
        ...         model(torch.eye(4)).sum().backward()
        >>> "8 examples hit and 4 missed" in run.plan
        True
    """
    require_block(block, "fast")
    with opened(OpenRun(block._place, Caching.of(cache, frozen_dropout, skip_padding))) as run:
        yield run


@contextmanager
def opened(open_run: OpenRun) -> Iterator[Run]:
    """Lets a run serve the calls within the `with`."""
    run = Run(open_run)
    _open_runs.append(open_run)
    try:
        with open_run.loop.active() if open_run.loop else nullcontext():
            yield run
    finally:
        _open_runs.remove(open_run)
        run._run = open_run.describe()  # a run that is kept must not keep the features alive


def run_around(place: Place) -> OpenRun | None:
    """The innermost open run on this model, or on one that it holds or is part of."""
    for run in reversed(_open_runs):
        if _holds(place.layer(), run.place.layer()) or _holds(run.place.layer(), place.layer()):
            return run
    return None


def _holds(outer: Layer, inner: Layer) -> bool:
    same = outer.identity == inner.identity
    return same or any(each.identity == inner.identity for each in layers_in(outer))
