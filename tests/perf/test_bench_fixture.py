"""`uf_bench` as a team meets it: in a pytest run of their own."""

import html
import os
import re
import subprocess
import sys

import pytest

THEIR_TESTS = """
import os
import pytest
import torch
import unifreeze as uf

@pytest.mark.parametrize("name", ["a/b", "a:b", "A/b", "new", "<b>|_x_`"])
def test_step(uf_bench, name):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    block = uf.wrap(model).freeze("0")

    def step(x):
        for _ in range(int(os.environ["RUNS"]) if name == "a:b" else 1):
            features = model[0](x)
        model[1](features).sum().backward()

    for size in (4, 16):
        assert uf_bench(step, torch.ones(size, 8), block=block).verdict == "pass"
"""


def test_baselines_are_saved_by_test_and_a_regression_fails_its_test(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    summary = tmp_path / "summary.md"

    def run(*arguments, runs=1):
        command = [sys.executable, "-m", "pytest", "-p", "unifreeze", *arguments]
        alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "RUNS": str(runs)}
        alone["GITHUB_STEP_SUMMARY"] = str(summary)
        return subprocess.run(
            command, cwd=tmp_path, env=alone, capture_output=True, text=True
        ).stdout

    assert "4 passed" in run("--uf-bench-save", "-k", "not new")
    saved = {file: file.read_bytes() for file in (tmp_path / "uf_bench" / "test_theirs").iterdir()}
    assert len({file.name.lower() for file in saved}) == 8
    summary.write_text("Earlier steps.\n")
    output = run("-p", "xdist.plugin", "-n", "1", runs=2)
    assert "2 failed, 3 passed" in output
    assert '\nThe step regressed: the forward work rose most in "0".\n' in output
    failures, _, table = output.partition("= uf_bench =")
    assert failures.count("1,152") == 1 and "rose from 640 to 1,152 (+80%)" in failures
    assert re.search(
        r"\| test_theirs.py::test_step\[a:b\] +\| regression .* 1,152 \(\+80%\)", table
    )
    page = summary.read_text()
    for text in (table, html.unescape(page)):
        assert re.search(r"test_step\[new\]\S* +\| no baseline ", text)
    assert page.startswith("Earlier steps.") and page.count("### uf_bench") == 1
    assert "<b>" not in page and "test_step[<b>|_x_`] +2" in html.unescape(page)
    assert len({line.count("|") for line in page.splitlines() if line.startswith("|")}) == 1
    assert "Run pytest --uf-bench-save" in output  # for the test that has no baseline
    assert {file: file.read_bytes() for file in saved} == saved
