"""Stepping: inference, gradients and updates. The epoch loop stays in the core."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsFloat

from numpy.typing import NDArray

from unifreeze._errors import EngineError
from unifreeze._state import Resolved
from unifreeze.backend._cut import Request, Split
from unifreeze.backend._kernels import Kernels
from unifreeze.backend._meter import Meter
from unifreeze.backend._peers import Peers, Share
from unifreeze.backend._structure import Batch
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


@dataclass(frozen=True)
class Setup:
    """What stays the same for the life of a trainer."""

    loss: str | Callable[[Any, Any], Any]
    # Raises unless a target fits an output of this shape. Call it before any update.
    check: Callable[[tuple[int, ...], Any], None]
    native_optimizer: Any = None
    clip_norm: float | None = None
    precision: str = "float32"
    peers: Peers | None = None
    kernels: Kernels = field(default_factory=Kernels)

    @property
    def named(self) -> str:
        """The name of a loss that reads logits and targets, else ""."""
        return self.loss if isinstance(self.loss, str) and self.loss != "model" else ""


class Stepper(ABC):
    """One trainer's steps and optimizer state. It leaves the model's mode as it found it."""

    synchronous = False  # a step's loss can be read at once, and nothing waits for that
    unread = 0  # how many losses a fit should let pile up, where reading one stalls the engine

    @abstractmethod
    def configure(self, work: Work) -> None:
        """Follow a new policy. State is kept for `work.units` and `work.paused`, by key."""

    @abstractmethod
    def step(self, batch: Batch, rates: Sequence[float], seed: int) -> SupportsFloat:
        """Train on a batch, with one learning rate for each group, and return the loss."""

    @abstractmethod
    def evaluate(self, layer: Layer, batch: Batch) -> tuple[float, NDArray[Any] | None]:
        """The loss at inference, and the logits where the output has any."""

    @abstractmethod
    def grad_norms(self, norm_type: float) -> dict[str, float]:
        """The norm of each unit's last gradient before clipping, by key."""

    @abstractmethod
    def read_state(self, key: str) -> dict[str, NDArray[Any]]:
        """A unit's optimizer state; empty while fresh. The key "" names shared state.

        Arrays that are shaped like the unit's rows are in the layout of `Value.read`.
        """

    @abstractmethod
    def write_state(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        """Put back what `read_state` gave."""

    def share(self, share: Share) -> None:
        """Comes before each step of a run with peers. The step then joins gradients and losses."""
        raise NotImplementedError

    def accumulate(self, share: float, final: bool) -> None:
        """Comes before each step of a run that makes one update from several batches.

        The gradients so far keep `1 - share` of their weight. A `final` step then updates.
        """
        raise EngineError("This backend cannot accumulate gradients. Use a larger batch.")

    def split(self, batch: Batch, request: Request) -> Split | str:
        """The configured model, cut for batches like this one; or in words why it cannot be."""
        return "this engine cannot cut a model"

    def notes(self) -> list[str]:
        """The fast paths and workarounds of the present steps, a sentence each."""
        return []


class Feed(ABC):
    """A model's policy and optimizer options, for an optimizer in the user's own loop."""

    @property
    @abstractmethod
    def default(self) -> Options:
        """The options of values that are in no group."""

    @abstractmethod
    def changed(self) -> bool:
        """Whether `read` might give something new. Cheap enough for every step."""

    @abstractmethod
    def read(self) -> tuple[Layer, list[tuple[Item, Options]]]:
        """The model, and each learnable value with its options, frozen ones included."""


class Runner(ABC):
    """Runs an engine's models."""

    @abstractmethod
    def predict(self, layer: Layer, batch: Batch) -> Any:
        """The output at inference, with NumPy arrays in place of native ones."""

    @abstractmethod
    def stepper(self, setup: Setup) -> Stepper:
        """A stepper for one trainer."""

    @abstractmethod
    def optimizer(self, feed: Feed) -> Any:
        """The engine's own optimizer, for the user's own loop."""

    @abstractmethod
    def grad_norms(
        self, layer: Layer, items: Sequence[Item], grads: Any, norm_type: float
    ) -> dict[str, float]:
        """The gradient norm of each item that has a gradient, by path."""

    def peers(self, start: bool) -> Peers | None:
        """The other processes of this run, if any. Only with `start` may it connect to them."""
        return None

    def meter(self) -> Meter | None:
        """What `unifreeze.bench` watches steps with, where the backend has one."""
        return None


def snapshot(block: Any, *, training: bool = False) -> tuple[Layer, list[Item]]:
    """A block's layer, and the present state of its values with paths relative to it.

    With `training`, raises `NothingToTrainError` if nothing trains.
    """
    scope = block._place.scope()
    if training:
        scope.require_trainable()
    return block._place.layer(), scope.items()
