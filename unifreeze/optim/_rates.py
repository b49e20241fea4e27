"""Learning rates by layer, and as functions of a step that may be a traced array."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from unifreeze import ops
from unifreeze._errors import PolicyError, require_whole
from unifreeze._policy._selectors import Selector, select
from unifreeze.optim._optimizers import Rate, scaled_rate


def layer_decay(
    selectors: Iterable[object], lr: Rate, factor: float
) -> dict[str | Selector, dict[str, Rate]]:
    """Groups in which the last selector gets `lr`, and each one before it `factor` times the next.

    What no selector picks keeps the optimizer's own rate, so begin with the embeddings or the stem
    if they train.

    >>> layer_decay(["layer3", "layer4", "fc"], lr=0.1, factor=0.5)
    {'layer3': {'lr': 0.025}, 'layer4': {'lr': 0.05}, 'fc': {'lr': 0.1}}
    """
    if isinstance(selectors, str) or not isinstance(selectors, Iterable):
        raise PolicyError('layer_decay takes a list from the input up, as in ["layer4", "fc"].')
    if not factor > 0:
        raise PolicyError(f"factor must be above 0, such as 0.8, not {factor!r}.")
    keys = [key if isinstance(key, str) else select(key) for key in selectors]
    return {
        key: {"lr": scaled_rate(lr, factor ** (len(keys) - i))} for i, key in enumerate(keys, 1)
    }


def cosine_decay(lr: float, steps: int, warmup: int = 0) -> Rate:
    """From 0 up to `lr` in `warmup` steps, then along half a cosine to 0 at step `steps`.

    >>> [round(float(cosine_decay(1.0, steps=6, warmup=2)(step)), 2) for step in range(8)]
    [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """
    return _Decay("cosine", lr, steps, warmup)


def linear_decay(lr: float, steps: int, warmup: int = 0) -> Rate:
    """From 0 up to `lr` in `warmup` steps, then in a straight line to 0 at step `steps`."""
    return _Decay("linear", lr, steps, warmup)


@dataclass(frozen=True)
class _Decay:
    shape: str
    lr: float
    steps: int
    warmup: int

    def __post_init__(self) -> None:
        if not isinstance(self.lr, Real) or not 0 <= float(self.lr) < math.inf:
            raise PolicyError(f"lr must be a number, 0 or more, not {self.lr!r:.60}.")
        require_whole("warmup", self.warmup, 0, PolicyError)
        require_whole("steps, which include the warmup,", self.steps, self.warmup + 1, PolicyError)

    def __call__(self, step: Any) -> Any:
        done = ops.clip((step - self.warmup) / (self.steps - self.warmup), 0.0, 1.0)
        left = (1 + ops.cos(math.pi * done)) / 2 if self.shape == "cosine" else 1 - done
        return self.lr * left * (ops.minimum(step / self.warmup, 1.0) if self.warmup else 1)

    def __repr__(self) -> str:
        return f"{self.shape}_decay({self.lr}, {self.steps}, warmup={self.warmup})"
