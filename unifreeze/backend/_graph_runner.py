"""The prefix runner of an engine that runs graphs, and can cut one after its frozen prefix."""

from collections.abc import Callable, Sequence
from typing import SupportsFloat

from unifreeze._dtypes import is_half
from unifreeze._errors import warn
from unifreeze.backend._cut import NoCut, Purpose, Split
from unifreeze.backend._graph_cache import GraphCache
from unifreeze.backend._kernels import fast_paths_off
from unifreeze.backend._observed import Observed, Phase
from unifreeze.backend._prefix import PrefixOptions, PrefixRunner, Rows, Scores
from unifreeze.backend._step import Setup, Stepper
from unifreeze.backend._structure import Array, Batch
from unifreeze.backend._text_prefix import TextPrefix, sample_of
from unifreeze.backend._texts import Texts
from unifreeze.backend._view import Layer
from unifreeze.backend._work import Item, Work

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
        split = prefix.split_for(work, batch, rows) if prefix.is_wanted else None
        if split is None:
            return self._stepper.step(batch, rates, seed)
        return split.step(prefix.features(split, batch, rows), batch.target, rates, seed)

    def evaluate(self, work: Work | None, layer: Layer, batch: Batch, rows: Rows | None) -> Scores:
        prefix = self._evaluation
        split = prefix.split_for(work, batch, rows) if work and prefix.is_wanted else None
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
        self._texts = _padded_texts(options)
        self._always_cuts = options.cache is not None or purpose == "inference"
        self.is_wanted = self._always_cuts or self._texts is not None
        self._purpose, self._setup, self._options = purpose, setup, options
        self._cut, self._phase = cut, phase
        self._work: Work | None = None
        self._split: Split | NoCut | None = None
        self._cache: GraphCache | None = None
        self._changes = 0  # steps in a row before which the prefix had changed
        self._text_prefix: TextPrefix | None = None
        self._by_length = False  # the text prefix serves the present batch
        self._obstacle = ""  # why texts have run at their batch's width

    def split_for(self, work: Work, batch: Batch, rows: Rows | None) -> Split | None:
        """The split, made ready for a batch. None if the whole model must run on it."""
        if self._work is work and not self._options.is_static(work):
            self.recheck()
        if self._work is work:
            self._changes = 0
        else:
            self._changes += 1
            self._begin(work, batch)
        split = self._split
        if not isinstance(split, Split):
            return None
        self._by_length = False
        if self._text_prefix and rows is not None:
            self._by_length = self._text_prefix.serves(batch, rows)
            if not self._by_length:
                self._obstacle = "the model is cut differently at some widths"
        return split if self._by_length or split.serves(batch) else None

    def features(self, split: Split, batch: Batch, rows: Rows | None) -> Sequence[Array]:
        """The arrays at the edge, for the batch that the split has just been made ready for."""
        features: Sequence[Array]
        if self._by_length:
            assert self._text_prefix is not None and rows is not None
            cached = self._changes <= _MOST_CHANGES
            features, computed = self._text_prefix.features(batch, rows, cached)
        elif self._cache is None:
            return split.features(batch)
        elif self._changes > _MOST_CHANGES:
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
        if isinstance(self._split, NoCut):
            return [f"The whole model runs at every step: {self._split.reason}."]
        notes = []
        if self._obstacle:
            notes.append(f"Padding is computed at the batch's width: {self._obstacle}.")
        elif self._text_prefix:
            notes.append("The frozen prefix computes each text at a width near its own length.")
        if self._split is None:
            return notes
        notes += self._split.notes
        if self._purpose == "inference":
            notes.append("The frozen prefix runs as at inference, without dropout.")
        if self._changes > _MOST_CHANGES:
            notes.append("The cache is off: the frozen prefix changes at every step.")
        return notes

    def _begin(self, work: Work, batch: Batch) -> None:
        """Cuts the model for the present policy."""
        self._work = self._split = self._cache = None  # the old cut goes first, with its memory
        self._text_prefix = None
        self._obstacle = self._texts.obstacle(work.layer) if self._texts else ""
        texts = self._texts.called_like(batch) if self._texts and not self._obstacle else None
        if not (texts or self._always_cuts):
            self._work = work
            return
        first = sample_of(texts) if texts else batch
        split = self._split = self._refusal(work) or self._cut(work, first, self._purpose)
        self._work = work
        if isinstance(split, NoCut):
            if self._purpose == "inference" and split.has_prefix:
                warn(f"The frozen prefix keeps its dropout: {split.reason}.")
            return
        peers = self._setup.peers
        if not (peers and peers.shards_batches and self._purpose != "evaluate"):
            peers = None  # each process computes its own batches
        half = self._setup.precision != "float32"
        half = half or any(is_half(item.value.dtype) for item in work.items)
        session = self._options.cache
        if session is not None:
            self._cache = GraphCache(split, session, self._options.data, peers, half, self._phase)
        if texts:
            self._text_prefix = TextPrefix(split, texts, session, peers, half, self._phase)

    def _refusal(self, work: Work) -> NoCut | None:
        """Why there is no use in asking the backend for a cut."""
        peers = self._setup.peers
        if not any(map(_may_hold_frozen_layers, work.items)):
            return NoCut("every value trains", has_prefix=False)
        if self._options.examples is None and peers and peers.shards_batches:
            return NoCut("each process has batches of its own, which the engine must join")
        return None


def _padded_texts(options: PrefixOptions) -> Texts | None:
    """The data's texts, if they have padding and it may be skipped."""
    texts = options.texts
    if texts is None or options.skip_padding is False or fast_paths_off():
        return None
    return texts if texts.lengths.min() < texts.lengths.max() else None


def _may_hold_frozen_layers(item: Item) -> bool:
    """Whether a value is frozen, or has frozen rows and the shape of a stack of matrices."""
    may_be_stack = len(item.value.shape or ()) > 2
    return not item.state.free or (item.state.rows is not None and may_be_stack)
