"""What `finetune` stores beside a model's values, so that it can be used on images or texts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from unifreeze._block import Block
from unifreeze._checkpoint._manifest import typed
from unifreeze._checkpoint._saving import take_snapshot, write_snapshot
from unifreeze._checkpoint._weights import Weights
from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._images import Images
from unifreeze._cli._data._preprocessing import Preprocessing
from unifreeze._cli._data._stock_steps import STOCK, StockPreprocessing, StockTokenizing
from unifreeze._cli._data._tokenizing import Tokenizing
from unifreeze._cli._tasks import TASKS, Answers, Classes, Logits, Task, rescaled
from unifreeze._errors import CheckpointError
from unifreeze.backend import main_output

SECTION = "classifier"
_VERSION = 3
_AT_ONCE = 2**20  # outputs of the head, so that memory does not grow with inputs times classes

Steps = Preprocessing | Tokenizing  # from a user's example to the model's input


@dataclass(frozen=True)
class Classifier:
    task: Task
    steps: Steps
    engine: str  # the one that trained it
    continued: bool = False  # from a checkpoint, whose frozen values may not be the published ones

    @property
    def kind(self) -> Kind:
        return "text" if isinstance(self.steps, Tokenizing) else "image"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.outputs

    @property
    def paired(self) -> bool:
        return isinstance(self.steps, Tokenizing) and self.steps.paired

    def answers(self, net: Block, contents: Sequence[Any], size: int) -> Iterator[Answers]:
        """The answer for each text, pair or image file in turn, with batches of `size`."""
        count = size if self.kind == "image" else max(_AT_ONCE // len(self.classes), size)
        for at in range(0, len(contents), count):
            logits = self._logits(net, contents[at : at + count], size)
            if getattr(logits, "shape", ())[1:] != (len(self.classes),):
                raise CheckpointError("The file names other classes than it has. Save it again.")
            yield from self.task.answers(logits)

    def _logits(self, net: Block, contents: Sequence[Any], size: int) -> Logits:
        if not isinstance(self.steps, Tokenizing):
            return main_output(net.predict(Images(contents, self.steps)[np.arange(len(contents))]))
        texts = self.steps.encode(contents)
        if net._place.layer().notes.spec is not None:
            return net.predict(texts, batch_size=size)
        # Some native models read padding. Among texts of its own length, each gets what it would
        # get alone.
        lengths = texts._tokens.lengths
        groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
        logits = [main_output(net.predict(texts[rows], batch_size=size)) for rows in groups]
        return np.concatenate(logits)[np.argsort(np.concatenate(groups))]

    def to_dict(self) -> dict[str, object]:
        return {
            "version": _VERSION,
            "task": self.task.name,
            "label_mean": self.task.mean,
            "label_scale": self.task.scale,
            "classes": list(self.classes),
            "engine": self.engine,
            "continued": self.continued,
            self.kind: self.steps.to_dict(),
        }


def save_model(net: Block, head: str, classifier: Classifier, path: Path) -> None:
    """Saves a model whose last layer, `head`, gives numbers in the labels' own units."""
    plain = replace(classifier.task, mean=0.0, scale=1.0)
    snapshot = take_snapshot(net._place, {SECTION: replace(classifier, task=plain).to_dict()})
    values = {value.path: value.numpy() for value in net[head].parameters()}
    snapshot.arrays.update(rescaled(values, classifier.task, plain))
    write_snapshot(snapshot, path)


def classifier_in(weights: Weights) -> Classifier | None:
    """The classifier that `finetune` stored in a checkpoint. None for any other file."""
    return weights.section(SECTION, _VERSION, _classifier)


def _classifier(data: dict[str, Any]) -> Classifier:
    engine, continued = typed(data["engine"], str), typed(data.get("continued", False), bool)
    return Classifier(_task(data), _steps(data), engine, continued)


def _task(data: dict[str, Any]) -> Task:
    outputs = tuple(typed(name, str) for name in data["classes"])
    mean = typed(data.get("label_mean", 0.0), float)
    scale = typed(data.get("label_scale", 1.0), float)
    if not (outputs and math.isfinite(mean) and 0 < scale < math.inf):
        raise ValueError("its head has no outputs, or no finite scale")
    return TASKS[data.get("task", Classes.name)](outputs, mean, scale)


def _steps(data: dict[str, Any]) -> Steps:
    if data["version"] == 1:
        return Preprocessing.from_version_1(data)
    if "text" in data:
        return (StockTokenizing if STOCK in data["text"] else Tokenizing).from_dict(data["text"])
    return (StockPreprocessing if STOCK in data["image"] else Preprocessing).from_dict(
        data["image"]
    )
