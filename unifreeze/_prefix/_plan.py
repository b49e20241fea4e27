"""The sentences of a `plan`, made from what was observed of the frozen prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

from unifreeze._cache._cost_model import Caches
from unifreeze._cache._session import CacheStatus, Miss
from unifreeze._cache._store import LIMIT_VARIABLE
from unifreeze.backend import CacheSession, Cause, Observed, Stop
from unifreeze.backend._kernels import fast_paths_off
from unifreeze.backend._observed import Phase

_LISTED_ENDS = 3
_WORTH_A_CHANGE = 0.05  # of the forward work
_MOST_VERSIONS = 32  # of an example, beyond which it counts as new in every epoch

_STOPS = {
    Cause.TRAINABLE: "where {value} trains",
    Cause.UNFROZEN: "where {value} is not frozen, though it gets no gradient",
    Cause.CHANGING: "where {value} may change from step to step",
    Cause.MOVING_NORM: "at a norm{layer} whose statistics move",
    Cause.DROPOUT: "at dropout{layer}, which is random",
    Cause.RANDOM: "at {operation}{layer}, which is random",
    Cause.FLAGGED: "at {operation}{layer}, which asks for the gradient of an activation",
    Cause.MIXING: "at {operation}{layer}, which may mix examples",
    Cause.UNKNOWN: "at {operation}{layer}, which is not known to keep examples apart",
    Cause.READ: "at {operation}{layer}, which reads the numbers",
    Cause.WRITE: "at {operation}{layer}, which writes to shared memory",
}
_MISSES = {
    Miss.NEW: "new",
    Miss.CHANGED: "seen before, but with other frozen values, statistics, operations or padding",
    Miss.NO_ROOM: "seen before, but not kept",
    Miss.LOST: "seen before, but lost or out of reach",
    Miss.DISTRUSTED: "in a graph whose hits were found to be wrong",
}
_DECISIONS = {
    Caches.GIVEN_UP: "The cache was left for {kind}: computing its prefix beats a lookup.",
    Caches.PAUSED: "No example of {kind} has come again, so its caching pauses until one does.",
}
_NO_DROPOUT = "pass frozen_dropout=False"
_PIN = 'pin the norms with block.freeze(uf.role("statistic"))'
_VIEWS = "if the data set augments at random, pass uf.data.Views(dataset, 4) in its place"
_CHANGES = {
    Cause.MOVING_NORM: _PIN,
    Cause.DROPOUT: _NO_DROPOUT,
    Cause.RANDOM: f"{_NO_DROPOUT}, if that noise is drawn only in training mode",
    Cause.UNFROZEN: "freeze the values that never train, such as a teacher's",
    Cause.FLAGGED: "take that flag off, as transformers' model.disable_input_require_grads() does",
    Cause.PADDING: "pass skip_padding=True, if you ignore the output's masked positions",
}


@dataclass(frozen=True)
class Plan:
    """What became of a frozen prefix. It holds no model and no features.

    Attributes:
        observed: The sums of the runners.
        frozen_dropout: The option that they ran under.
        notes: Their further sentences.
        has_cache: Whether caching was on.
        status: That of the cache, if it was used.
        has_views: Whether the training data keeps to a few versions of each example.
    """

    observed: Observed
    frozen_dropout: bool
    notes: Sequence[str]
    has_cache: bool
    status: CacheStatus | None
    has_views: bool

    @staticmethod
    def of(
        observations: Sequence[Observed],
        frozen_dropout: bool,
        notes: Sequence[str],
        session: CacheSession | None,
    ) -> "Plan":
        """The plan of some runners that share a session, as it stands now."""
        total = Observed()
        for observed in observations:
            total.add(observed)
        status = session.status() if session else None
        has_views = session is not None and session.has_views
        notes = list(dict.fromkeys(notes))
        return Plan(total, frozen_dropout, notes, session is not None, status, has_views)

    def lines(self) -> list[str]:
        """Training and evaluation, as far as each has run, then the notes, then the cache."""
        training, evaluation = self.observed.training, self.observed.evaluation
        lines = self._phase("Training", training) + self._phase("Evaluation", evaluation)
        lines += self.notes
        for phase in (training, evaluation):
            if phase.caching in _DECISIONS:
                lines.append(_DECISIONS[phase.caching].format(kind=phase.kind.name.lower()))
        if fast_paths_off():
            lines.append("The fast paths are off, since UNIFREEZE_FAST=off.")
        elif not self.has_cache:
            lines.append("The cache is off.")
        elif self.status:
            lines.append(_fullness(self.status))
        return lines

    def obstacles(self) -> dict[str, str]:
        """By their topic, the sentences on options that keep the cache from paying."""
        found = {}
        advice = self._advice(self.observed.training)
        if advice and advice.change in (_CHANGES[Cause.DROPOUT], _CHANGES[Cause.RANDOM]):
            found["dropout"] = str(advice)
        if self.status and (self.status.full or self.status.stopped):
            found["room"] = _fullness(self.status)
        return found

    def _phase(self, title: str, phase: Phase) -> list[str]:
        if not (phase.work or phase.hits or phase.misses):
            return []
        heading = f"{title}:"
        if phase.work:
            heading += f" {phase.skipped / phase.work:.0%} of the forward work was skipped."
        details = _ends(phase) + _counts(phase)
        if advice := self._advice(phase):
            details.append(str(advice))
        return [heading, *(f"  {detail}" for detail in details)]

    def _advice(self, phase: Phase) -> "_Advice | None":
        """The one change that would let the most work be skipped, if any would matter."""
        gains = {change: phase.gains.get(cause, 0) for cause, change in _CHANGES.items()}
        if not self.frozen_dropout:
            del gains[_CHANGES[Cause.DROPOUT]], gains[_CHANGES[Cause.RANDOM]]
        if examples := phase.hits + phase.misses.total():
            for_each = phase.in_prefix / examples
            gains["give the cache more room"] = phase.misses[Miss.NO_ROOM] * for_each
            # Norms that move in training give every evaluation other statistics.
            if self.observed.training.gains.get(Cause.MOVING_NORM, 0) > 0:
                gains[_PIN] += phase.misses[Miss.CHANGED] * for_each
            epochs = 0 if self.has_views else _epochs_all_new(self.observed)
            if epochs and phase is self.observed.training:
                gains[_VIEWS] = phase.in_prefix * (epochs - 1) / epochs
        change = max(gains, key=gains.__getitem__)
        if not phase.work or gains[change] < _WORTH_A_CHANGE * phase.work:
            return None
        return _Advice(change, gains[change] / phase.work)


@dataclass(frozen=True)
class _Advice:
    change: str
    share: float  # of the forward work

    def __str__(self) -> str:
        gain = f"Up to {self.share:.0%} more of the work could then be skipped."
        return f"To gain most, {self.change}. {gain}"


def _epochs_all_new(observed: Observed) -> int:
    """For how many epochs the training examples have stayed new, or 0 unless that is known.

    In a first epoch all data is new. Where no trainer counts the epochs, the passes over the
    validation data do, less one that may have come before any training.
    """
    training, evaluation = observed.training, observed.evaluation
    epochs = len(observed.epochs)
    if not epochs and (validated := _new_examples(evaluation)):
        epochs = (evaluation.hits + evaluation.misses.total()) // validated - 1
    new = _new_examples(training)
    again = training.hits + training.misses.total() - new
    # With n versions of each example, about (epochs - 1) / 2n come again for each new one.
    expected = new * min((epochs - 1) / (2 * _MOST_VERSIONS), 1 / 2)
    return epochs if again < expected else 0


def _new_examples(phase: Phase) -> int:
    return phase.misses[Miss.NEW] + phase.misses[Miss.UNTOLD]


def _fullness(status: CacheStatus) -> str:
    sentences = [f"The cache holds {status.nbytes / 1e3:,.0f} kB."]
    if status.full:
        sentences.append(f"It is full at {status.limit / 1e3:,.0f} kB, which is its limit.")
        sentences.append(f"Set {LIMIT_VARIABLE}, or pass uf.Cache(limit_mb=...).")
    if status.stopped:
        kinds = " or ".join(kind.name.lower() for kind in status.stopped)
        sentences.append(f'"auto" stores no more for {kinds} until an example comes again.')
        sentences.append("A uf.Cache would store them all.")
    return " ".join(sentences)


def _ends(phase: Phase) -> list[str]:
    """Where the prefix ended, beginning with the calls that did the most work."""
    ends = sorted(phase.ends, key=phase.ends.__getitem__, reverse=True)
    # What reads the same result further on, as a residual sum does, has no value to name.
    named = {(after, stop.cause) for after, stop in ends if stop and stop.name}
    ends = [
        (at, stop) for at, stop in ends if not stop or stop.name or (at, stop.cause) not in named
    ]
    if not ends:
        return []
    if not (phase.hits or phase.misses or phase.in_prefix):
        return [f"There is no frozen prefix to cache: it would end {_place(*ends[0])}."]
    share = phase.in_prefix / phase.work if phase.work else 0
    lines = [f"The frozen prefix holds {share:.0%} of the work. It ends {_place(*ends[0])}."]
    lines += [f"It also ends {_place(*end)}." for end in ends[1:_LISTED_ENDS]]
    if len(ends) > _LISTED_ENDS:
        lines.append(f"It ends in {len(ends)} places in all.")
    return lines


def _place(after: str, stop: Stop | None) -> str:
    start = f'after "{after}", ' if after else ""
    if stop is None:
        return f"{start}where its result is returned, kept, or read from outside Python"
    return start + _STOPS[stop.cause].format(
        value=f'"{stop.name}"' if stop.name else "a value",
        operation=stop.name or "an operation",
        layer=f' in "{stop.layer}"' if stop.layer else "",
    )


def _counts(phase: Phase) -> list[str]:
    misses = phase.misses.total()
    if not (phase.hits or misses):
        return []
    line = f"It is cached: {phase.hits:,} examples hit and {misses:,} missed"
    reasons = [f"{phase.misses[why]:,} {_MISSES[why]}" for why in _MISSES if phase.misses[why]]
    return [f"{line} ({'; '.join(reasons)})." if reasons else f"{line}."]
