"""The words and numbers that the terminal and HTML forms share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from unifreeze._errors import listing
from unifreeze._state import along
from unifreeze._summary._folding import Line
from unifreeze._summary._parts import Facts, Part, Tally

ADAM_MOMENTS = 2
HEADS = ("state", "trains", "total", "share", "why")
_MOST_REASONS = 9
_ORDER = ("bias", "norm_bias", "norm_weight", "embedding", "weight", "other")


@dataclass(frozen=True)
class Page:
    """All that a summary says."""

    title: str
    tree: Line
    remarks: Sequence[str] = ()

    @cached_property
    def values(self) -> list[Part]:
        return [part for part in self.tree.sample.walk() if part.facts]

    @cached_property
    def reasons(self) -> dict[str, str]:
        """The mark of each reason. Where there are very many, the rarest share one."""
        counts = Counter(reason for part in self.values if (reason := self._reasons.get(part)))
        kept = {reason for reason, _ in counts.most_common(_MOST_REASONS)}
        numbers = {r: str(n) for n, r in enumerate((r for r in counts if r in kept), 1)}
        return {reason: numbers.get(reason, "+") for reason in counts}

    @property
    def legend(self) -> list[tuple[str, str]]:
        legend = [(mark, reason) for reason, mark in self.reasons.items() if mark != "+"]
        if rest := len(self.reasons) - len(legend):
            legend.append(("+", f"{rest:,} more, which to_dict() and Parameter.reason give."))
        return legend

    @property
    def headline(self) -> list[tuple[str, str]]:
        tally = self.tree.tally
        counts = f"{tally.trainable:,} of {tally.total:,} parameters ({share(tally)})"
        gradients = tally.trainable_bytes
        whole = tally.total_bytes
        memory = f"{_size(gradients)} of gradients + {_size(ADAM_MOMENTS * gradients)} for Adam"
        if gradients < whole:
            memory += f" (unfrozen: {_size((1 + ADAM_MOMENTS) * whole)} in all)"
        rows = [("Trainable", counts), ("Tensors", self._roles()), ("Memory", memory)]
        return [(name, text) for name, text in rows if text]

    @cached_property
    def notes(self) -> list[str]:
        named = [(part.path, part.facts) for part in self.values if part.facts]
        found = {
            "Weights are frozen while statistics still move in: {}. "
            "To pin them too, freeze the whole layer.": self.drifting,
            "Tied, and counted once: {}.": [
                " = ".join((path, listing(facts.aliases, 3)))
                for path, facts in named
                if facts.aliases
            ],
            "Trainable rows: {}.": [
                f"{_spans(facts.rows)} of the {facts.shape[facts.axis]:,}{along(facts.axis)} "
                f"in {path}"
                for path, facts in named
                if facts.rows and facts.shape and facts.learnable and not facts.tied_to
            ],
            "Not counted until the model has run: {}.": [
                path for path, facts in named if facts.shape is None
            ],
        }
        notes = [text.format(listing(items, 3)) for text, items in found.items() if items]
        return [*notes, *self.remarks]

    @cached_property
    def drifting(self) -> list[str]:
        """The norms whose weights are frozen while their statistics move."""
        paths = []
        for block in self.tree.sample.walk():
            states: dict[str | None, set[str]] = {}
            for part in block.children:
                if part.facts and (part.facts.learnable or part.facts.role == "statistic"):
                    state = part.state if part.facts.learnable else f"{part.state} statistic"
                    states.setdefault(part.facts.operation, set()).add(state)
            paths += [
                operation or block.path or block.type_name
                for operation, seen in states.items()
                if seen == {"frozen", "free statistic"}
            ]
        return paths

    def cells(self, line: Line) -> tuple[str, ...]:
        """What stands under each of `HEADS`."""
        tally = line.tally
        numbers = short(tally.trainable), short(tally.total), share(tally)
        if not tally.total:
            facts = [part.facts for part in line.sample.walk() if part.facts]
            numbers = "", _why_uncounted(facts), ""
        marks = sorted({self.reasons[reason] for reason in self.reasons_of(line)})
        why = ",".join(marks) if len(marks) <= 2 else f"{marks[0]},…"
        return _state(line), *numbers, why

    def reasons_of(self, line: Line) -> list[str]:
        found = (self._reasons.get(below) for part in line.parts for below in part.walk())
        return list(dict.fromkeys(filter(None, found)))

    @cached_property
    def _reasons(self) -> dict[Part, str]:
        """Each value's reason. Buffers have none, and statistics share that of their weights."""
        facts = {p: p.facts for p in self.values if p.facts and p.facts.role != "buffer"}
        said = {f.reason for f in facts.values() if f.learnable}
        return {p: f.as_learnable if f.as_learnable in said else f.reason for p, f in facts.items()}

    def _roles(self) -> str:
        roles = [(p.facts.role, p.state) for p in self.values if p.facts and not p.facts.tied_to]
        total = Counter(role for role, _ in roles)
        free = Counter(role for role, state in roles if state != "frozen")
        said = [_some(free[role], total[role], role) for role in _ORDER if free[role]]
        text = f"training {', '.join(said)}" if said else "none training"
        if statistics := total["statistic"]:
            pinned = statistics - free["statistic"]
            text += f"; {_some(pinned, statistics, 'statistic')} pinned"
        return text if roles else ""


def _why_uncounted(values: Sequence[Facts]) -> str:
    if any(facts.tied_to for facts in values):
        return "tied"
    return "lazy" if any(facts.shape is None for facts in values) else ""


def description(line: Line) -> str:
    """A block's class, or a value's shape."""
    if (facts := line.sample.facts) is None:
        return line.sample.type_name
    return "" if facts.shape is None else f"({', '.join(map(str, facts.shape))})"


def printable(text: str) -> str:
    """The text with control codes escaped, since names come from users and files."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def share(tally: Tally) -> str:
    """The trainable share as a percentage, which is 0% or 100% only if it is exactly that."""
    percent = 100 * tally.share
    if tally.trainable in (0, tally.total):
        return f"{percent:.0f}%"
    if percent < 0.01 or percent > 99.9:
        return "<.01%" if percent < 1 else ">99.9%"
    return f"{percent:.2f}%" if percent < 1 else f"{percent:.1f}%"


def short(number: int) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))


def _size(count: int) -> str:
    return _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def _scaled(number: float, units: Sequence[str]) -> str:
    step = 0
    while number >= 999.5 and step < len(units) - 1:
        number /= 1000
        step += 1
    decimals = 1 if step > 0 and number < 99.95 else 0
    return f"{number:.{decimals}f}{units[step]}"


def _state(line: Line) -> str:
    """The state, and for a mixed layer or value the part of it that may change."""
    part = line.sample
    if part.state != "mixed" or not line.plain_layer:
        return part.state
    free = []
    for value in part.walk():
        facts = value.facts
        if facts is None or value.state == "frozen" or facts.role == "buffer":
            continue
        if not facts.learnable:
            free.append("stats")
        elif facts.rows:
            noun = "rows" if len(facts.rows) > 1 else "row"
            free.append(f"{short(len(facts.rows))} {noun}")
        else:
            free.append(value.name)
    return f"mixed ({', '.join(dict.fromkeys(free))})"


def _some(count: int, total: int, role: str) -> str:
    noun = "other value" if role == "other" else role.replace("_", " ")
    if total > 1:
        noun += "es" if noun.endswith("s") else "s"
    if count < total:
        return f"{count:,} of {total:,} {noun}"
    return f"all {total:,} {noun}" if total > 1 else f"the one {noun}"


def _spans(rows: Sequence[int]) -> str:
    spans: list[list[int]] = []
    for row in rows:
        if spans and spans[-1][1] == row - 1:
            spans[-1][1] = row
        else:
            spans.append([row, row])
    said = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return ", ".join(said) if len(said) <= 4 else f"{', '.join(said[:3])} … {said[-1]}"
