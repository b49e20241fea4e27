"""What a model is to predict. A task has the targets, the loss, the scores and the answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from unifreeze import ops
from unifreeze.backend._step import Loss
from unifreeze.losses import CrossEntropy
from unifreeze.losses._binary import WeightedBinary

Label = str | tuple[str, ...] | float  # of one example: its class, its labels, or its number
Targets = NDArray[Any]
Logits = NDArray[np.floating[Any]]
Answers = NDArray[np.float64]

_SHOWN = 3  # classes or labels, in a line of the terminal


@dataclass(frozen=True)
class Task(ABC):
    """The job of a head. Its outputs, times `scale` and plus `mean`, are in the labels' units."""

    outputs: tuple[str, ...]  # a name for each row of the head
    mean: float = 0.0
    scale: float = 1.0

    name: ClassVar[str]  # as --task takes it
    problem_type: ClassVar[str]  # as transformers names it
    titles: ClassVar[Mapping[str, str]]  # of the scores
    ranking: ClassVar[str]  # the score by which epochs and trials are compared; higher is better
    columns: ClassVar[tuple[str, ...]]  # of an answer in a table

    @property
    def monitor(self) -> str:
        return f"val_{self.ranking}"

    @abstractmethod
    def targets(self, labels: Sequence[Any]) -> Targets:
        """The examples' labels as the loss takes them."""

    @abstractmethod
    def loss(self, y: Targets, balance: bool) -> Loss:
        """The loss for these training targets. With `balance`, rare labels count as much."""

    @abstractmethod
    def rank(self, logits: Logits, y: Targets) -> float:
        """The score that `ranking` names."""

    @abstractmethod
    def scores(self, logits: Logits, y: Targets) -> dict[str, float]:
        """All scores, in the order of `titles`."""

    @abstractmethod
    def answers(self, logits: Logits) -> Answers:
        """The probabilities or the numbers that the head's outputs stand for."""

    @abstractmethod
    def cells(self, answer: Answers) -> list[str | float]:
        """One example's answer, under `columns`."""

    @abstractmethod
    def line(self, answer: Answers) -> dict[str, str]:
        """One example's answer for the terminal, by column."""

    @abstractmethod
    def as_json(self, answer: Answers) -> dict[str, object]:
        """All of one example's answer."""

    def _likeliest(self, answer: Answers, count: int | None = None) -> dict[str, float]:
        order = np.argsort(-answer, kind="stable")[:count]
        return {self.outputs[at]: float(answer[at]) for at in order}


class Classes(Task):
    """Each example is of one class."""

    name = "classes"
    problem_type = "single_label_classification"
    titles: ClassVar = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}
    ranking = "balanced_accuracy"
    columns = ("class", "probability")

    def targets(self, labels: Sequence[str]) -> Targets:
        numbers = {name: number for number, name in enumerate(self.outputs)}
        return np.array([numbers[label] for label in labels], np.int64)

    def loss(self, y: Targets, balance: bool) -> Loss:
        counts = np.bincount(y)
        return CrossEntropy(weight=counts.mean() / counts) if balance else "cross_entropy"

    def rank(self, logits: Logits, y: Targets) -> float:
        """The mean of the classes' recalls, which a rare class sways as much as a common one."""
        right = np.bincount(y, logits.argmax(-1) == y)
        counts = np.bincount(y)
        return float(np.mean(right[counts > 0] / counts[counts > 0]))

    def scores(self, logits: Logits, y: Targets) -> dict[str, float]:
        accuracy = float(np.mean(logits.argmax(-1) == y))
        return {"accuracy": accuracy, self.ranking: self.rank(logits, y)}

    def answers(self, logits: Logits) -> Answers:
        return ops.softmax(logits.astype(np.float64), axis=-1)

    def cells(self, answer: Answers) -> list[str | float]:
        return [self.outputs[answer.argmax()], round(float(answer.max()), 6)]

    def line(self, answer: Answers) -> dict[str, str]:
        (best, chance), *others = self._likeliest(answer, _SHOWN).items()
        return {"class": best, "probability": f"{chance:.3f}", "next": _listed(others)}

    def as_json(self, answer: Answers) -> dict[str, object]:
        return {"class": self.outputs[answer.argmax()], "probabilities": self._likeliest(answer)}


class MultiLabel(Task):
    """Each example has any number of labels. One is given where its probability is over a half.

    The means over labels leave out those that no scored example has.
    """

    name = "multi-label"
    problem_type = "multi_label_classification"
    titles: ClassVar = {
        "mean_average_precision": "mean average precision",
        "micro_f1": "micro F1",
        "macro_f1": "macro F1",
        "exact_match": "exact match",
    }
    ranking = "mean_average_precision"  # F1 may stay at 0 for epochs while a model improves
    columns = ("labels", "probabilities")

    def targets(self, labels: Sequence[tuple[str, ...]]) -> Targets:
        numbers = {name: number for number, name in enumerate(self.outputs)}
        y = np.zeros((len(labels), len(numbers)), np.float32)
        for row, names in zip(y, labels, strict=True):
            row[[numbers[name] for name in names if name in numbers]] = 1
        return y

    def loss(self, y: Targets, balance: bool) -> Loss:
        having = y.sum(0)
        lacking = np.maximum(len(y) - having, 1)
        return WeightedBinary(lacking / having) if balance else "binary_cross_entropy"

    def rank(self, logits: Logits, y: Targets) -> float:
        each = [average_precision(logits[:, at], y[:, at]) for at in np.flatnonzero(y.any(0))]
        return float(np.mean(each)) if each else 0.0

    def scores(self, logits: Logits, y: Targets) -> dict[str, float]:
        given, true = logits > 0, y > 0
        hits = (given & true).sum(0)
        sizes = given.sum(0) + true.sum(0)
        scored = true.any(0)
        return {
            self.ranking: self.rank(logits, y),
            "micro_f1": float(2 * hits.sum() / sizes.sum()),
            "macro_f1": float(np.mean(2 * hits[scored] / sizes[scored])),
            "exact_match": float(np.mean((given == true).all(1))),
        }

    def answers(self, logits: Logits) -> Answers:
        return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))

    def cells(self, answer: Answers) -> list[str | float]:
        given = self.given(answer)
        return ["; ".join(given), "; ".join(f"{chance:.6f}" for chance in given.values())]

    def line(self, answer: Answers) -> dict[str, str]:
        count = len(self.given(answer))
        ranked = list(self._likeliest(answer, count + _SHOWN - 1).items())
        return {"labels": _listed(ranked[:count]), "next": _listed(ranked[count:])}

    def as_json(self, answer: Answers) -> dict[str, object]:
        return {"labels": list(self.given(answer)), "probabilities": self._likeliest(answer)}

    def given(self, answer: Answers) -> dict[str, float]:
        """The labels that an example gets, the likeliest first, with their probabilities."""
        return self._likeliest(answer, int((answer > 0.5).sum()))


class Regression(Task):
    """Each example has a number. It trains standardised, so that one rate suits any unit."""

    name = "regression"
    problem_type = "regression"
    titles: ClassVar = {
        "r2": "R²",
        "rmse": "RMSE",
        "mae": "MAE",
        "pearson": "Pearson",
        "spearman": "Spearman",
    }
    ranking = "r2"
    columns = ("prediction",)

    def targets(self, labels: Sequence[float]) -> Targets:
        return ((np.array(labels) - self.mean) / self.scale).astype(np.float32)[:, None]

    def loss(self, y: Targets, balance: bool) -> Loss:
        return "mse"

    def rank(self, logits: Logits, y: Targets) -> float:
        errors = logits.astype(np.float64) - y
        return float(1 - np.mean(errors**2) / y.var(dtype=np.float64)) if np.ptp(y) else 0.0

    def scores(self, logits: Logits, y: Targets) -> dict[str, float]:
        said, true = logits[:, 0].astype(np.float64), y[:, 0].astype(np.float64)
        errors = (said - true) * self.scale
        return {
            self.ranking: self.rank(logits, y),
            "rmse": float(np.sqrt(np.mean(errors**2))),
            "mae": float(np.mean(np.abs(errors))),
            "pearson": _correlation(said, true),
            "spearman": _correlation(_ranks(said), _ranks(true)),
        }

    def answers(self, logits: Logits) -> Answers:
        return logits.astype(np.float64) * self.scale + self.mean

    def cells(self, answer: Answers) -> list[str | float]:
        return [float(f"{answer[0]:.7g}")]  # all the digits that float32 has

    def line(self, answer: Answers) -> dict[str, str]:
        return {"prediction": figure(answer[0])}

    def as_json(self, answer: Answers) -> dict[str, object]:
        return {"prediction": float(answer[0])}


TASKS: dict[str, type[Task]] = {task.name: task for task in (Classes, Regression, MultiLabel)}


def rescaled(head: Mapping[str, Logits], old: Task, new: Task) -> dict[str, Logits]:
    """A last layer's values by path, changed to give under `new` what they gave under `old`."""
    if (old.mean, old.scale) == (new.mean, new.scale):
        return {}
    changed = {}
    for path, array in head.items():
        shift = old.mean - new.mean if array.ndim == 1 else 0
        exact = (array.astype(np.float64) * old.scale + shift) / new.scale
        changed[path] = exact.astype(array.dtype)
    return changed


def average_precision(logits: Logits, y: Targets) -> float:
    """For one label, the mean of the precisions at the logits of the examples that have it."""
    having = np.sort(logits[y > 0])
    hits = len(having) - np.searchsorted(having, having)
    given = len(logits) - np.searchsorted(np.sort(logits), having)
    return float(np.mean(hits / given))


def figure(number: float) -> str:
    """A score or a prediction for people to read: with three decimals, unless it is far from 1."""
    if abs(number) >= 1e4:
        return f"{number:,.0f}"
    return f"{number:.3f}" if abs(number) >= 0.01 or not number else f"{number:.3g}"


def _listed(chances: Sequence[tuple[str, float]]) -> str:
    return ", ".join(f"{name} {chance:.3f}" for name, chance in chances)


def _correlation(first: Answers, second: Answers) -> float:
    """Pearson's, or 0 if either side is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(numbers: Answers) -> Answers:
    """The place of each number in their order. Equal ones share the mean of their places."""
    _, groups, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes, dtype=np.float64) - (sizes - 1) / 2)[groups]
