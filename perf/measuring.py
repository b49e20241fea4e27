"""One group's cases, measured in this process: losses, then counts, then time."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from perf.cases import Case
from perf.contenders import Contender, Group
from unifreeze.backend import Cost, Profile
from unifreeze.bench._counts import Counts, counting
from unifreeze.bench._result import Row, Side
from unifreeze.bench._timing import Question, Times, WarmedUp, time_interleaved, warm_up

Sides = Mapping[str, WarmedUp[Contender]]

_TWIN = "control"
_PRECISION = 0.015  # so that this run can be the baseline of a later one
# Two programs spell a loss differently, which is worth a few operators, FLOPs and bytes.
# And nested layers hold their input until they return, where a baseline's flat list does not.
_SPARE_SHARE, _SPARE_OPERATORS, _SPARE_BYTES = 0.02, 8, 16384


def measure(cases: Sequence[Case], group: Group, seconds: float | None) -> list[Row]:
    """With `seconds` of None it only counts. So it does if steps waste bytes or recompile."""
    # The control is a second copy of a reference: the cheapest, on which noise shows most.
    copied = min(
        (case.reference for case in cases),
        key=lambda name: name not in ("expert/head", "expert/96"),
    )
    # It goes first, so that no row is charged with the memory of the engine's own start.
    sides = {} if seconds is None else {_TWIN: copied}
    sides |= {name: name for case in cases for name in (case.reference, case.subject)}
    with counting() if seconds is None else nullcontext():
        warmed = {
            name: warm_up(
                name,
                partial(group.make, *side.split("/")),
                group.warm_runs,
                memory=seconds is not None,
            )
            for name, side in sides.items()
        }
    # A subject is counted once, in the row that holds it to a baseline's losses and a bar.
    counted = {case.subject: case for case in reversed(cases) if case.losses and case.limit}
    counts = {case: warmed[name].runs.counts(group.detour) for name, case in counted.items()}
    rows = [_counted_row(case, group, warmed, counts.get(case)) for case in cases]
    if seconds is not None and not any(found and found.faults() for found in counts.values()):
        variants = {name: warmed[name].variant(side.split("/")[1]) for name, side in sides.items()}
        times = time_interleaved(
            variants, list(map(_question, cases)), (_TWIN, copied), seconds, units=group.units
        )
        timed = partial(_timed_side, warmed, times, copied)
        rows = [
            replace(
                row,
                subject=timed(row.subject),
                reference=timed(row.reference),
                ratio=times.ratio(case.subject, case.reference),
                control=times.ratio(_TWIN, copied),
            )
            for case, row in zip(cases, rows, strict=True)
        ]
    rows = [_with_losses(row, case, warmed) for case, row in zip(cases, rows, strict=True)]
    return [replace(r, faults=(*r.faults, *warmed[r.subject.label].runs.faults())) for r in rows]


def _counted_row(case: Case, group: Group, warmed: Sides, counts: Counts | None) -> Row:
    faults, theirs = [], None
    if counts is not None:
        faults = counts.faults()
        if baseline := warmed[case.reference].runs.cost():
            theirs = baseline[0].work
            faults += _beyond(counts, *baseline, case)
    subject = Side(case.subject, work=None if counts is None else counts.work)
    reference = Side(case.reference, work=theirs)
    row = Row(case.name, group.setting, subject, reference, case.limit, counts=counts)
    return replace(row, faults=tuple(faults))


def _beyond(counts: Counts, cost: Cost, profile: Profile, case: Case) -> list[str]:
    """The counts in which unifreeze exceeds plain code, or the case's share of its activations."""
    share, spared = case.activations, max(cost.work - counts.work, 0) * case.joint_work
    kept = profile.activation_bytes and int(profile.activation_bytes * share)
    # On JAX a Trainer keeps the gradients for grad_norms, which plain code may write over.
    spare_peak = _SPARE_BYTES + counts.gradient_bytes
    bars = (
        (counts.unit, counts.work, cost.work, _SPARE_OPERATORS),
        ("forward FLOPs", counts.forward_work, profile.forward_work, spared),
        ("activation bytes", counts.activation_bytes, kept, _SPARE_BYTES),
        ("peak tensor bytes", counts.peak_tensor_bytes, profile.peak_tensor_bytes, spare_peak),
    )
    return [
        f"{ours:,} {unit}, where the baseline needs {theirs:,}"
        for unit, ours, theirs, spare in bars
        if ours is not None and theirs is not None and ours > theirs * (1 + _SPARE_SHARE) + spare
    ]


def _question(case: Case) -> Question:
    close = case.losses and case.limit is not None and case.limit >= 1
    return Question(case.subject, case.reference, case.limit, _PRECISION if close else math.inf)


def _timed_side(warmed: Sides, times: Times, copied: str, side: Side) -> Side:
    warm = warmed[side.label]
    timed = warm.side(side.label, times, side.work)
    if side.label == copied:  # the control went first, and the two may share what it compiled
        warm = warmed[_TWIN]
    compiled = warm.runs.compile_seconds
    if compiled is None:
        compiled = warm.side(side.label, times).compile_seconds
    return replace(timed, compile_seconds=compiled)


def _with_losses(row: Row, case: Case, warmed: Sides) -> Row:
    """Two sides that compute different losses do different work, so their times say nothing."""
    if not case.losses:
        return row
    both = warmed[case.subject].runs, warmed[case.reference].runs
    for contender in both:
        while len(contender.losses) < case.losses:
            contender.sample(1)
    ours, theirs = (np.array(contender.losses[: case.losses]) for contender in both)
    gap = float(np.abs(ours - theirs).max())
    if gap <= case.loss_gap:
        return replace(row, loss_gap=gap)
    fault = f"losses of {ours.round(5).tolist()}, where the baseline has {theirs.round(5).tolist()}"
    return replace(row, loss_gap=gap if math.isfinite(gap) else None, faults=(*row.faults, fault))
