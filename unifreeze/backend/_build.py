"""Building: the engine's own layers from specs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from unifreeze.backend._view import Layer

if TYPE_CHECKING:
    from unifreeze.nn._spec import Leaf


class Ops(ABC):
    """What a `Wiring` may do with an engine's arrays. Sequences are (batch, tokens, width)."""

    @abstractmethod
    def add(self, a: Any, b: Any, scale: float = 1.0) -> Any:
        """`a + scale * b`."""

    @abstractmethod
    def first_token(self, x: Any) -> Any:
        """`x[:, 0]`."""

    @abstractmethod
    def mean_token(self, x: Any, mask: Any | None) -> Any:
        """The mean over the tokens whose mask is 1."""


class Children(ABC):
    """The layers inside a group, as its `Wiring` sees them."""

    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """Their names, in order."""

    @abstractmethod
    def inputs(self, name: str) -> tuple[str, ...]:
        """The names of the inputs that a child declares, its main input first."""

    @abstractmethod
    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        """Run a child."""


class Wiring(ABC):
    """How a group connects its children: written once in the core, run by every engine."""

    label = "Group"  # what summaries call such a group
    kind: str | None = None
    sequential = False

    def inputs(self, children: Children) -> tuple[str, ...]:
        """The names of the group's inputs, its main input first."""
        return ("input",)

    @abstractmethod
    def forward(self, ops: Ops, children: Children, /, *args: Any, **kwargs: Any) -> Any:
        """The group's output for its inputs."""


class Builder(ABC):
    """Makes native layers. Their views have PyTorch's value names and layouts."""

    @abstractmethod
    def leaf(self, spec: Leaf, arrays: Mapping[str, NDArray[Any]]) -> Any:
        """A layer without children. It may keep the arrays instead of copying them."""

    @abstractmethod
    def group(self, wiring: Wiring, children: Mapping[str, Layer]) -> Any:
        """A layer that shares these children and runs `wiring` over them."""

    @abstractmethod
    def tie(self, layer: Layer, name: str, source: Layer, source_name: str) -> None:
        """Make a value of one built layer the same object as a value of another."""

    @abstractmethod
    def place(self, layer: Layer, device: str) -> None:
        """Move a model to a device, such as "cpu" or "cuda:0"."""
