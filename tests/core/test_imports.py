"""The import rules: the core knows no engine, and backends know only the public core."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import unifreeze as uf

ROOT = Path(__file__).parents[2]
ENGINES = {"torch", "jax", "flax", "optax", "equinox", "mxnet"}
BACKENDS = {"unifreeze_torch", "unifreeze_jax", "unifreeze_mxnet"}
HEAVY = ENGINES | BACKENDS | {"sklearn", "huggingface_hub", "ml_dtypes"}


def nodes_in(folder):
    files = list(folder.rglob("*.py"))
    assert files
    return ((file, node) for file in files for node in ast.walk(ast.parse(file.read_text())))


def imports_in(folder):
    for _, node in nodes_in(folder):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_imports_no_engine_and_no_backend():
    packages = {name.partition(".")[0] for name in imports_in(ROOT / "unifreeze")}
    assert not packages & (ENGINES | BACKENDS)


@pytest.mark.parametrize("backend", sorted(BACKENDS))
def test_a_backend_imports_no_other(backend):
    names = set(imports_in(ROOT / "backends" / backend))
    assert not {name.partition(".")[0] for name in names} & (BACKENDS - {backend})


def loaded_by(code):
    run = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    process = subprocess.run(run, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return set(process.stdout.split())


def test_importing_loads_only_numpy_and_two_small_packages():
    loaded = loaded_by("from unifreeze import *") - loaded_by("import numpy")
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages == {"unifreeze", "numpy", "safetensors", "xxhash"}
    assert not loaded & {"numpy.random", "importlib.metadata"}


def test_the_bare_import_lists_every_name_and_leaves_most_for_their_first_use():
    loaded = loaded_by(
        "import unifreeze as uf\n"
        "assert set(uf.__all__) <= set(dir(uf)) and not hasattr(uf, 'other')"
    )
    assert not loaded & {f"unifreeze.{home}" for home in uf._ON_FIRST_USE.values()}


@pytest.mark.parametrize("name", uf._ON_FIRST_USE)
def test_any_name_can_be_the_first_that_a_program_uses(name):
    loaded_by(f"from unifreeze import {name}; assert {name}.__name__.endswith({name!r})")


def test_a_stored_spec_of_a_family_opens_before_anything_else_was_used():
    block = {"type": "ResNetBlock", "depth": 3}
    loaded_by(
        "import pytest; from unifreeze import CheckpointError, nn\n"
        f"with pytest.raises(CheckpointError, match='settings'): nn.Spec.from_dict({block})"
    )


def test_help_loads_nothing_heavy():
    loaded = loaded_by("from unifreeze._cli import main; main(['--help'], standalone_mode=False)")
    assert "unifreeze" in loaded
    assert not loaded & HEAVY


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("source", ["file", "user"])
def test_only_a_type_that_numpy_lacks_loads_ml_dtypes(tmp_path, source, dtype):
    path, name = tmp_path / "w.safetensors", np.dtype(dtype).name
    save_file({"w": np.array([1.5, -2], dtype)}, path)
    made = {
        "file": f"Weights(Path({str(path)!r})).read('w')",
        "user": f"ops.astype(np.array([1.5, -2]), {name!r})",
    }
    loaded = loaded_by(
        "from pathlib import Path; import numpy as np; from unifreeze import ops\n"
        "from unifreeze._checkpoint._weights import Weights\n"
        f"array = {made[source]}\n"
        f"assert (array.dtype.name, array.tolist()) == ({name!r}, [1.5, -2])"
    )
    assert ("ml_dtypes" in loaded) == (dtype is not np.float16)


@pytest.mark.parametrize("folder", ["unifreeze", "backends/unifreeze_torch"])
def test_types_are_looked_up_by_the_function_that_knows_bfloat16(folder):
    """`np.dtype(name)` would fail only in a process that has not imported ml_dtypes yet."""
    arguments = [
        (file.name, ast.unparse(node.args[0]))
        for file, node in nodes_in(ROOT / folder)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "np.dtype"
    ]
    numpys_own = re.compile(r"np\.\w+|'[<>]?[a-zA-Z]\d*'")
    others = [(name, given) for name, given in arguments if not numpys_own.fullmatch(given)]
    assert not [each for each in others if each[0] != "_dtypes.py"], "use numpy_type"
