"""The plugin as a third party meets it: in a pytest run of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import unifreeze_numpy

THEIR_TESTS = """
import sys
import numpy as np
import pytest
import unifreeze as uf
from plain import Module
from unifreeze.testing import ViewConformance

class TestPlain(ViewConformance):
    engine = "plain"

    def make_model(self):
        table = np.ones((3, 2))
        return Module(embed=Module(w=table), out=Module(w=table, b=np.zeros(3)))

def test_plain_view_says_what_it_cannot_do_and_loads_no_engine():
    with pytest.raises(uf.EngineError, match="cannot run models"):
        uf.Trainer(uf.wrap(Module(w=np.ones(2))))
    assert not {"torch", "jax", "mxnet", "rich"} & sys.modules.keys()

def test_each(uf_engine):
    assert uf_engine == "plain"
"""


@pytest.fixture
def run(tmp_path):
    """Runs pytest where the backends "plain" and "absent" are installed."""
    source = Path(unifreeze_numpy.__file__).read_text()
    (tmp_path / "plain.py").write_text(source.replace('name = "numpy"', 'name = "plain"'))
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    (info := tmp_path / "plain-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plain\nVersion: 1\n")
    points = "[unifreeze.backends]\nplain = plain:backend\nabsent = absent_engine:backend\n"
    (info / "entry_points.txt").write_text(points)

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-p", "unifreeze", "-ra", *arguments]
        command.append("--assert=plain")  # or pytest rewrites the whole package in each run
        alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=alone, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


def test_a_view_alone_passes_its_part_and_a_missing_engine_is_a_skip(run):
    code, output = run("-k", "plain or absent")
    assert code == 0, output
    assert "10 passed, 1 skipped" in output
    assert "absent does not work here. No module named 'absent_engine'" in output


def test_a_required_engine_fails_and_a_mistyped_one_stops_the_run(run):
    code, output = run("-k", "absent", "--uf-require=plain, absent")
    assert code == 1 and "absent is required, but does not work here" in output
    code, output = run("--uf-require=plian")
    assert code == pytest.ExitCode.USAGE_ERROR and "no engine 'plian'" in output


@pytest.mark.parametrize(
    ("right", "wrong", "test"),
    [
        ("self.native.copy()", "self.native", "test_reading_gives_a_copy"),
        ("self.native[...] = array", "pass", "test_writing_copies_into"),
        ("self._module.notes = notes", "pass", "test_loaded_values_start_frozen"),
    ],
)
def test_the_suite_catches_a_faulty_view(run, tmp_path, right, wrong, test):
    source = tmp_path / "plain.py"
    source.write_text(source.read_text().replace(right, wrong))
    code, output = run("-k", test)
    assert code == 1 and f"FAILED test_theirs.py::TestPlain::{test}" in output
