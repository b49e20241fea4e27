"""`--allowed-skips`, in pytest runs of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

THEIR_FILES = {
    "test_calls.py": """
import pytest
def test_passes(): pass
def test_call(): pytest.skip("no GPU [here]")
@pytest.mark.skipif(True, reason="too old")
def test_mark(): pass
@pytest.mark.xfail
def test_known_fault(): assert False
""",
    "test_module.py": "import pytest; pytest.importorskip('absent_library')",
    "folder/conftest.py": "import pytest; pytest.importorskip('absent_engine')",
    "folder/test_inside.py": "def test_inside(): pass",
}


def run(folder, lists, *arguments):
    """The exit status, and the names of what was skipped without leave."""
    (folder / "folder").mkdir(exist_ok=True)
    for name, text in THEIR_FILES.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "allowed_skips", "-p", "xdist", *arguments]
    for number, text in enumerate(lists):
        (folder / f"{number}.txt").write_text(text)
        command.append(f"--allowed-skips={number}.txt")
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parent)}
    process = subprocess.run(
        command, cwd=folder, env=os.environ | alone, capture_output=True, text=True
    )
    lines = [line for line in process.stdout.splitlines() if line.startswith("UNLISTED")]
    return process.returncode, [line.split()[1].removesuffix(":") for line in lines]


@pytest.mark.parametrize("workers", ["0", "1"])
def test_only_listed_skips_pass(workers, tmp_path):
    everything = [
        "folder",
        "test_calls.py::test_call",
        "test_calls.py::test_mark",
        "test_module.py",
    ]
    assert run(tmp_path, ["# too old\n\ntoo\n"], "-n", workers) == (1, everything)
    lists = ["no GPU [here]\ntoo old\n", "could not import 'absent_*"]
    assert run(tmp_path, lists, "-n", workers) == (0, [])


def test_without_a_list_any_skip_passes(tmp_path):
    assert run(tmp_path, []) == (0, [])


def test_a_missing_list_is_an_error(tmp_path):
    assert run(tmp_path, [], "--allowed-skips=absent.txt") == (pytest.ExitCode.USAGE_ERROR, [])
