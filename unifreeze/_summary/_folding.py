"""From parts to the lines that are shown: repeats folded, and what says nothing new closed."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from unifreeze._summary._parts import Part, Tally

_SCREEN = 24  # lines of tree that leave room for the rest on a screen of 40
_LONGEST_PATTERN = 4
_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclass(eq=False)
class Line:
    """Parts with the same structure and state. Its counts cover them all."""

    label: str
    repeats: int
    parts: Sequence[Part]
    children: list[Line] = field(default_factory=list)
    open: bool = False

    @property
    def sample(self) -> Part:
        return self.parts[0]

    @property
    def tally(self) -> Tally:
        return Tally.of(self.parts)

    @property
    def plain_layer(self) -> bool:
        """Whether it is a layer whose values one line can describe."""
        facts = [child.facts for child in self.sample.children]
        return all(facts) and sum(bool(f and f.learnable) for f in facts) <= 2

    def shown(self) -> Iterator[Line]:
        yield self
        for child in self.children if self.open else ():
            yield from child.shown()


def fold(root: Part, depth: int | None) -> Line:
    """The tree, open to `depth`. Without one, mixed blocks open, and others while they fit."""
    top = Line(root.path, 1, [root], _lines([root], depth), depth != 0)
    if depth is None:
        _open_mixed(top)
        while closed := [x for x in top.shown() if not x.open and not x.plain_layer]:
            nearest = min(x.sample.path.count(".") for x in closed)
            closed = [x for x in closed if x.sample.path.count(".") == nearest]
            if sum(1 for _ in top.shown()) + sum(len(x.children) for x in closed) > _SCREEN:
                break
            for line in closed:
                line.open = True
    return top


def _open_mixed(line: Line) -> None:
    for child in line.children:
        if child.sample.state == "mixed" and not child.plain_layer:
            child.open = True
            _open_mixed(child)


def _lines(parents: Sequence[Part], depth: int | None) -> list[Line]:
    """The lines for the children of parents that are all alike."""
    siblings = parents[0].children
    lines = []
    below = None if depth is None else depth - 1
    opened = below is not None and below > 0
    for run in _runs([sibling.form for sibling in siblings]):
        parts = [parent.children[at] for parent in parents for at in run]
        label = _label([siblings[at].name for at in run])
        line = Line(label, len(run), parts, _lines(parts, below), opened)
        only = line.children[0] if len(line.children) == len(run) == 1 else None
        if only and only.sample.facts is None and (opened or depth is None):
            inner = f"{{{only.label}}}" if _is_list(only.label) else only.label
            only.label = f"{label}.{inner}"
            line = only
        lines.append(line)
    return lines


def _runs(forms: Sequence[int]) -> Iterator[range]:
    """The positions of equal neighbours, and of each member of a short pattern that repeats."""
    start = 0
    while start < len(forms):
        period = count = 1
        for length in range(1, _LONGEST_PATTERN + 1):
            later = range(start + length, len(forms))
            end = next((at for at in later if forms[at] != forms[at - length]), len(forms))
            times = (end - start) // length
            if times >= (2 if length == 1 else 3):
                period = length
                count = times
                break
        end = start + period * count
        yield from (range(start + offset, end, period) for offset in range(period))
        start = end


def _label(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    pieces = [found.groups() for name in names if (found := _NUMBERED.fullmatch(name))]
    if len(pieces) == len(names) and all(
        stem == next_stem and int(number) + 1 == int(next_number)
        for (stem, number), (next_stem, next_number) in itertools.pairwise(pieces)
    ):
        return f"{names[0]}-{pieces[-1][1]}"
    return ", ".join(names) if len(names) <= 4 else f"{names[0]}, {names[1]} … {names[-1]}"


def _is_list(label: str) -> bool:
    return ", " in label and not label.endswith("}")
