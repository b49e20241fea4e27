"""Building: the engine's own layers from specs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import EngineError
from unifreeze.backend._structure import map_leaves
from unifreeze.backend._view import Layer


class Ops:
    """Hands an engine's arrays to a `Wiring`. The defaults suit arrays that act like NumPy's."""

    plain = False  # a `Module` or a `Residual` can take the arrays without `lift` and `lower`

    def lift(self, array: object) -> Any:
        """An array as a wiring computes with it: with operators, and known to `uf.ops`."""
        return array

    def lower(self, array: object) -> object:
        """The inverse of `lift`, which also passes whatever `lift` did not make."""
        return array

    def flatten(self, x: Any, start: int) -> object:
        """For LoRA: `x` with its axes from `start` on merged. `start` may count from the end."""
        return x.reshape(*x.shape[:start], -1)

    def add_update(self, x: Any, update: Any) -> object:
        """For LoRA: `x + update`. Override it where a layer may give another shape or type."""
        return x + update


class Children(ABC):
    """The layers inside a group, as its `Wiring` sees them."""

    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """Their names, in order."""

    @abstractmethod
    def inputs(self, name: str) -> tuple[str, ...]:
        """The names of the inputs that a child declares, its main input first."""

    def takes_any(self, name: str) -> bool:
        """Whether a child takes inputs of any name, as a native layer with `**kwargs` does."""
        return False

    def native(self, name: str) -> object:
        """A child itself, for an operation that fuses it."""
        raise _unsupported("BERT")

    @abstractmethod
    def call(self, name: str, /, *inputs: object, **named: object) -> object:
        """Run a child."""

    def training(self) -> bool:
        """Whether the group runs in training mode."""
        raise _unsupported("a Module that reads self.training")

    def values(self) -> Mapping[str, object]:
        """The layer's own arrays, with PyTorch's names and layouts."""
        return {}

    def matrix(self, name: str) -> object | None:
        """The weight of a linear child without a bias. None if a hook watches it or the group."""
        return None

    def inside(self, name: str) -> "tuple[Wiring | None, Children]":
        """A child's wiring, if it is a group, and its own children and values."""
        raise _unsupported("a Module that reaches into its layers")


class Child:
    """One of a group's `Children`, as a `Module`'s `forward` sees it: a layer to call."""

    # It has no public attribute, since each name may be that of a value or layer inside it.
    __slots__ = "_children", "_name", "_ops"

    def __init__(self, ops: Ops, children: Children, name: str) -> None:
        self._ops = ops
        self._children = children
        self._name = name

    def __call__(self, *inputs: object, **named: object) -> Any:
        ops = self._ops
        if ops.plain:
            return self._children.call(self._name, *inputs, **named)
        inputs, named = map_leaves(ops.lower, (inputs, named))
        return map_leaves(ops.lift, self._children.call(self._name, *inputs, **named))


def native_of(child: Child) -> object:
    """The engine's own layer behind a `Child`, such as the `dropout` of `Arrays.attention`."""
    return child._children.native(child._name)


def matrix_of(child: Child) -> Any:
    """The child's `Children.matrix`, as a `forward` computes with it, or None."""
    matrix = child._children.matrix(child._name)
    if matrix is None or child._ops.plain:
        return matrix
    return child._ops.lift(matrix)


class Wiring(ABC):
    """How a group connects its children: written once in the core, run by every engine."""

    label = "Group"  # what summaries call such a group
    kind: str | None = None
    sequential = False
    custom = False  # it runs code of the user's, which no file can name
    shaped = False  # its code may read shapes, and take any arguments

    def inputs(self, children: Children) -> tuple[str, ...]:
        """The names of the group's inputs, its main input first."""
        return ("input",)

    def takes_any(self, children: Children) -> bool:
        """Whether the group hands inputs that nothing declares to a child that takes them."""
        return False

    @abstractmethod
    def forward(self, ops: Ops, children: Children, /, *args: Any, **kwargs: Any) -> Any:
        """The group's output for its inputs."""


@dataclass(frozen=True)
class LinearForm:
    """How a native layer multiplies by a matrix. A convolution and an embedding do so too."""

    weight: str  # the name of the value that holds it
    inputs: int
    outputs: int
    transposed: bool = False  # it is stored as (inputs, outputs), and a convolution's as HWIO
    flatten_from: int = -1  # the axes of the input from this one on count as one
    activation: str | None = None  # the child that the layer applies to the result
    first: int = 0  # of a fused map: the row of `weight` at which it begins
    like: Any = None  # of a convolution or an embedding: the spec that computes the same
    layers: int = 0  # of a stack: how many such matrices lie along the first axis


class Builder(ABC):
    """Makes native layers. Their views have PyTorch's value names and layouts."""

    widens = False  # `leaf` and `hold` keep 16-bit arrays as they are, and `widen` works

    @abstractmethod
    def leaf(self, spec: Any, arrays: Mapping[str, NDArray[np.generic]]) -> Any:
        """A layer without children. It may keep the arrays instead of copying them."""

    @abstractmethod
    def group(self, wiring: Wiring, children: Mapping[str, Layer]) -> Any:
        """A layer that shares these children and runs `wiring` over them."""

    def hold(self, layer: Layer, name: str, array: NDArray[np.generic], constant: bool) -> None:
        """Give a group a value of its own, on the device of its others: learnable, or a buffer."""
        raise _unsupported("a Module with a Weight")

    @abstractmethod
    def tie(self, layer: Layer, name: str, source: Layer, source_name: str) -> None:
        """Make a value of one built layer the same object as a value of another."""

    @abstractmethod
    def place(self, layer: Layer, device: str) -> None:
        """Move a model to a device, such as "cpu" or "cuda:0"."""

    def linear(self, layer: Layer) -> LinearForm | None:
        """The form of a built or wrapped layer, or None if LoRA cannot adapt it."""
        return None

    def fused(self, layer: Layer) -> Mapping[str, LinearForm]:
        """The linear maps that a layer computes from its own values, by a name for each."""
        return {}

    def attach(self, layer: Layer, name: str, adapter: Layer | None) -> None:
        """Give one of the `fused` maps a LoRA group as a child of that name, or take it away."""
        raise _unsupported("LoRA on fused projections")

    def rewire(self, layer: Layer, wiring: Wiring) -> None:
        """Have a group run another wiring, also where it was compiled before."""
        raise _unsupported("adapters_off or prompt_tuning")

    def is_packed(self, layer: Layer) -> bool:
        """Whether it hides a quantised weight, in its `rest` or behind a floating-point type."""
        return False

    def cast(self, layer: Layer, dtype: str) -> None:  # noqa: B027
        """Let a layer compute in a wider type, where the engine needs to be told."""

    def widen(self, layer: Layer) -> None:
        """Let a built layer compute in float32 with its own 16-bit values."""
        raise _unsupported("16-bit values in float32")

    def bridge(self, layer: Layer, dtype: str, back: bool = True) -> None:  # noqa: B027
        """Let a layer work in a model of the type `dtype`, and keep its own.

        It casts its inputs to its own type. With `back`, its results have the model's.
        """


def _unsupported(what: str) -> EngineError:
    return EngineError(f"This engine or kind of model cannot run {what}. Use another engine.")


def form_like(spec: Any, weight: str = "weight", **options: Any) -> LinearForm | None:
    """The form of a layer that computes what an `Embedding` or a `Conv2d` spec does."""
    if hasattr(spec, "num_embeddings"):
        return LinearForm(weight, spec.num_embeddings, spec.embedding_dim, True, like=spec)
    form = LinearForm(weight, spec.in_channels, spec.out_channels, like=spec, **options)
    return form if spec.groups == 1 else None
