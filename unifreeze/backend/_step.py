"""Stepping: inference, gradients and updates. The epoch loop stays in the core."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from numpy.typing import NDArray

from unifreeze._errors import EngineError
from unifreeze.backend._kernels import Kernels
from unifreeze.backend._meter import Meter
from unifreeze.backend._prefix import LoopRunner, PrefixOptions, PrefixRunner, Scores
from unifreeze.backend._structure import Batch
from unifreeze.backend._view import Layer
from unifreeze.backend._work import Item, Options, Work

Loss = str | Callable[[Any, Any], Any]  # a name, or a function of the outputs and the targets


class Peers(ABC):
    """The processes of one run, as one of them sees them."""

    rank: int
    size: int
    # The stepper takes each batch of an array data set whole, and shards it itself.
    shards_batches = False

    @abstractmethod
    def gather(self, message: bytes) -> list[bytes]:
        """Every process's message, by rank. All must call it, with messages of one length."""


@dataclass(frozen=True)
class Share:
    """This process's part in the next step."""

    sizes: tuple[int, ...]  # the examples of each process. One with 0 has only a stand-in.
    weight: float  # the share of its loss in the loss of the joined batch
    alike: bool  # whether all batches have the same shapes, but for their sizes
    whole: bool  # whether every process was given the joined batch


@dataclass(frozen=True)
class Setup:
    """What stays the same for the life of a trainer."""

    loss: Loss  # with "model", the model returns its own loss
    # Raises unless a target fits an output of this shape. Call it before any update.
    check: Callable[[tuple[int, ...], object], None]
    native_optimizer: Any = None  # the user's own, or None for those of `uf.optim`
    clip_norm: float | None = None  # the greatest norm of all units' gradients together
    # Or "bfloat16". A stepper may keep to float32, if its `notes` say so.
    precision: str = "float32"
    peers: Peers | None = None
    kernels: Kernels = field(default_factory=Kernels)
    # For one of `uf.losses`: reads from an output the shape that `check` takes.
    logits_shape: Callable[[object], tuple[int, ...]] | None = None

    @property
    def named(self) -> str:
        """The name of a loss that reads logits and targets, else ""."""
        return self.loss if isinstance(self.loss, str) and self.loss != "model" else ""


class Stepper(ABC):
    """One trainer's steps and optimizer state. It leaves the model's mode as it found it."""

    synchronous = False  # a step's loss can be read at once, and nothing waits for that
    unread = 0  # how many losses a fit should leave unread, where reading one stalls the engine
    # What the loss gave beside "loss" in the last `step` or `evaluate`, each as its mean. A step's
    # are those of the joined batch of all processes.
    parts: Mapping[str, SupportsFloat] = {}

    @abstractmethod
    def configure(self, work: Work) -> None:
        """Follow a new policy. State is kept for `work.units` and `work.paused`, by key."""

    @abstractmethod
    def step(self, batch: Batch, rates: Sequence[float], seed: int) -> SupportsFloat:
        """Train on a batch, with one learning rate for each group, and return the loss."""

    @abstractmethod
    def evaluate(self, layer: Layer, batch: Batch) -> Scores:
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
        """Take this process's part in the next step, which then joins gradients and losses."""
        raise NotImplementedError

    def accumulate(self, share: float, final: bool) -> None:
        """Have the next step add its gradients to those that await one update.

        The gradients so far keep `1 - share` of their weight. A `final` step then updates.
        """
        raise EngineError("This backend cannot accumulate gradients. Use a larger batch.")

    def call_settings(self, layer: Layer) -> AbstractContextManager[None]:
        """A context in which `Runner.predict` runs a model with the settings of these steps."""
        return nullcontext()

    def seeded(self, layer: Layer, seed: int) -> AbstractContextManager[None]:
        """A context in which the noise of one `evaluate` or `predict` follows a seed of 31 bits."""
        return nullcontext()

    def prefix(self, options: PrefixOptions) -> PrefixRunner | None:
        """A runner that takes this stepper's steps past the frozen prefix, if it has one."""
        return None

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

    own_loops: str = ""  # a sentence on what speeds up a hand-written loop, if `uf.fast` does not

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

    def loop_runner(self, layer: Layer, options: PrefixOptions) -> LoopRunner | None:
        """What serves any code that calls a model within `uf.fast`, if the engine is eager."""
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
