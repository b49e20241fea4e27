"""The prefix runner of an engine that runs graphs, and can cut one after its frozen prefix."""

from collections.abc import Callable, Sequence
from typing import SupportsFloat

from unifreeze._dtypes import is_half
from unifreeze._errors import warn
from unifreeze.backend._cut import NoCut, Purpose, Split
from unifreeze.backend._graph_cache import GraphCache
from unifreeze.backend._observed import Observed, Phase
from unifreeze.backend._prefix import PrefixOptions, PrefixRunner, Rows, Scores
from unifreeze.backend._step import Setup, Stepper
from unifreeze.backend._structure import Array, Batch
from unifreeze.backend._view import Layer
from unifreeze.backend._work import Work

Cutter = Callable[[Work, Batch, Purpose], Split | NoCut]

_MOST_CHANGES = 2  # of the prefix, in steps in a row, after which it would only fill the cache


class GraphRunner(PrefixRunner):
    """Cuts the model for each policy, and runs the rest from cached or computed features.

    Args:
        stepper: Runs the whole model where there is no cut.
        setup: That stepper's.
        options: What may be skipped.
        cut: Gives the configured model cut for a purpose and for batches like the given one.
    """

    def __init__(self, stepper: Stepper, setup: Setup, options: PrefixOptions, cut: Cutter) -> None:
        self.options, self.observed = options, Observed()
        self._stepper = stepper
        purpose: Purpose = "train" if options.frozen_dropout else "inference"
        self._training = _Prefix(purpose, setup, options, cut, self.observed.training)
        self._evaluation = _Prefix("evaluate", setup, options, cut, self.observed.evaluation)

    def train(
        self, work: Work, batch: Batch, rows: Rows | None, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        prefix = self._training
        split = prefix.split_for(work, batch) if prefix.is_wanted else None
        if split is None:
            return self._stepper.step(batch, rates, seed)
        return split.step(prefix.features(split, batch, rows), batch.target, rates, seed)

    def evaluate(self, work: Work | None, layer: Layer, batch: Batch, rows: Rows | None) -> Scores:
        prefix = self._evaluation
        split = prefix.split_for(work, batch) if work and prefix.is_wanted else None
        if split is None:
            return self._stepper.evaluate(layer, batch)
        return split.evaluate(prefix.features(split, batch, rows), batch.target)

    def recheck(self) -> None:
        self._training.recheck()
        self._evaluation.recheck()

    def notes(self) -> list[str]:
        return self._training.notes() + self._evaluation.notes()


class _Prefix:
    """The cut for one purpose, which is made anew when the policy or a frozen value changes."""

    def __init__(
        self, purpose: Purpose, setup: Setup, options: PrefixOptions, cut: Cutter, phase: Phase
    ) -> None:
        self.is_wanted = options.cache is not None or purpose == "inference"
        self._purpose, self._setup, self._options = purpose, setup, options
        self._cut, self._phase = cut, phase
        self._work: Work | None = None
        self._split: Split | NoCut | None = None
        self._cache: GraphCache | None = None
        self._changes = 0  # steps in a row before which the prefix had changed

    def split_for(self, work: Work, batch: Batch) -> Split | None:
        """The split, made ready for a batch. None if the whole model must run on it."""
        if self._work is work and not self._options.is_static(work):
            self.recheck()
        if self._work is work:
            self._changes = 0
        else:
            self._changes += 1
            self._begin(work, batch)
        split = self._split
        return split if isinstance(split, Split) and split.serves(batch) else None

    def features(self, split: Split, batch: Batch, rows: Rows | None) -> Sequence[Array]:
        """The arrays at the edge, for the batch that the split has just been made ready for."""
        if self._cache is None:
            return split.features(batch)
        if self._changes > _MOST_CHANGES:
            features, computed = split.features(batch), True
        else:
            features, computed = self._cache.features(batch, rows)
        if boundary := split.boundary():
            self._phase.add_call(batch.size, boundary, skipped=0 if computed else boundary.share)
        return features

    def recheck(self) -> None:
        if isinstance(self._split, Split) and not self._split.current():
            self._work = None

    def notes(self) -> list[str]:
        if self._split is None:
            return []
        if isinstance(self._split, NoCut):
            return [f"The whole model runs at every step: {self._split.reason}."]
        notes = list(self._split.notes)
        if self._purpose == "inference":
            notes.append("The frozen prefix runs as at inference, without dropout.")
        if self._changes > _MOST_CHANGES:
            notes.append("The cache is off: the frozen prefix changes at every step.")
        return notes

    def _begin(self, work: Work, batch: Batch) -> None:
        """Cuts the model for the present policy."""
        self._work = self._split = self._cache = None  # the old cut goes first, with its memory
        split = self._split = self._refusal(work) or self._cut(work, batch, self._purpose)
        self._work = work
        if isinstance(split, NoCut):
            if self._purpose == "inference" and split.has_prefix:
                warn(f"The frozen prefix keeps its dropout: {split.reason}.")
        elif self._options.cache is not None:
            peers = self._setup.peers
            in_step = peers and peers.shards_batches and self._purpose != "evaluate"
            half = self._setup.precision != "float32"
            half = half or any(is_half(item.value.dtype) for item in work.items)
            self._cache = GraphCache(
                split,
                self._options.cache,
                self._options.data,
                peers if in_step else None,
                half,
                self._phase,
            )

    def _refusal(self, work: Work) -> NoCut | None:
        """Why there is no use in asking the backend for a cut."""
        peers = self._setup.peers
        if all(item.state.free for item in work.items):
            return NoCut("every value trains", has_prefix=False)
        if self._options.examples is None and peers and peers.shards_batches:
            return NoCut("each process has batches of its own, which the engine must join")
        return None
