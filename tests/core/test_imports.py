"""The import rules: the core knows no engine, and backends know only the public core."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENGINES = {"torch", "jax", "flax", "optax", "equinox", "mxnet"}
BACKENDS = {"unifreeze_torch", "unifreeze_jax", "unifreeze_mxnet"}


def imports_in(folder):
    files = list(folder.rglob("*.py"))
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_imports_no_engine_and_no_backend():
    packages = {name.partition(".")[0] for name in imports_in(ROOT / "unifreeze")}
    assert not packages & (ENGINES | BACKENDS)


@pytest.mark.parametrize("backend", sorted(BACKENDS))
def test_a_backend_imports_no_other_and_nothing_private_of_the_core(backend):
    names = set(imports_in(ROOT / "backends" / backend))
    assert not {name.partition(".")[0] for name in names} & (BACKENDS - {backend})
    assert not [name for name in names if name.startswith("unifreeze.") and "._" in name]


@pytest.mark.parametrize(
    "code",
    [
        "import unifreeze",
        "from unifreeze._cli import main; main(['--help'], standalone_mode=False)",
    ],
)
def test_importing_and_help_load_nothing_heavy(code):
    run = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    loaded = set(subprocess.run(run, capture_output=True, text=True, check=True).stdout.split())
    assert "unifreeze" in loaded
    assert not loaded & (ENGINES | BACKENDS | {"sklearn", "huggingface_hub"})
