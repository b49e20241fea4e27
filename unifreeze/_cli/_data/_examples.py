"""Labelled examples, and their split into those that train and those that are held out."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError, listing

Kind = Literal["image", "text"]

TRAINING_NAMES = ("train", "training", "trn")
HELD_OUT_NAMES = (  # the most wanted first
    *("val", "valid", "validation", "dev"),
    *("test", "testing", "tst", "eval", "evaluation"),
)


@dataclass(frozen=True, slots=True)
class Example:
    label: str
    key: str  # tells it from other examples, wherever the data set is kept
    content: Any  # a text, or a `Picture`
    place: str  # where the user finds it


@dataclass(frozen=True)
class DataSet:
    kind: Kind
    classes: tuple[str, ...]
    training: Sequence[Example]
    held_out: Sequence[Example]
    notes: Sequence[str] = ()  # what was passed over or assumed

    def labels(self, examples: Sequence[Example]) -> NDArray[np.int64]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        return np.array([numbers[example.label] for example in examples], np.int64)

    def counts(self) -> NDArray[np.intp]:
        """How many examples of each class train."""
        return np.bincount(self.labels(self.training))

    def digest(self) -> str:
        parts = [[(e.label, e.key) for e in part] for part in (self.training, self.held_out)]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


def make_data_set(
    source: str,
    kind: Kind,
    training: Sequence[Example],
    held_out: Sequence[Example] | None,
    order: Sequence[str],
    notes: Sequence[str] = (),
) -> DataSet:
    """Checks examples and makes a set of them, with its classes in the given order.

    Without `held_out`, a fifth of each class is held out.
    """
    present = {example.label for example in training}
    classes = tuple(label for label in dict.fromkeys(order) if label in present)
    if len(classes) < 2:
        found = f"only the class {classes[0]}" if classes else "0 classes"
        raise DataError(
            f'"{source}" has {found} to train on, and needs two or more. Give a folder with one '
            "folder of images for each class, a table with a column of labels, or an .npz with x "
            "and y."
        )
    if not held_out:
        training, held_out = _split(training)
    if not held_out:
        raise DataError(
            f'No class in "{source}" has an example to hold out. Give each two or more. '
            f"The classes are {listing(classes)}."
        )
    if unseen := sorted({example.label for example in held_out} - present):
        raise DataError(
            f'"{source}" holds out {kind}s of {listing(unseen)}, but has none to train on. '
            "Spell the classes alike in both parts."
        )
    if unscored := sorted(present - {example.label for example in held_out}):
        notes = [*notes, f"No {kind} of {listing(unscored)} is held out, so the scores omit them."]
    return DataSet(kind, classes, training, held_out, notes)


def _split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    members: dict[str, list[int]] = {}
    for index, example in enumerate(examples):
        members.setdefault(example.label, []).append(index)
    rng = np.random.default_rng(0)
    held = set()
    for indices in members.values():
        count = max(round(len(indices) / 5), 1) if len(indices) > 1 else 0
        held.update(rng.permutation(indices)[:count].tolist())
    training = [example for index, example in enumerate(examples) if index not in held]
    return training, [examples[index] for index in sorted(held)]
