"""A model under one policy, as a backend is told of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from unifreeze._state import Resolved
from unifreeze.backend._view import Layer, Value

Algorithm = Literal["sgd", "adam", "adamw"]


@dataclass(frozen=True)
class Options:
    """The options of one group of values, with PyTorch's meanings.

    `lr` is a number or a function of the step.
    """

    algorithm: Algorithm
    lr: float | Callable[[Any], Any]
    weight_decay: float = 0.0
    momentum: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def rate(self, step: Any) -> Any:
        """The learning rate at a step."""
        return self.lr(step) if callable(self.lr) else self.lr


@dataclass(frozen=True, eq=False)
class Item:
    """One value of a model with its resolved state. A tied value is one item."""

    path: str
    value: Value
    layer: Layer  # the owner of its first use
    state: Resolved
    role: str
    aliases: tuple[str, ...]  # the paths of its other uses
    paused: bool  # frozen for the moment only, so its optimizer state is kept

    @property
    def trainable(self) -> bool:
        """Whether some of it gets gradients."""
        return self.state.free and self.value.nature == "learnable"


@dataclass(frozen=True, eq=False)
class Unit:
    """What the optimizer updates with one step count: a value, or rows that began together."""

    key: str  # stays the same for as long as the unit's optimizer state lives
    item: Item
    rows: tuple[int, ...] | None
    group: int
    axis: int = 0  # along which `rows` lie


@dataclass(frozen=True, eq=False)
class Work:
    """A model under one policy."""

    layer: Layer
    items: Sequence[Item]
    units: Sequence[Unit]
    groups: Sequence[Options]  # empty under a native optimizer
    paused: frozenset[str]  # keys of units that do not train now, but keep their state
