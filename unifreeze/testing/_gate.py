"""`uf_bench`, and the table of its steps at the end of a run."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from unifreeze._block import Block
from unifreeze.bench import measure
from unifreeze.bench._regression import change
from unifreeze.bench._result import Result, Row, printable, read_result, table

if TYPE_CHECKING:
    from pytest import TerminalReporter  # which older releases of pytest do not export

SAVE = "--uf-bench-save"

_PROPERTY = "uf_bench"  # of a test's report, which carries it from a worker of xdist too
_COLUMNS = {
    "Work": "work",
    "Forward FLOPs": "forward_work",
    "Activation bytes": "activation_bytes",
    "Peak tensor bytes": "peak_tensor_bytes",
    "Retained bytes": "retained_bytes",
}


@pytest.fixture
def uf_bench(request: pytest.FixtureRequest) -> Callable[..., Result]:
    """`uf.bench.measure` against a baseline kept by the test's name. A regression fails it."""
    calls = itertools.count(1)

    def bench(
        step: Callable[..., object],
        *args: object,
        block: Block,
        reference: Callable[..., object] | None = None,
        tolerance: float = 0.05,
    ) -> Result:
        call = next(calls)
        file = _baseline_of(request, call)
        saving = request.config.getoption(SAVE)
        if not (saving or file.exists()):
            request.node.user_properties.append((_PROPERTY, _summary_of(None, None, call)))
            pytest.fail(
                f'This test has no baseline at "{file}". Run pytest {SAVE}, and commit that file.',
                pytrace=False,
            )
        baseline = None if saving else file
        result = measure(
            step, *args, block=block, reference=reference, baseline=baseline, tolerance=tolerance
        )
        (row,) = result.rows
        before = None if saving else read_result(file).rows[0]
        request.node.user_properties.append((_PROPERTY, _summary_of(row, before, call)))
        if row.verdict == "regression":
            pytest.fail(_failure(row, saving), pytrace=False)
        if saving:
            result.save(file)
        return result

    return bench


def _failure(row: Row, saving: bool) -> str:
    """The message of a regression, whose first line has the likeliest cause."""
    assert row.counts is not None
    cause, *others = row.faults or [f"it takes {row.ratio} times as long as the reference"]
    lines = [
        f"The step regressed: {cause}.",
        *(f"- {fault}" for fault in others),
        *row.counts.notes,
    ]
    if saving:
        lines.append("No baseline was saved.")
    elif row.faults and not row.counts.faults():
        lines.append(f"If a rise is meant, run pytest {SAVE}.")
    return "\n".join(map(printable, lines))


def _baseline_of(request: pytest.FixtureRequest, call: int) -> Path:
    """The baseline's file, beside the test's. Names that a file system confuses get a digest."""
    name = request.node.nodeid.partition("::")[2] or request.node.name
    safe = re.sub(r"[^\w.\[\]-]+", ".", name, flags=re.ASCII)[:100]
    if safe != name.lower():
        safe += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    suffix = f"+{call}" if call > 1 else ""
    return request.path.parent / "uf_bench" / request.path.stem / f"{safe}{suffix}.json"


def _summary_of(row: Row | None, before: Row | None, call: int) -> str:
    """A step's cells and remarks, as JSON. A step without a baseline has no row."""
    counts = row.counts if row else None
    cells: dict[str, str] = {"Verdict": row.verdict if row else "no baseline"}
    for head, name in _COLUMNS.items():
        new, old = getattr(counts, name, None), getattr(before and before.counts, name, None)
        cells[head] = "-" if new is None else f"{new:,}{change(new, old)}"
    cells["Time ratio (95%)"] = str(row.ratio) if row and row.ratio else ""
    remarks = {"faults": row.faults if row else (), "notes": counts.notes if counts else ()}
    return json.dumps({"call": call, "cells": cells, **remarks})


def pytest_terminal_summary(terminalreporter: "TerminalReporter", config: pytest.Config) -> None:
    """Shows the steps of `uf_bench`, and adds them to `GITHUB_STEP_SUMMARY` where that is set."""
    if hasattr(config, "workerinput"):  # xdist's controller gets all reports
        return
    reports = (report for some in terminalreporter.stats.values() for report in some)
    steps = {}
    for report in reports:
        for name, text in getattr(report, "user_properties", ()):
            if name == _PROPERTY:
                step = json.loads(text)
                steps[report.nodeid + (f" +{step['call']}" if step["call"] > 1 else "")] = step
    if not steps:
        return

    def written(escape: Callable[[str], str], *kinds: str) -> str:
        tests = sorted(steps)
        records = [{"Test": escape(test), **steps[test]["cells"]} for test in tests]
        remarks = [(test, line) for test in tests for kind in kinds for line in steps[test][kind]]
        lines = [f"- {escape(test)}: {escape(line)}" for test, line in remarks]
        return "\n".join([table(records, str), "", *lines]).rstrip()

    terminalreporter.section("uf_bench")
    terminalreporter.write_line(written(printable, "notes"))  # the failures have shown the faults
    if file := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(file).open("a", encoding="utf-8") as summary:
                summary.write(f"\n### uf_bench\n\n{written(_as_code, 'faults', 'notes')}\n")
        except OSError as error:
            terminalreporter.write_line(f"Cannot write to GITHUB_STEP_SUMMARY: {error}")


def _as_code(text: str) -> str:
    """A user's text for GitHub, which finds no markup in entities and no mention in code."""
    unsafe = r"""[^\w ,.:/+%"'-]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\."""
    escaped = re.sub(unsafe, lambda found: f"&#{ord(found[0])};", printable(text))
    return f"<code>{escaped}</code>"
