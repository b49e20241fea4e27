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
    ["_training", "hosted"],
    ["_prefix", "optim", "recipes", "_audit", "_create", "_load", "_unwrap"],
    ["_block"],
    ["_summary", "_export", "_checkpoint"],
    ["_freeze", "_surgery", "_matching", "_parameter", "_predict", "_merging"],
    ["_tree", "_models"],
    ["nn", "ops", "losses", "_policy", "_engines", "_data", "_datasets"],
    ["backend", "_cache", "_atomic", "_html"],
    ["_state", "_errors", "_roles", "_machine", "_dtypes", "_digests"],
]
BASE = ["_arrays", "_ops", "_peers", "_shards", "_layout", "_graph", "_family", "_importing"]
BASE += ["_internals", "_functions", "_tensor", "_widened"]
BACKEND = [
    ["lightning", "transformers", "_hosting"],
    [""],
    ["_backend"],
    ["_prefix"],
    ["_step"],
    ["_build"],
    ["_view"],
    BASE,
]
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
