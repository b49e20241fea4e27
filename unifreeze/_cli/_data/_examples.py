"""Labelled examples, and their split into those that train and those that are held out."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._cli._tasks import Classes, Label, MultiLabel, Regression, Targets, Task
from unifreeze._errors import DataError, listing

Kind = Literal["image", "text"]

_MAX_MARKS = 100_000_000  # examples times labels, each of which is a target in memory
# A saved head gives its numbers in float32, which has seven digits and ends near 1e-38.
_LEAST_SPREAD = 1e-30
_LEAST_SHARE = 1e-5  # of the mean

TRAINING_NAMES = ("train", "training", "trn")
HELD_OUT_NAMES = (  # the most wanted first
    *("val", "valid", "validation", "dev"),
    *("test", "testing", "tst", "eval", "evaluation"),
)


@dataclass(frozen=True, slots=True)
class Example:
    label: Label
    key: str  # tells it from other examples, wherever the data set is kept
    content: Any  # a text, a pair of texts, or a `Picture`
    place: str  # where the user finds it


@dataclass(frozen=True)
class DataSet:
    kind: Kind
    task: Task
    training: Sequence[Example]
    held_out: Sequence[Example]
    notes: Sequence[str] = ()  # what was passed over or assumed

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.outputs

    @property
    def paired(self) -> bool:
        return self.kind == "text" and isinstance(self.training[0].content, tuple)

    @property
    def noun(self) -> str:
        """What one example is called."""
        return "pair" if self.paired else self.kind

    def labels(self, examples: Sequence[Example]) -> Targets:
        return self.task.targets([example.label for example in examples])

    def counts(self) -> NDArray[np.intp]:
        """How many examples of each class or label train."""
        counts = Counter(name for example in self.training for name in names_in(example.label))
        return np.array([counts[name] for name in self.classes])

    def digest(self) -> str:
        parts = [[(e.label, e.key) for e in part] for part in (self.training, self.held_out)]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


def make_data_set(
    source: str,
    kind: Kind,
    training: Sequence[Example],
    held_out: Sequence[Example] | None,
    order: Sequence[Label],
    notes: Sequence[str] = (),
) -> DataSet:
    """Checks examples and makes a set of them, with its classes in the given order.

    Without `held_out`, a fifth of each class is held out.
    """
    present = _names(training)
    classes = tuple(str(label) for label in dict.fromkeys(order) if label in present)
    if len(classes) < 2:
        found = f"only the class {classes[0]}" if classes else "0 classes"
        raise DataError(
            f'"{source}" has {found} to train on, and needs two or more. Give a folder with one '
            "folder of images for each class, a table with a column of labels, or an .npz with x "
            "and y."
        )
    if not held_out:
        training, held_out = _split(training, lambda example: example.label)
    if not held_out:
        raise DataError(
            f'No class in "{source}" has an example to hold out. Give each two or more. '
            f"The classes are {listing(classes)}."
        )
    if unseen := sorted(_names(held_out) - present):
        raise DataError(
            f'"{source}" holds out {kind}s of {listing(unseen)}, but has none to train on. '
            "Spell the classes alike in both parts."
        )
    notes = [*notes, *_unscored(kind, present - _names(held_out))]
    return DataSet(kind, Classes(classes), training, held_out, notes)


def make_multi_label_set(
    source: str,
    kind: Kind,
    training: Sequence[Example],
    held_out: Sequence[Example],
    order: Sequence[str],
    notes: Sequence[str],
) -> DataSet:
    """A set with any number of labels to an example. A fifth is held out unless `held_out` is."""
    if not held_out:
        counts = Counter(name for example in training for name in names_in(example.label))

        def rarest(example: Example) -> str:
            return min(names_in(example.label), key=counts.__getitem__, default="")

        training, held_out = _split(training, rarest)
    present, scored = _names(training), _names(held_out)
    if len(present) < 2 or present.isdisjoint(scored):
        raise DataError(
            f'"{source}" has too few labels to train on and to score. --task multi-label needs '
            'two or more, each in several rows, in cells such as "red;round".'
        )
    if (rows := len(training) + len(held_out)) * len(present) > _MAX_MARKS:
        raise DataError(
            f'"{source}" has {len(present):,} labels for {rows:,} rows, and their product may be '
            f"at most {_MAX_MARKS:,}. Check --label-column, or drop the rarest labels."
        )
    notes = [*notes, *_unscored(kind, present - scored)]
    if unseen := sorted(scored - present):
        notes.append(f"Passed over, as only held-out {kind}s have them: {listing(unseen)}.")
    labels = tuple(label for label in order if label in present)
    return DataSet(kind, MultiLabel(labels), training, held_out, notes)


def make_regression_set(
    source: str,
    kind: Kind,
    training: Sequence[Example],
    held_out: Sequence[Example],
    name: str,
    notes: Sequence[str],
) -> DataSet:
    """A set with a number, the `name`, to an example. A fifth is held out unless `held_out` is."""
    if not held_out:
        training, held_out = _split(training, lambda example: None)
    for part, examples in {"training": training, "held-out": held_out}.items():
        if len({example.label for example in examples}) < 2:
            raise DataError(
                f'The {part} rows of "{source}" do not differ in "{name}", so nothing can be '
                "learnt or scored. Give more rows, with different numbers."
            )
    numbers = np.array([example.label for example in training])
    task = Regression((name,), float(numbers.mean()), float(numbers.std()))
    if task.scale < max(_LEAST_SHARE * abs(task.mean), _LEAST_SPREAD):
        fix = f"Subtract {task.mean:.10g} from each"
        if task.scale < _LEAST_SPREAD:
            fix = "Give them in a smaller unit"
        raise DataError(
            f'The numbers under "{name}" in "{source}" vary by {task.scale:.3g} around '
            f"{task.mean:.10g}, which is too fine for a model's float32 output. {fix}."
        )
    return DataSet(kind, task, training, held_out, notes)


def names_in(label: Label) -> tuple[str, ...]:
    """The class or the labels of an example. A number has none."""
    if isinstance(label, str):
        return (label,)
    return label if isinstance(label, tuple) else ()


def _names(examples: Sequence[Example]) -> set[str]:
    return {name for example in examples for name in names_in(example.label)}


def _unscored(kind: Kind, names: set[str]) -> list[str]:
    if not names:
        return []
    return [f"No {kind} of {listing(sorted(names))} is held out, so the scores omit them."]


def _split(
    examples: Sequence[Example], group_of: Callable[[Example], Hashable]
) -> tuple[list[Example], list[Example]]:
    """The examples that train, and a fixed fifth of each group to hold out."""
    members: dict[Hashable, list[int]] = {}
    for index, example in enumerate(examples):
        members.setdefault(group_of(example), []).append(index)
    rng = np.random.default_rng(0)
    held = set()
    for indices in members.values():
        count = max(round(len(indices) / 5), 1) if len(indices) > 1 else 0
        held.update(rng.permutation(indices)[:count].tolist())
    training = [example for index, example in enumerate(examples) if index not in held]
    return training, [examples[index] for index in sorted(held)]
