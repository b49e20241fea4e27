"""How batches reach the stepper, past the frozen work that need not be done again."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._features import FeatureCache
from unifreeze._cache._plan import describe
from unifreeze._cache._session import Usage
from unifreeze._data import Arrays, BatchIndices, Stream, arrays_in, reads_labels
from unifreeze._tree._place import Place
from unifreeze.backend import Batch, Purpose, Request, Setup, Split, Stepper, Work
from unifreeze.backend.bundled import (
    NO_PREFIX,
    Observed,
    Reuse,
    SkippingStepper,
    array_digest,
    fast_paths_off,
    is_narrow,
)

Scores = tuple[float, NDArray[Any] | None]  # the loss, and the logits if there are any

# Every fit copies the weights for faster kernels anew, which fewer steps cannot repay. It goes by
# the length of an epoch, not of the fit, so that a resumed run takes the same kernels.
_FEWEST_BATCHES = 8
_ALL_TRAINS = "every value trains"


@dataclass(frozen=True)
class Source:
    """A data set, or with `data` of None the batches of single steps, and how to treat them."""

    data: Arrays | Stream | None
    usage: Usage | None
    frozen_dropout: bool
    training: bool
    observed: Observed = field(default_factory=Observed)

    def no_copies(self, setup: Setup) -> str:
        batches = self.data.count() if self.data else None
        if not setup.kernels.off and batches and batches < _FEWEST_BATCHES:
            return "so short an epoch would not repay copies of the weights"
        return setup.kernels.off

    def examples(self, batch_size: int) -> int | None:
        if isinstance(self.data, Arrays):
            return self.data.size
        return (self.data and (batches := self.data.count()) and batches * batch_size) or None


class Forward(ABC):
    def __init__(self, place: Place, stepper: Stepper, setup: Setup, source: Source) -> None:
        self._place, self._stepper, self._setup, self._source = place, stepper, setup, source
        self._in_memory = _in_memory(source.data)

    @abstractmethod
    def train(
        self, indices: BatchIndices, work: Work, rates: Sequence[float], seed: int
    ) -> SupportsFloat: ...

    @abstractmethod
    def evaluate(self, indices: BatchIndices, work: Work | None) -> Scores: ...

    @abstractmethod
    def notes(self) -> list[str]:
        """What it has done besides caching, and why anything was off, a sentence each."""

    def plan(self) -> list[str]:
        return plan_lines(self._source, self.notes())

    @abstractmethod
    def recheck(self) -> None:
        """Comes between epochs, where callbacks and the other data set may change anything."""

    def _sealed(self, work: Work) -> bool:
        """Whether no code of the user's runs between steps, which spares a look at all values."""
        scheduled = not work.groups or any(callable(group.lr) for group in work.groups)
        own_loss = callable(self._setup.loss) and not reads_labels(self._setup.loss)
        return bool(self._in_memory and not (scheduled or own_loss))


def plan_lines(source: Source, notes: Iterable[str]) -> list[str]:
    """What became of the frozen prefix, then some further notes, then the state of the cache."""
    lines = [*describe(source.observed, source.frozen_dropout), *dict.fromkeys(notes)]
    if fast_paths_off():
        return [*lines, "The fast paths are off, since UNIFREEZE_FAST=off."]
    return lines + (source.usage.notes() if source.usage else ["The cache is off."])


def forward_for(place: Place, stepper: Stepper, setup: Setup, source: Source) -> Forward:
    kind = SkippingForward if isinstance(stepper, SkippingStepper) else CutForward
    return kind(place, stepper, setup, source)


class SkippingForward(Forward):
    """On an eager engine the whole model always runs, and the backend skips what is known."""

    _skipper: Any = None

    def train(
        self, indices: BatchIndices, work: Work, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        with self._skipping(indices, work):
            return self._stepper.step(indices.batch, rates, seed)

    def evaluate(self, indices: BatchIndices, work: Work | None) -> Scores:
        with self._skipping(indices, work):
            return self._stepper.evaluate(self._place.runnable(), indices.batch)

    def notes(self) -> list[str]:
        return self._skipper.notes() if self._skipper else []

    def recheck(self) -> None:
        if self._skipper:
            self._skipper.recheck()

    def _skipping(self, indices: BatchIndices, work: Work | None) -> Any:
        if self._skipper is None:
            assert isinstance(self._stepper, SkippingStepper)
            source, setup = self._source, self._setup
            copies = source.no_copies(setup), source.examples(indices.size)
            sealed = work is not None and self._sealed(work)
            reuse = Reuse(
                source.usage, source.frozen_dropout, setup.kernels, *copies, sealed, source.observed
            )
            self._skipper = self._stepper.skipper(reuse)
        return self._skipper.active()


class CutForward(Forward):
    """An engine that runs graphs cuts the model after its frozen prefix."""

    def __init__(self, place: Place, stepper: Stepper, setup: Setup, source: Source) -> None:
        super().__init__(place, stepper, setup, source)
        self._purpose: Purpose = "train" if source.frozen_dropout else "inference"
        if not source.training:
            self._purpose = "evaluate"
        self._needed = source.usage is not None or self._purpose == "inference"
        self._phase = source.observed.training if source.training else source.observed.evaluation
        self._work: Work | None = None
        self._split: Split | None = None
        self._cache: FeatureCache | None = None
        self._whole = ""  # why the whole model runs
        self._changes = 0  # steps in a row before which the prefix had changed
        self._values: Any = None

    def train(
        self, indices: BatchIndices, work: Work, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        features = self._features(indices, work) if self._needed else None
        if features is None or self._split is None:
            return self._stepper.step(indices.batch, rates, seed)
        return self._split.step(features, indices.target, rates, seed)

    def evaluate(self, indices: BatchIndices, work: Work | None) -> Scores:
        features = self._features(indices, work) if work and self._needed else None
        if features is None or self._split is None:
            return self._stepper.evaluate(self._place.runnable(), indices.batch)
        return self._split.evaluate(features, indices.target)

    def notes(self) -> list[str]:
        if self._split is None:
            return [f"The whole model runs at every step: {self._whole}."] if self._whole else []
        notes = list(self._split.notes)
        if self._purpose == "inference":
            notes.append("The frozen prefix runs as at inference, without dropout.")
        if self._cache and self._cache.refusal:
            notes.append(f"The cache is off: {self._cache.refusal}.")
        if self._changes > 2:
            notes.append("The cache is off: the frozen prefix changes at every step.")
        return notes

    def recheck(self) -> None:
        if self._split is not None and not self._current(self._split):
            self._work = None

    def _features(self, indices: BatchIndices, work: Work) -> Sequence[Any] | None:
        if self._split is not None and self._work is work and not self._sealed(work):
            self.recheck()
        changed = self._work is not work
        self._changes = self._changes + 1 if changed else 0
        if changed:
            self._begin(indices, work)
        if self._split is None or not self._split.serves(indices.batch):
            return None
        # What changes at every step would only fill the cache.
        features: Sequence[Any]
        if self._cache is None or self._changes > 2:
            features, skipped = self._split.features(indices.batch), False
        else:
            before = self._cache.computed
            features = self._cache.features(indices)
            skipped = self._cache.computed == before
        if self._cache and (boundary := self._split.boundary()):
            self._phase.add_call(indices.size, boundary, boundary.share if skipped else 0)
        return features

    def _begin(self, indices: BatchIndices, work: Work) -> None:
        """Cuts the model for the present policy."""
        self._work, self._split, self._cache, self._values = work, None, None, None
        split = self._cut(indices, work)
        if isinstance(split, str):
            self._whole = split
            if self._purpose == "inference" and split not in (NO_PREFIX, _ALL_TRAINS):
                warnings.warn(f"The frozen prefix keeps its dropout: {split}.", stacklevel=2)
            return
        self._split = split
        if split.recipe(indices.batch) is None:
            self._values = self._frozen_values()
        if (usage := self._source.usage) is not None:
            peers, to_numpy = self._setup.peers, self._place.backend.to_numpy
            joint = peers if peers and peers.shards_batches and self._source.training else None
            half = self._setup.precision != "float32"
            half = half or any(is_narrow(item.value.dtype) for item in work.items)
            self._cache = FeatureCache(
                split, usage, to_numpy, self._in_memory, joint, half, self._phase
            )

    def _cut(self, indices: BatchIndices, work: Work) -> Split | str:
        source, peers = self._source, self._setup.peers
        if all(item.state.free for item in work.items):
            return _ALL_TRAINS
        if not isinstance(source.data, Arrays) and peers and peers.shards_batches:
            return "each process has batches of its own, which the engine must join"
        return self._stepper.split(indices.batch, Request(self._purpose))

    def _current(self, split: Split) -> bool:
        """A split that gives no recipe is not trusted to watch the frozen values either."""
        return split.current() and (self._values is None or self._values == self._frozen_values())

    def _frozen_values(self) -> list[bytes]:
        assert self._work is not None
        frozen = (i.value for i in self._work.items if not i.state.free)
        return [array_digest(value.read()) for value in frozen if value.shape is not None]


def _in_memory(data: Arrays | Stream | None) -> Batch | None:
    """The data, if reading it runs no code of the user's."""
    plain = isinstance(data, Arrays) and all(type(a) is np.ndarray for a in arrays_in(data.whole))
    return data.whole if isinstance(data, Arrays) and plain else None
