"""`fast`: a `Trainer`'s fast paths, for any loop."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from unifreeze._block import Block
from unifreeze._cache._caching import Caching
from unifreeze._cache._forward import Forward, Source, plan_lines
from unifreeze._cache._store import Cache
from unifreeze._errors import UnifreezeError
from unifreeze._tree._commit import layers_in
from unifreeze._tree._place import Place
from unifreeze.backend import Kernels, Layer
from unifreeze.backend.bundled import Observed, Reuse, Skipper, SkippingRunner

_runs: list["Run"] = []  # those whose `with` is open, the innermost last


class Run:
    """What `fast` gives."""

    def __init__(self, place: Place, caching: Caching) -> None:
        runner = place.backend.runner
        self._place, self._caching = place, caching
        usage = caching.usage(False, runner.peers(start=False) if runner else None)
        self._source = Source(None, usage, caching.frozen_dropout, True)
        self._forwards: dict[object, Forward] = {}  # of the trainers that ran within it
        self._skipper: Skipper | None = None
        if isinstance(runner, SkippingRunner):
            observed = self._source.observed
            reuse = Reuse(usage, caching.frozen_dropout, Kernels(), observed=observed)
            self._skipper = runner.skipper(place.runnable(), reuse)
        self._final: str | None = None

    @property
    def plan(self) -> str:
        """For training and for evaluation: what was skipped, and what would gain most."""
        if self._final is not None:
            return self._final
        notes = self._skipper.notes() if self._skipper else []
        notes += [note for forward in self._forwards.values() for note in forward.notes()]
        lines = plan_lines(self._source, notes)
        if self._skipper:
            unseen = "No call of the model was seen. Calls under torch.compile are left alone."
            return "\n".join(lines) or unseen
        if self._forwards or self._source.observed != Observed():
            return "\n".join(lines)
        return (
            f"Nothing was changed. On {self._place.backend.name}, uf.fast serves a Trainer's "
            "steps, and leaves a hand-written loop as it is."
        )

    def _close(self) -> None:
        """A run may be kept for its plan, and must then not keep gigabytes of features alive."""
        self._final, self._skipper, self._forwards = self.plan, None, {}
        self._caching, self._source = Caching(), Source(None, None, True, True)


@contextmanager
def fast(
    block: Block, *, cache: str | Cache = "auto", frozen_dropout: bool = True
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

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> with uf.fast(uf.wrap(model).freeze("0")) as run:
        ...     for epoch in range(3):
        ...         model(torch.eye(4)).sum().backward()
        >>> "8 examples hit and 4 missed" in run.plan
        True
    """
    if not isinstance(block, Block):
        raise UnifreezeError(
            f"fast takes a Block, not a {type(block).__name__}. Call uf.wrap on the model."
        )
    run = Run(block._place, Caching.of(cache, frozen_dropout))
    _runs.append(run)
    try:
        with run._skipper.active() if run._skipper else nullcontext():
            yield run
    finally:
        _runs.remove(run)
        run._close()


def run_around(place: Place) -> Run | None:
    """The innermost open run on this model, or on one that it holds or is part of."""
    for run in reversed(_runs):
        if _holds(place.layer(), run._place.layer()) or _holds(run._place.layer(), place.layer()):
            return run
    return None


def _holds(outer: Layer, inner: Layer) -> bool:
    same = outer.identity == inner.identity
    return same or any(each.identity == inner.identity for each in layers_in(outer))
