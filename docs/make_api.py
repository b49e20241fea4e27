"""Writes api.md, the reference and the snapshot of the public surface, from the code."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
PACKAGES = "nn", "ops", "losses", "data", "optim", "recipes", "bench", "testing"
MODULES = ["unifreeze", *(f"unifreeze.{name}" for name in PACKAGES)]
MODULES += ["unifreeze_torch.lightning", "unifreeze_torch.transformers"]
MODULES += ["unifreeze_jax", "unifreeze.backend"]
# Classes that users get back from calls, but never import or make.
RESULTS = {
    "block.summary()": "unifreeze._summary:Summary",
    "uf.fast(...) as run": "unifreeze._prefix._fast:Run",
    "uf.audit(...) as report": "unifreeze._audit:AuditReport",
    "block.load_weights(...)": "unifreeze._checkpoint._key_matching:LoadReport",
    "uf.bench.compare(...)": "unifreeze.bench._result:Result",
    "uf.search(...)": "unifreeze._search._result:SearchResult",
    "uf.search(...).best": "unifreeze._search._result:Trial",
}
INTERNAL = ("rows", "machine")  # of a benchmark's result; `to_dict` is their public form
INTRO = """# API reference

Every public name. All else is private and may change. Each part lists its names, and then explains
the arguments of those that have several. The examples assume `import numpy as np` and
`import unifreeze as uf`. `python docs/make_api.py` writes this page from the docstrings."""
# Methods that only another trainer calls.
_HOSTS = ("on_", "setup", "teardown", "state_dict", "load_state_dict")


def signature(thing: Any) -> str:
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return ""
    given = inspect.signature(thing).parameters.values()
    kept = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    opaque = any(p.name in ("place", "records") for p in kept)  # only the core makes these
    return "" if opaque else str(inspect.Signature(kept))


def row(name: str, thing: Any) -> str:
    summary = " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())
    generated = summary.startswith(f"{getattr(thing, '__name__', None)}(")  # by dataclass
    if not summary or generated:
        raise ValueError(f"{name} has no docstring")
    return f"| `{name}{signature(thing)}` | {summary.replace('|', '&#124;')} |"


def details(name: str, thing: Any) -> Iterator[str]:
    """The rest of a docstring, if it has arguments or an example."""
    _, *parts = (inspect.getdoc(thing) or "").split("\n\n")
    if not any(part.startswith(("Args:", "Example:")) for part in parts):
        return
    yield f"\n### `{name}`"
    for part in parts:
        head, _, body = part.partition("\n")
        if head == "Args:":
            yield "\n| Argument | Meaning |\n|---|---|"
            for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)):
                argument, _, meaning = entry.partition(": ")
                yield f"| `{argument}` | {' '.join(meaning.split())} |"
        elif head == "Example:":
            yield f"\n```pycon\n{textwrap.dedent(body)}\n```"
        else:
            yield f"\n{' '.join(part.split())}"


def members(label: str, cls: type) -> Iterator[tuple[str, Any]]:
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("unifreeze")]
    for name, member in {n: m for base in own for n, m in vars(base).items()}.items():
        described = inspect.isroutine(member) or isinstance(member, property)
        # Every spec has the methods of Spec, and a conformance suite's tests are not its interface.
        shared = label != "Spec" and name in ("to_dict", "from_dict") and hasattr(cls, "from_dict")
        if described and not (name.startswith(("_", "test_", *_HOSTS)) or shared):
            yield f"{label}.{name}", getattr(cls, name)


def public_names(module: Any) -> list[str]:
    """A module's `__all__`, or without one all its names that have no leading underscore."""
    return getattr(module, "__all__", [name for name in dir(module) if not name.startswith("_")])


def section(module: Any) -> Iterator[str]:
    yield f"\n## {module.__name__}\n\n| Name | |\n|---|---|"
    explained: list[str] = []
    for name in public_names(module):
        thing = getattr(module, name)
        if inspect.isclass(thing) or inspect.isroutine(inspect.unwrap(thing)):
            inside = members(name, thing) if inspect.isclass(thing) else ()
            for pair in ((name, inspect.unwrap(thing)), *inside):
                yield row(*pair)
                explained += details(*pair)
        elif not inspect.ismodule(thing):
            shown = str(thing).removeprefix("typing.") if name != "backend" else "the entry point"
            yield f"| `{name}` | {shown if name == 'backend' else f'`{shown}`'} |"
    yield from explained


def page() -> str:
    lines = [INTRO]
    for name in MODULES:
        lines += section(importlib.import_module(name))
    lines.append("\n## What calls return")
    for call, home in RESULTS.items():
        module, _, name = home.partition(":")
        cls = getattr(importlib.import_module(module), name)
        fields = [f for f in inspect.get_annotations(cls) if f not in INTERNAL and f[0] != "_"]
        lines.append(f"\n### `{call}`\n\n{inspect.getdoc(cls)}")
        lines += [f"\nFields: {', '.join(f'`{field}`' for field in fields)}."] if fields else []
        if rows := [row(*pair) for pair in members("", cls)]:
            lines += ["\n| Name | |\n|---|---|", *rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
