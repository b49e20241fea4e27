"""Training as an expert would write it in each engine's own terms. Nothing here uses unifreeze."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

Weights = Mapping[str, NDArray[Any]]

HEAD_WIDTH = 32  # of MiniLM's attention heads
# ResNet-18's blocks, with their strides.
BLOCKS = [(f"layer{s}.{i}", 2 if s > 1 and not i else 1) for s in range(1, 5) for i in range(2)]


@dataclass(frozen=True)
class Job:
    """A model to train under AdamW and cross-entropy."""

    model: str  # "resnet", "transformer", "mlp" or "table"
    weights: Weights  # by path, in PyTorch's layouts
    trains: Callable[[str], bool]  # by path; for a statistic, whether it moves
    lr: float
    weight_decay: float = 0.01
    rows: Sequence[int] = ()  # of "embed.weight"; the gradient of the others is masked


class Loop(Protocol):
    def step(self, x: Any, y: Any) -> Any:
        """Train on NumPy arrays, and give the loss without waiting for it."""

    def wait(self) -> None:
        """Return once every update is done."""


def loop_for(name: str, job: Job) -> Loop:
    return importlib.import_module(f"perf.baselines.on_{name}").Loop(job)


def numbered(weights: Weights, prefix: str) -> list[str]:
    """The layers `prefix.0`, `prefix.1`, ... that the weights hold."""
    parts = (path.removeprefix(f"{prefix}.") for path in weights if path.startswith(f"{prefix}."))
    return [f"{prefix}.{n}" for n in sorted({int(part.partition(".")[0]) for part in parts})]
