"""The README and the manual are true: their examples run, their links lead somewhere."""

import ast
import doctest
import importlib
import re
import runpy
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import unifreeze as uf
from unifreeze.testing import StepConformance

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED = sorted((ROOT / "tests/fixtures").glob("manual-v*/*.txt"))
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "unifreeze").rglob("*.py"))
    if ">>> " in file.read_text()
]


def pages_to_run():
    """Today's pages, and those of earlier releases that have a block which no other page runs."""
    seen = set()
    for page in PAGES + RELEASED:
        blocks = {ast.dump(ast.parse(block)) for block in BLOCK.findall(page.read_text())}
        if page in PAGES and blocks:
            yield pytest.param(page, id=page.name)
        elif blocks - seen:
            yield pytest.param(page, id=f"{page.parent.name}/{page.name}")
        seen |= blocks


@pytest.mark.parametrize("page", list(pages_to_run()))
@pytest.mark.filterwarnings("ignore:::lightning")  # its advice on so small a run
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        if "mxnet" in block[1] and "mxnet" not in uf.engines() and "# or" not in block[1]:
            pytest.skip("the rest of the page needs MXNet")
        above = "\n" * text.count("\n", 0, block.start(1))  # so that errors name the page's line
        exec(compile(above + block[1], str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples_run(module, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(importlib.import_module(module), extraglobs={"uf": uf, "np": np})
    assert result.attempted
    assert not result.failed


class TestTheManualsBackend(StepConformance):
    engine = "toy"

    @pytest.fixture(autouse=True)
    def _engine_works(self, monkeypatch):
        toy, point = ModuleType("toy"), EntryPoint("toy", "toy:backend", "unifreeze.backends")
        exec("\n".join(BLOCK.findall((ROOT / "docs/backends.md").read_text())), vars(toy))
        monkeypatch.setitem(sys.modules, "toy", toy)
        monkeypatch.setattr("unifreeze._engines.registered", lambda: {"toy": point})
        monkeypatch.setattr("unifreeze._engines.probe", lambda name: toy.backend)

    def make_model(self):
        inner = uf.nn.Residual(uf.nn.Sequential(uf.nn.Linear(3, 3), uf.nn.Tanh()))
        return uf.build(uf.nn.Sequential(inner, uf.nn.Linear(3, 2)), engine="toy").native

    def make_inputs(self):
        return np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def test_the_public_surface_is_the_documented_one():
    pytest.importorskip("unifreeze_jax", exc_type=ImportError)
    maker = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert maker["page"]() == maker["PAGE"].read_text(encoding="utf-8")
