"""What a search found: as objects, as a table, as JSON and as a page."""

import json
import math
import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from unifreeze._atomic import replacing
from unifreeze._errors import PolicyError, UnifreezeError
from unifreeze._html._charts import Point, line_chart, scatter_chart
from unifreeze._html._elements import paragraph, preformatted, section, side_by_side, table
from unifreeze._html._page import save_page
from unifreeze._policy._files import write_rules
from unifreeze._policy._policy import Policy, rules_of

_VERSION = 1  # of what `to_dict` gives
_WIDTH = 80
_NO_BEST = (
    "No trial has a score, since each diverged or its metric was never a number. "
    "Look for NaN or infinite values in the data, or pass lower lrs."
)
_COSTS = (
    "The first trial of a policy also fills the cache, so time is plotted for each trial's fastest "
    "epoch. Memory is that of the model's values, the gradients, the optimizer's state and what a "
    "step keeps for its backward pass. The cache comes on top."
)


@dataclass(frozen=True)
class Trial:
    """One policy at one rate. `score` is that of its best epoch, or NaN if it diverged.

    `trainable` counts the numbers that trained, and `history` is what `fit` gave.
    """

    name: str
    policy: Policy
    lr: float
    score: float
    history: list[dict[str, float]] = field(repr=False)
    trainable: int
    seconds: float
    _model: str = field(repr=False)  # in a search of several
    _total: int = field(repr=False)
    _epoch: int | None = field(repr=False)  # the best
    _diverged: bool = field(repr=False)
    _stopped: bool = field(repr=False)  # since it was losing
    _epoch_seconds: float = field(repr=False)  # of the fastest
    _bytes: int | None = field(repr=False)

    @property
    def _title(self) -> str:
        return title_of(self._model, self.name)


@dataclass(frozen=True, repr=False)
class SearchResult:
    """The trials, by policy and then by rate. Print it for a table."""

    trials: Sequence[Trial]
    _monitor: str
    _sign: int
    _notes: Sequence[str]

    @property
    def best(self) -> Trial:
        """The trial with the best score, and of equals the one that trains least."""
        place = self._best_place()
        if place is None:
            raise UnifreezeError(_NO_BEST)
        return self.trials[place]

    def to_dict(self) -> dict[str, Any]:
        """All of it, ready for JSON. A number that is not finite is None."""
        trials = list(map(_plain, self.trials))
        place = self._best_place()
        return {
            "version": _VERSION,
            "monitor": self._monitor,
            "mode": "min" if self._sign > 0 else "max",
            "best": None if place is None else trials[place],
            "trials": trials,
            "notes": list(self._notes),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .json file, or an .html page that plots score against time and memory."""
        suffix = Path(path).suffix.lower()
        if suffix in (".html", ".htm"):
            save_page(path, "Which layers should train?", *self._page())
        elif suffix == ".json":
            with replacing(path, UnifreezeError) as draft:
                draft.write_text(json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n")
        else:
            raise UnifreezeError(f'"{path}" does not say its format. End it in .json or .html.')

    def __repr__(self) -> str:
        rows = [self._heads(), *map(_cells, self.trials)]
        best = self._best_place()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for place, (name, *numbers) in enumerate(rows, -1):
            cells = name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])
            lines.append(f"{'*' if place == best else ' '} {'  '.join(cells)}".rstrip())
        sentences = (textwrap.fill(text, _WIDTH) for text in (self._verdict(), *self._notes))
        return "\n".join([*lines, "", *sentences])

    def _best_place(self) -> int | None:
        ranks = {
            place: (self._sign * trial.score, trial.trainable)
            for place, trial in enumerate(self.trials)
            if math.isfinite(trial.score)
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def _heads(self) -> list[str]:
        return ["policy", "lr", self._monitor, "epoch", "trainable", "seconds", "s/epoch", "memory"]

    def _verdict(self) -> str:
        if self._best_place() is None:
            return _NO_BEST
        best = self.best
        score = f"{self._monitor} {score_of(best)} after epoch {best._epoch}"
        return f"Best: {label_of(best._title, best.lr)}, with {score}."

    def _page(self) -> list[Element]:
        best = self._best_place()
        rows = table(self._heads(), map(_cells, self.trials), marked=-1 if best is None else best)
        parts = [*map(paragraph, (self._verdict(), *self._notes)), section("Trials", rows)]
        if best is None:
            return parts
        better = f"{'Lower' if self._sign > 0 else 'Higher'} and further left is better. "
        costs = side_by_side(
            self._against("time", "seconds for an epoch", lambda trial: trial._epoch_seconds),
            self._against("memory", "MB", lambda trial: (trial._bytes or math.nan) / 1e6),
        )
        policies = {trial._title: trial.policy for trial in self.trials}
        return [
            *parts,
            section("Score against cost", paragraph(better, _COSTS), costs),
            section("Learning curves", side_by_side(*map(self._curves, policies))),
            section("Policies", preformatted("\n".join(f"{n}: {p}" for n, p in policies.items()))),
        ]

    def _against(self, what: str, unit: str, cost: Callable[[Trial], float]) -> Element:
        series: dict[str, list[Point]] = {}
        for trial in self.trials:
            point = Point(cost(trial), trial.score, f"lr {_rate(trial.lr)}")
            series.setdefault(trial._title, []).append(point)
        return scatter_chart(f"Score against {what}", series, x=unit, y=self._monitor)

    def _curves(self, title: str) -> Element:
        series = {
            f"lr {_rate(trial.lr)}": [(at["epoch"], at[self._monitor]) for at in trial.history]
            for trial in self.trials
            if trial._title == title
        }
        return line_chart(title, series, x="epoch", y=self._monitor)


def title_of(model: str, name: str) -> str:
    """A policy's name, after that of its model if the search has several."""
    return f"{model}: {name}" if model else name


def label_of(title: str, lr: float) -> str:
    from unifreeze._summary._wording import printable  # rich is slow to import

    return f"{printable(title)}, lr {_rate(lr)}"


def _rate(lr: float) -> str:
    return f"{lr:g}" if lr else "default"


def score_of(trial: Trial) -> str:
    if math.isnan(trial.score):
        return "diverged" if trial._diverged else "none"
    return format(trial.score, ".4f" if 1e-3 <= abs(trial.score) < 1e4 else ".4g")


def _cells(trial: Trial) -> list[str]:
    from unifreeze._summary._parts import Tally  # rich is slow to import
    from unifreeze._summary._wording import _size, printable, share

    return [
        printable(trial._title),
        _rate(trial.lr),
        score_of(trial),
        f"{trial._epoch}, stopped" if trial._stopped else str(trial._epoch or ""),
        share(Tally(trial.trainable, trial._total)),
        f"{trial.seconds:.2f}",
        f"{trial._epoch_seconds:.3f}",
        "unknown" if trial._bytes is None else _size(trial._bytes),
    ]


def _plain(trial: Trial) -> dict[str, object]:
    """A trial as JSON data."""

    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    try:
        policy = write_rules(rules_of(trial.policy))
    except PolicyError:  # it selects by a class or a function
        policy = None
    return {
        "model": trial._model or None,
        "name": trial.name,
        "policy": policy,
        "lr": trial.lr or None,
        "score": number(trial.score),
        "epoch": trial._epoch,
        "diverged": trial._diverged,
        "stopped": trial._stopped,
        "trainable": trial.trainable,
        "share": trial.trainable / trial._total,
        "seconds": trial.seconds,
        "epoch_seconds": trial._epoch_seconds,
        "memory_bytes": trial._bytes,
        "history": [{name: number(x) for name, x in epoch.items()} for epoch in trial.history],
    }
