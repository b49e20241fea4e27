"""The `uf_bench` fixture: `bench.measure`, with a baseline for each test."""

import hashlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from unifreeze._block import Block
from unifreeze.bench import measure
from unifreeze.bench._result import Result

SAVE = "--uf-bench-save"


@pytest.fixture
def uf_bench(request: pytest.FixtureRequest) -> Callable[..., Result]:
    """`uf.bench.measure` against a baseline kept by the test's name. A regression fails it."""
    calls = itertools.count(1)

    def bench(
        step: Callable[..., Any],
        *args: Any,
        block: Block,
        reference: Callable[..., Any] | None = None,
        tolerance: float = 0.05,
    ) -> Result:
        file, saving = _baseline_of(request, next(calls)), request.config.getoption(SAVE)
        if not (saving or file.exists()):
            pytest.fail(
                f'This test has no baseline at "{file}". Run pytest {SAVE}, and commit that file.',
                pytrace=False,
            )
        options: Any = {"reference": reference, "baseline": None if saving else file}
        result = measure(step, *args, block=block, tolerance=tolerance, **options)
        if result.verdict == "regression":
            advice = (
                "No baseline was saved." if saving else f"If a rise is meant, run pytest {SAVE}."
            )
            found = "; ".join(result.rows[0].faults) or "it is slower than the reference"
            pytest.fail(f"The step regressed: {found}.\n\n{result}\n{advice}", pytrace=False)
        if saving:
            result.save(file)
        request.node.add_report_section("call", "uf_bench", str(result))
        return result

    return bench


def _baseline_of(request: pytest.FixtureRequest, call: int) -> Path:
    """Beside the test's file. Names that a file system would confuse get a digest."""
    name = request.node.nodeid.partition("::")[2] or request.node.name
    safe = re.sub(r"[^\w.\[\]-]+", ".", name, flags=re.ASCII)[:100]
    if safe != name.lower():
        safe += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    suffix = f"+{call}" if call > 1 else ""
    return request.path.parent / "uf_bench" / request.path.stem / f"{safe}{suffix}.json"
