"""`uf_bench` as a team meets it: in a pytest run of their own."""

import os
import subprocess
import sys

import pytest

THEIR_TESTS = """
import os
import pytest
import torch
import unifreeze as uf

@pytest.mark.parametrize("name", ["a/b", "a:b", "A/b", "new"])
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

    def run(*arguments, runs=1):
        command = [sys.executable, "-m", "pytest", "-p", "unifreeze", *arguments]
        alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "RUNS": str(runs)}
        return subprocess.run(
            command, cwd=tmp_path, env=alone, capture_output=True, text=True
        ).stdout

    assert "3 passed" in run("--uf-bench-save", "-k", "not new")
    saved = {file: file.read_bytes() for file in (tmp_path / "uf_bench" / "test_theirs").iterdir()}
    assert len({file.name.lower() for file in saved}) == 6
    output = run(runs=2)
    assert "2 failed, 2 passed" in output and "forward work rose from 640 to 1,152" in output
    assert "Run pytest --uf-bench-save" in output  # for the test that has no baseline
    assert {file: file.read_bytes() for file in saved} == saved
