"""The sentences of a `plan`, made from what was observed of the frozen prefix."""

from unifreeze.backend import Cause, Stop
from unifreeze.backend._observed import Miss, Observed, Phase

_LISTED_ENDS = 3
_WORTH_A_CHANGE = 0.05  # of the forward work

_STOPS = {
    Cause.TRAINABLE: "where {value} trains",
    Cause.UNFROZEN: "where {value} is not frozen, though it gets no gradient",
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
    Miss.CHANGED: "seen before, but with other frozen values, statistics or operations",
    Miss.NO_ROOM: "seen before, but not kept",
    Miss.LOST: "seen before, but lost or out of reach",
    Miss.DISTRUSTED: "in a graph whose hits were found to be wrong",
}
_PIN = 'pin the norms with block.freeze(uf.role("statistic"))'
_CHANGES = {
    Cause.MOVING_NORM: _PIN,
    Cause.DROPOUT: "pass frozen_dropout=False",
    Cause.RANDOM: "pass frozen_dropout=False, if that noise is drawn only in training mode",
    Cause.UNFROZEN: "freeze the values that never train, such as a teacher's",
    Cause.FLAGGED: "take that flag off, as transformers' model.disable_input_require_grads() does",
}


def describe(observed: Observed, frozen_dropout: bool) -> list[str]:
    """A few lines for training and for evaluation, as far as each has run."""
    norms_move = observed.training.gains.get(Cause.MOVING_NORM, 0) > 0
    lines = []
    for title, phase in (("Training", observed.training), ("Evaluation", observed.evaluation)):
        if not (phase.work or phase.hits or phase.misses):
            continue
        if phase.work:
            skipped = phase.skipped / phase.work
            lines.append(f"{title}: {skipped:.0%} of the forward work was skipped.")
        else:
            lines.append(f"{title}:")
        details = [*_ends(phase), *_counts(phase), *_advice(phase, frozen_dropout, norms_move)]
        lines += [f"  {detail}" for detail in details]
    return lines


def _ends(phase: Phase) -> list[str]:
    """Where the prefix ended, beginning with the calls that did the most work."""
    ends = sorted(phase.ends, key=phase.ends.__getitem__, reverse=True)
    if not ends:
        return []
    if not (phase.hits or phase.misses or phase.in_prefix):
        return [f"There is no frozen prefix to cache: it would end {_place(*ends[0])}."]
    share = phase.in_prefix / phase.work if phase.work else 0
    lines = [f"The frozen prefix holds {share:.0%} of the work. It ends {_place(*ends[0])}."]
    lines += [f"It also ends {_place(*end)}." for end in ends[1:_LISTED_ENDS]]
    if len(ends) > _LISTED_ENDS:
        lines.append(f"It ends in {len(ends) - _LISTED_ENDS} more places.")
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


def _advice(phase: Phase, frozen_dropout: bool, norms_move: bool) -> list[str]:
    """The one change that would let the most work be skipped, if any would matter."""
    gains = {change: phase.gains.get(cause, 0) for cause, change in _CHANGES.items()}
    if not frozen_dropout:
        del gains[_CHANGES[Cause.DROPOUT]], gains[_CHANGES[Cause.RANDOM]]
    if examples := phase.hits + phase.misses.total():
        for_each = phase.in_prefix / examples
        gains["give the cache more room"] = phase.misses[Miss.NO_ROOM] * for_each
        if norms_move:  # which gives every evaluation other statistics
            gains[_PIN] += phase.misses[Miss.CHANGED] * for_each
    change = max(gains, key=gains.__getitem__)
    if not phase.work or gains[change] < _WORTH_A_CHANGE * phase.work:
        return []
    share = gains[change] / phase.work
    return [f"To gain most, {change}. Up to {share:.0%} more of the work could then be skipped."]
