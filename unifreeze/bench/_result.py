"""What a benchmark found, and how that compares with an earlier run."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from unifreeze._checkpoint._atomic import replacing
from unifreeze._errors import DataError, listing
from unifreeze._machine import cpu_name
from unifreeze.bench._counts import Counts
from unifreeze.bench._ratios import Ratio, Verdict, judge, quotient, worst

FORMAT, VERSION = "unifreeze-bench", 2


@dataclass(frozen=True)
class Side:
    """One side of a comparison. Its times and peak hold for this run on this machine only."""

    label: str
    seconds: float | None = None
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    work: int | None = None
    choice_seconds: float | None = None  # spent once on a machine, on timing kernels


@dataclass(frozen=True)
class Row:
    """One comparison. `ratio` is the subject's time over the reference's."""

    name: str
    setting: str  # rows of two runs compare only where this is the same
    subject: Side
    reference: Side
    limit: float | None = None
    ratio: Ratio | None = None
    control: Ratio | None = None
    counts: Counts | None = None
    loss_gap: float | None = None
    drift: Ratio | None = None  # `ratio` over the baseline's
    drift_limit: float | None = None
    faults: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        if self.faults:
            return "regression"
        bars = (self.ratio, self.limit), (self.drift, self.drift_limit)
        return worst(judge(ratio, limit, self.control) for ratio, limit in bars if ratio and limit)

    def against(self, before: Row, tolerance: float) -> Row:
        """This row, also held to the ratio and the counts of an earlier one."""
        row = self
        if self.ratio and before.ratio and self.limit:
            row = replace(row, drift=quotient(self.ratio, before.ratio), drift_limit=1 + tolerance)
        if self.counts and before.counts:
            faults = *self.faults, *self.counts.rises(before.counts, tolerance)
            notes = *self.counts.notes, *self.counts.unjudged(before.counts)
            row = replace(row, faults=faults, counts=replace(self.counts, notes=notes))
        return row


@dataclass(frozen=True)
class Result:
    """The rows of a benchmark. `str` gives them as Markdown tables."""

    rows: tuple[Row, ...]
    machine: dict[str, str] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        """The worst of the rows: "pass", "inconclusive" or "regression"."""
        return worst(row.verdict for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes."""
        rows = [asdict(row, dict_factory=_as_json) | {"verdict": row.verdict} for row in self.rows]
        head = {"format": FORMAT, "version": VERSION, "verdict": self.verdict}
        return head | {"machine": dict(self.machine), "rows": rows}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that a later run can take as its baseline."""
        with replacing(path, DataError) as draft:
            draft.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        from unifreeze.bench._tables import markdown

        return markdown(self)


def _as_json(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in pairs}


def counterparts(baseline: Result, settings: Mapping[str, str]) -> dict[str, Row]:
    """The baseline's rows for those with these names and settings."""
    shared = {row.name: row for row in baseline.rows if row.name in settings}
    if not shared:
        raise DataError(
            f"The baseline holds {listing([row.name for row in baseline.rows]) or 'nothing'}, but "
            f"this run measures {listing(list(settings))}. Use its names, or save a new baseline."
        )
    for name, row in shared.items():
        if row.setting != settings[name]:
            raise DataError(
                f'The baseline measured "{name}" with {row.setting}, but this run has '
                f"{settings[name]}. Use the same, or save a new baseline."
            )
    return shared


def held_to(result: Result, baseline: Result, tolerance: float) -> Result:
    before = counterparts(baseline, {row.name: row.setting for row in result.rows})
    rows = (r.against(before[r.name], tolerance) if r.name in before else r for r in result.rows)
    return replace(result, rows=tuple(rows))


def describe_machine(versions: Mapping[str, str]) -> dict[str, str]:
    """The hardware, and the versions of Python and of the given engines."""
    return {
        "cpu": cpu_name(),
        "cores": str(os.cpu_count()),
        "threads": os.environ.get("OMP_NUM_THREADS", "default"),
        "python": platform.python_version(),
        **versions,
    }
