"""Every script in examples/ runs to its end, as a user would run it."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import forked
import unifreeze as uf

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))
# tests/methods/test_prompt_tuning.py runs this one, on every engine.
EXAMPLES = [script for script in EXAMPLES if script.stem != "prompt_tuning"]
ENGINES = {"torch": "torch", "jax": "jax", "flax": "jax", "optax": "jax", "mxnet": "mxnet"}
OPTIONAL = {"equinox", "keras", "lightning", "matplotlib", "peft", "transformers"}


def imports_of(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def require_what_it_uses(script, required_engines):
    named = re.findall(r'engine="(\w+)"', script.read_text(encoding="utf-8"))
    for name in sorted({*imports_of(script), *named}):
        engine = ENGINES.get(name.removeprefix("unifreeze_"))
        if engine and engine not in required_engines and engine not in uf.engines():
            pytest.skip(f"{engine} does not work here")
        if name in OPTIONAL and importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_example_runs(script, tmp_path, pytestconfig):
    require_what_it_uses(script, pytestconfig.getoption("--uf-require").split(","))
    if {"transformers", "jax"} & {*imports_of(script)}:
        [output] = forked.run(script, folder=tmp_path)
    else:
        command = sys.executable, "-X", "utf8", script
        output = subprocess.check_output(command, cwd=tmp_path, encoding="utf-8", timeout=600)
    if script.stem.startswith("own_loop_"):
        losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
        assert losses[-1] < losses[0] / 2
        assert re.search(r"stem.* frozen", output)
        assert re.search(r"body.* trainable", output)
