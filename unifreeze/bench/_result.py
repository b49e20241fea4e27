"""What a benchmark found, as a file and as tables, and how that compares with an earlier run."""

from __future__ import annotations

import json
import math
import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from unifreeze._atomic import replacing
from unifreeze._errors import DataError, listing
from unifreeze._machine import cpu_name
from unifreeze.bench._counts import Counts
from unifreeze.bench._regression import regressions, with_notes
from unifreeze.bench._statistics import Ratio, Verdict, judge, quotient, worst

FORMAT = "unifreeze-bench"
VERSION = 3


@dataclass(frozen=True)
class Side:
    """One side of a comparison. Its times and peak hold for this run on this machine only."""

    label: str
    seconds: float | None = None
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    work: int | None = None
    choice_seconds: float | None = None  # in results of release 0.2, which timed kernels apart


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
            found = regressions(self.counts, before.counts, tolerance)
            faults = tuple(dict.fromkeys([*found, *self.faults]))
            row = replace(row, faults=faults, counts=with_notes(self.counts, before.counts))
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
        rows = self.rows
        parts = [
            "\n".join(f"- {_plain(row.name)}: {_plain(f)}" for row in rows for f in row.faults),
            table([_verdict_cells(row) for row in rows if row.ratio]),
            table([_time_cells(row) for row in rows if row.ratio]),
            table([_count_cells(row) for row in rows if row.counts]),
            table([_profile_cells(row) for row in rows if row.counts]),
            "\n".join(
                f"- Note on {_plain(row.name)}: {_plain(note)}"
                for row in rows
                for note in (row.counts.notes if row.counts else ())
            ),
            _plain(", ".join(f"{key}: {value}" for key, value in self.machine.items())),
            f"Verdict: {self.verdict}",
        ]
        return "\n\n".join(part for part in parts if part)


def _as_json(pairs: list[tuple[str, object]]) -> dict[str, object]:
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
    """A result whose rows are also judged against those of a baseline."""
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


def read_result(path: str | os.PathLike[str]) -> Result:
    if not isinstance(path, str | os.PathLike):
        raise DataError(
            f"A baseline is a path, not a {type(path).__name__}. Call result.save(path) first."
        )
    try:
        data = json.loads(Path(path).expanduser().read_bytes())
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise DataError(
                f'"{path}" is not a benchmark result. Pass a file that result.save wrote.'
            )
        version = _typed(int, data.get("version"), "version")
        if version > VERSION:
            raise DataError(
                f'"{path}" has version {version} of the result format, and this unifreeze reads '
                f"up to {VERSION}. Upgrade unifreeze, or save a new baseline."
            )
        return _typed(Result, data, "result")
    except OSError as error:
        raise DataError(f'Cannot read "{path}": {error.strerror}. Check the path.') from None
    except (ValueError, RecursionError) as error:
        raise DataError(f'"{path}" is damaged: {error}. Measure and save it again.') from None


def _typed(kind: object, data: Any, where: str) -> Any:
    """JSON data as the annotated type, or a ValueError that says where it does not fit."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if data is None and NoneType in parts else _typed(parts[0], data, where)
    if origin is tuple and isinstance(data, list):
        return tuple(_typed(parts[0], item, f"{where}[{i}]") for i, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: _typed(parts[1], item, f"{where}.{key}") for key, item in data.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        hints = get_type_hints(kind)
        required = {f.name for f in fields(kind) if f.default is f.default_factory is MISSING}
        names = (name for name in hints if name in data or name in required)
        return kind(**{n: _typed(hints[n], data.get(n), f"{where}.{n}") for n in names})
    if type(data) is kind is str:
        return data
    if kind in (int, float) and type(data) in (int, kind) and 0 <= data < math.inf:
        return data
    raise ValueError(f"{where} is {'missing' if data is None else f'{data!r:.40}'}")


def _verdict_cells(row: Row) -> dict[str, str]:
    assert row.ratio is not None
    return {
        "Case": row.name,
        "Against": row.reference.label,
        "Time ratio (95%)": _ratio(row.ratio),
        "Bar": _bar(row.limit),
        "Control": str(row.control or ""),
        "Over baseline": str(row.drift or ""),
        "Pairs": str(row.ratio.pairs),
        "Verdict": row.verdict if row.limit or row.faults else "",
    }


def _time_cells(row: Row) -> dict[str, str]:
    def both(read: Callable[[Side], float | None], scale: float, digits: int) -> str:
        numbers = [read(side) for side in (row.subject, row.reference)]
        texts = ["-" if number is None else f"{number * scale:,.{digits}f}" for number in numbers]
        return "" if numbers == [None, None] else " / ".join(texts)

    return {
        "Case / what it is against": row.name,
        "Time (ms)": both(lambda side: side.seconds, 1e3, 2),
        "Compilation (s)": both(lambda side: side.compile_seconds, 1, 2),
        "Choice of kernels (s)": both(lambda side: side.choice_seconds, 1, 2),
        "Peak memory (MB)": both(lambda side: side.peak_bytes, 1e-6, 0),
        "Loss gap": "" if row.loss_gap is None else f"{row.loss_gap:.0e}",
    }


def _count_cells(row: Row) -> dict[str, str]:
    counts, theirs = row.counts, row.reference.work
    assert counts is not None
    compiled = (
        counts.compilations_per_step,
        counts.compilations_per_change,
        counts.compilations_per_return,
    )
    return {
        "Case": row.name,
        "Work": f"{counts.work:,} {counts.unit}",
        "Work ratio": f"{counts.work / theirs:.3f}" if theirs else "",
        "Gradient bytes (frozen)": _with_frozen(
            counts.gradient_bytes, counts.frozen_gradient_bytes
        ),
        "Optimizer bytes (frozen)": _with_frozen(
            counts.optimizer_bytes, counts.frozen_optimizer_bytes
        ),
        "Compilations: step, change, return": ", ".join(map(_number, compiled)),
    }


def _profile_cells(row: Row) -> dict[str, str]:
    assert row.counts is not None
    return {
        "Case": row.name,
        "Forward FLOPs": _number(row.counts.forward_work),
        "Activation bytes": _number(row.counts.activation_bytes),
        "Peak tensor bytes": _number(row.counts.peak_tensor_bytes),
        "Retained bytes": _number(row.counts.retained_bytes),
    }


def _number(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _with_frozen(total: int | None, frozen: int | None) -> str:
    return "-" if total is None else f"{total:,} ({_number(frozen)})"


def _ratio(ratio: Ratio) -> str:
    if ratio.median > 0.5:
        return str(ratio)
    return f"1/{1 / ratio.median:.1f} (1/{1 / ratio.low:.1f} to 1/{1 / ratio.high:.1f})"


def _bar(limit: float | None) -> str:
    if limit is None:
        return ""
    return f"{limit:.2f}" if limit >= 1 else f"1/{1 / limit:.3g}"


def printable(text: str) -> str:
    """A user's text without line breaks, and without a terminal's codes."""
    return "".join(char if char.isprintable() else " " for char in text)


def _plain(text: str) -> str:
    """Escapes a user's text, so that it stays text in Markdown and in a terminal."""
    return re.sub(r"([\\|*<\[`])", r"\\\1", printable(text))


def table(records: Sequence[dict[str, str]], escape: Callable[[str], str] = _plain) -> str:
    """A Markdown table, without the columns that are empty throughout."""
    if not records:
        return ""
    heads = [head for head in records[0] if any(record[head] for record in records)]
    lines = [heads, *([escape(record[head]) for head in heads] for record in records)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
