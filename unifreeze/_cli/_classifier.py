"""What `finetune` stores beside a model's values, so that it can be used on images or texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze import ops
from unifreeze._block import Block
from unifreeze._checkpoint._manifest import require_version, typed
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._images import Images
from unifreeze._cli._data._preprocessing import Preprocessing
from unifreeze._cli._data._tokenizing import Tokenizing
from unifreeze._errors import CheckpointError

SECTION = "classifier"
_VERSION = 2

Steps = Preprocessing | Tokenizing  # from a user's example to the model's input


@dataclass(frozen=True)
class Classifier:
    classes: tuple[str, ...]
    steps: Steps
    engine: str  # the one that trained it
    continued: bool = False  # from a checkpoint, whose frozen values may not be the published ones

    @property
    def kind(self) -> Kind:
        return "text" if isinstance(self.steps, Tokenizing) else "image"

    def classify(self, net: Block, contents: Sequence[Any], size: int) -> NDArray[np.float64]:
        """For each text or image file, the probability of each class."""
        steps = self.steps
        if isinstance(steps, Tokenizing):
            logits = net.predict(steps.encode(contents), batch_size=size)
        else:
            parts = (contents[at : at + size] for at in range(0, len(contents), size))
            batches = (Images(part, steps)[np.arange(len(part))] for part in parts)
            logits = np.concatenate([net.predict(batch) for batch in batches])
        if getattr(logits, "shape", ())[1:] != (len(self.classes),):
            raise CheckpointError("The file names other classes than it has. Save it again.")
        return ops.softmax(logits.astype(np.float64), axis=-1)

    def to_dict(self) -> dict[str, object]:
        return {
            "version": _VERSION,
            "classes": list(self.classes),
            "engine": self.engine,
            "continued": self.continued,
            self.kind: self.steps.to_dict(),
        }


def classifier_in(weights: Weights) -> Classifier | None:
    """The classifier that `finetune` stored in a checkpoint. None for any other file."""
    if weights.manifest is None or SECTION not in weights.manifest.extra:
        return None
    with faults_of(weights.path):
        data = weights.manifest.extra[SECTION]
        require_version(data, _VERSION, SECTION)
        return Classifier(
            tuple(typed(name, str) for name in data["classes"]),
            _steps(data),
            typed(data["engine"], str),
            typed(data.get("continued", False), bool),
        )


def _steps(data: dict[str, Any]) -> Steps:
    if data["version"] == 1:
        return Preprocessing.from_version_1(data)
    if "text" in data:
        return Tokenizing.from_dict(data["text"])
    return Preprocessing.from_dict(data["image"])
