"""Labelled images, and their split into those that train and those that are held out."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unifreeze._cli._data._images import Images, Opener
from unifreeze._cli._data._preprocessing import Preprocessing
from unifreeze._errors import DataError, listing

HELD_OUT_NAMES = ("val", "valid", "validation", "dev", "test")  # the most wanted first


@dataclass(frozen=True)
class Example:
    label: str
    key: str  # tells it from other examples, wherever the data set is kept
    open: Opener


@dataclass(frozen=True)
class DataSet:
    classes: tuple[str, ...]
    training: Sequence[Example]
    held_out: Sequence[Example]
    notes: Sequence[str] = ()  # what was passed over or assumed

    def arrays(
        self, examples: Sequence[Example], preprocessing: Preprocessing
    ) -> tuple[Images, NDArray[np.int64]]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        labels = np.array([numbers[example.label] for example in examples], np.int64)
        return Images([example.open for example in examples], preprocessing), labels

    def digest(self) -> str:
        parts = [[(e.label, e.key) for e in part] for part in (self.training, self.held_out)]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


def make_data_set(
    source: str,
    training: Sequence[Example],
    held_out: Sequence[Example] | None,
    order: Sequence[str],
    notes: Sequence[str] = (),
) -> DataSet:
    """`order` lists the labels. Without `held_out`, a fifth of each class is held out."""
    present = {example.label for example in training}
    classes = tuple(label for label in dict.fromkeys(order) if label in present)
    if len(classes) < 2:
        raise DataError(
            f'"{source}" has images of {len(classes)} classes to train on, and needs two or more. '
            "Give a folder with one folder of images for each class, or an .npz with x and y."
        )
    if not held_out:
        training, held_out = _split(training)
    if not held_out:
        raise DataError(f'No class in "{source}" has an image to hold out. Give each two or more.')
    if unseen := sorted({example.label for example in held_out} - present):
        raise DataError(
            f'"{source}" holds out images of {listing(unseen)}, but has none to train on. '
            "Spell the classes alike in both parts."
        )
    return DataSet(classes, training, held_out, notes)


def _split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    members: dict[str, list[int]] = {}
    for index, example in enumerate(examples):
        members.setdefault(example.label, []).append(index)
    rng, held = np.random.default_rng(0), set()
    for indices in members.values():
        count = max(round(len(indices) / 5), 1) if len(indices) > 1 else 0
        held.update(rng.permutation(indices)[:count].tolist())
    training = [example for index, example in enumerate(examples) if index not in held]
    return training, [examples[index] for index in sorted(held)]
