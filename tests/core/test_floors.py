"""No file imports from a higher floor, and none import each other in a circle.

Imports that are only for types, or inside a function, count like any other.
"""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# From the top down. A name covers the file or the folder; "" is the package's own __init__.py.
CORE = [
    ["__main__", "_cli", "testing"],
    [""],
    ["bench", "_search"],
    ["_training"],
    ["_prefix", "optim", "recipes", "_audit", "_create"],
    ["_block"],
    ["_summary", "_export", "_checkpoint"],
    ["_edit"],
    ["_parameter", "_predict"],
    ["_tree", "_models", "data"],
    ["nn", "ops", "losses", "_policy", "_engines"],
    ["backend", "_cache", "_atomic", "_html"],
    ["_state", "_errors", "_machine", "_dtypes", "_digests", "_pickles"],
]
BASE = ["_arrays", "_ops", "_peers", "_shards", "_layout", "_graph", "_family", "_importing"]
BASE += ["_devices", "_internals", "_random", "_tensor", "_widened"]
BASE += ["_fusion", "_long_attention"]
BACKEND = [
    ["lightning", "transformers", "_external"],
    [""],
    ["_backend"],
    ["_prefix", "_bench", "_own_loop"],
    ["_step"],
    ["_build"],
    ["_view"],
    BASE,
]
# All that our backends import of the core, besides `unifreeze`, `nn`, `ops` and the protocol.
SHARED = {
    "unifreeze._cache._cost_model",
    "unifreeze._cache._session",
    "unifreeze._digests",
    "unifreeze._dtypes",
    "unifreeze._errors",
    "unifreeze._pickles",
    "unifreeze._prefix._own_step",
    "unifreeze._training._external",
    "unifreeze.backend._arrays",
    "unifreeze.backend._build",
    "unifreeze.backend._cut",
    "unifreeze.backend._global_draws",
    "unifreeze.backend._graph_cache",
    "unifreeze.backend._kernels",
    "unifreeze.backend._low_rank",
    "unifreeze.backend._meter",
    "unifreeze.backend._narrowing",
    "unifreeze.backend._observed",
    "unifreeze.backend._refusals",
    "unifreeze.backend._remembered",
    "unifreeze.backend._rest",
    "unifreeze.backend._stepping",
    "unifreeze.backend._view",
}
PACKAGES = {ROOT / "unifreeze": CORE} | dict.fromkeys((ROOT / "backends").glob("uni*"), BACKEND)


def graph_of(package):
    """For each module of a package, those of its own that it imports."""
    trees = {}
    for file in package.rglob("*.py"):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(file.read_text())

    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, "a relative import would slip through"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in trees else node.module for name in inner)

    return {name: set(imported(tree)) & trees.keys() for name, tree in trees.items()}


def upward(graph, floors):
    depths = {name: depth for depth, names in enumerate(floors) for name in names}

    def depth(module):
        return depths[[*module.split("."), ""][1]]  # a KeyError is a file that has no floor yet

    return [(a, b) for a, imports in graph.items() for b in (a, *imports) if depth(b) < depth(a)]


@pytest.mark.parametrize("package", sorted(PACKAGES), ids=lambda package: package.name)
def test_imports_go_down_and_never_round(package):
    graph = graph_of(package)
    assert len(graph) > 30 and upward(graph, PACKAGES[package]) == []
    graphlib.TopologicalSorter(graph).prepare()


def test_backends_import_only_the_listed_private_modules_of_the_core():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "backends").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    of_core = {node.module for node in nodes if node.module.startswith("unifreeze.")}
    assert {module for module in of_core if "._" in module} == SHARED


@pytest.mark.parametrize(
    "code",
    [
        "if TYPE_CHECKING:\n    from toy.top import X",
        "def f():\n    from toy import top",
        "import toy.top",
    ],
)
def test_an_import_is_seen_wherever_it_stands(tmp_path, code):
    (package := tmp_path / "toy").mkdir()
    (package / "top.py").write_text("from toy.bottom import Y")
    (package / "bottom.py").write_text(code)
    assert upward(graph_of(package), [["top"], ["bottom"]]) == [("toy.bottom", "toy.top")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph_of(package)).prepare()
