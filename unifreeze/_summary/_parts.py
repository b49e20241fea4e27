"""A snapshot of a model's blocks and values as plain data. No array is read."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from unifreeze._state import explain
from unifreeze._tree._scan import Node, Scope, Use
from unifreeze.nn._spec import Leaf


@dataclass(frozen=True)
class Tally:
    """Learnable elements and their bytes. A tied value counts at its first path only."""

    trainable: int = 0
    total: int = 0
    trainable_bytes: int = 0
    total_bytes: int = 0

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Tally:
        tallies = [part.tally for part in parts]
        return cls(
            trainable=sum(tally.trainable for tally in tallies),
            total=sum(tally.total for tally in tallies),
            trainable_bytes=sum(tally.trainable_bytes for tally in tallies),
            total_bytes=sum(tally.total_bytes for tally in tallies),
        )

    @property
    def share(self) -> float:
        return self.trainable / self.total if self.total else 0.0


@dataclass(frozen=True)
class Facts:
    """What is known of a value and not of a block."""

    shape: tuple[int, ...] | None
    dtype: str
    role: str
    rows: tuple[int, ...] | None
    axis: int
    reason: str
    as_learnable: str  # the reason that a learnable value in the same state would have
    aliases: tuple[str, ...]  # on its first path only
    tied_to: str | None  # on the others, that first path
    operation: str | None

    @property
    def learnable(self) -> bool:
        return self.role not in ("statistic", "buffer")


@dataclass(eq=False)
class Part:
    """A block that holds values, or one value."""

    name: str
    path: str
    type_name: str
    state: str  # "trainable", "frozen" or "mixed"; "free" for what may change but is not learnable
    tally: Tally
    form: int  # equal for parts with the same structure and state
    facts: Facts | None = None
    children: list[Part] = field(default_factory=list)

    def walk(self) -> Iterator[Part]:
        stack = [self]
        while stack:
            part = stack.pop()
            yield part
            stack.extend(reversed(part.children))


def snapshot(scope: Scope) -> Part:
    inside = set(scope.nodes)
    forms: dict[Hashable, int] = {}

    def number(*form: Hashable) -> int:
        return forms.setdefault(form, len(forms))

    def value(use: Use) -> Part:
        facts, state, tally = _read(use, scope.entries[use.entry])
        rows = facts.rows, facts.axis
        form = number(facts.shape, facts.dtype, facts.role, rows, state, not facts.tied_to)
        return Part(use.name, use.path, facts.role, state, tally, form, facts)

    def block(node: Node) -> Part:
        values = [value(use) for use in node.uses] if node in inside else []
        blocks = (block(child) for child in node.children.values() if child in inside)
        children = values + [part for part in blocks if part.children]
        if not node.layer.ordered:  # JAX sorts layer10 before layer2
            children.sort(key=lambda part: (part.facts is None, _natural(part.name)))
        spec = node.layer.notes.spec  # names a built layer alike on every engine
        kind = type(spec).__name__ if isinstance(spec, Leaf) else node.layer.type_name
        form = number(kind, *((child.name, child.form) for child in children))
        return Part(
            node.name, node.path, kind, _joint(children), Tally.of(children), form, None, children
        )

    return block(scope.node)


def _read(use: Use, first: Use) -> tuple[Facts, str, Tally]:
    """A value's facts, state and counts. `first` is its first use, at which it is counted."""
    entry = use.entry
    record = entry.record
    resolved = entry.resolve(record)
    shape = use.value.shape
    facts = Facts(
        shape=shape,
        dtype=use.value.dtype,
        role=use.role,
        rows=resolved.rows,
        axis=resolved.axis,
        reason=explain(record, resolved, entry.learnable),
        as_learnable=explain(record, resolved, True),
        aliases=tuple(u.path for u in entry.uses if u is not use) if use is first else (),
        tied_to=None if use is first else first.path,
        operation=use.operation_name,
    )
    if resolved.rows is not None:
        state = "mixed"
    elif resolved.free:
        state = "trainable" if entry.learnable else "free"
    else:
        state = "frozen"
    if shape is None or facts.tied_to or not entry.learnable:
        return facts, state, Tally()
    total = math.prod(shape)
    free = total if resolved.free else 0
    if resolved.rows is not None:
        free = total // shape[resolved.axis] * len(resolved.rows)
    bits = _bits(facts.dtype)
    return facts, state, Tally(free, total, free * bits // 8, total * bits // 8)


def _joint(children: list[Part]) -> str:
    """A block's state. Pinned statistics leave it trainable, and moving ones make frozen mixed."""
    states = {child.state for child in children if _has(child, "learnable")}
    others = {child.state for child in children if _has(child, "statistic")}
    if not states:
        states = others or {child.state for child in children}
        return "free" if states & {"free", "mixed"} else "frozen"
    if len(states) > 1 or (states == {"frozen"} and others & {"free", "mixed"}):
        return "mixed"
    return states.pop()


def _has(part: Part, nature: str) -> bool:
    if part.facts is None:
        return any(_has(child, nature) for child in part.children)
    return part.facts.learnable if nature == "learnable" else part.facts.role == nature


def _natural(name: str) -> list[tuple[int, str]]:
    """A key that sorts the numbers in a name by their value."""
    return [(len(piece) if piece.isdigit() else 0, piece) for piece in re.split(r"(\d+)", name)]


@cache
def _bits(dtype: str) -> int:
    """The bits of an element, read from the type's name since NumPy lacks some engines' types."""
    found = re.search(r"\d+", dtype)
    return int(found[0]) if found else 8
