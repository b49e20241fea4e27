"""Specs of the layers that hold no values."""

from dataclasses import dataclass
from typing import Any

from unifreeze.nn._spec import Leaf


@dataclass(frozen=True)
class ReLU(Leaf):
    """`max(x, 0)`."""


@dataclass(frozen=True)
class GELU(Leaf):
    """The Gaussian error linear unit: exact, or with `approximate="tanh"` its tanh form."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        self._require(self.approximate in ("none", "tanh"), "approximate", '"none" or "tanh"')


@dataclass(frozen=True)
class SiLU(Leaf):
    """`x * sigmoid(x)`."""


@dataclass(frozen=True)
class Sigmoid(Leaf):
    """`1 / (1 + exp(-x))`."""


@dataclass(frozen=True)
class Tanh(Leaf):
    """The hyperbolic tangent."""


@dataclass(frozen=True)
class Identity(Leaf):
    """Passes its input on, as in the place of a head that is not wanted."""


@dataclass(frozen=True)
class Dropout(Leaf):
    """Zeroes elements with probability `p` in training. Freezing leaves it alone."""

    p: float = 0.5

    def __post_init__(self) -> None:
        self._fraction("p")
        self._require(self.p < 1, "p", "below 1")


@dataclass(frozen=True)
class Flatten(Leaf):
    """Merges the axes from `start_dim` to `end_dim`, which is -1 or counted from the start."""

    start_dim: int = 1
    end_dim: int = -1

    def __post_init__(self) -> None:
        self._whole("start_dim", least=0)
        if self.end_dim != -1:
            self._whole("end_dim", least=self.start_dim)


@dataclass(frozen=True)
class MaxPool2d(Leaf):
    """The maximum over windows of NCHW images. `stride` defaults to `kernel_size`."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0

    def __post_init__(self) -> None:
        if self.stride is None:
            object.__setattr__(self, "stride", self.kernel_size)
        self._sizes("kernel_size")
        self._sizes("stride")
        self._sizes("padding", least=0)
        fits = all(2 * p <= k for p, k in zip(self.padding, self.kernel_size, strict=True))
        self._require(fits, "padding", "at most half of kernel_size")


@dataclass(frozen=True)
class AdaptiveAvgPool2d(Leaf):
    """Averages NCHW images down to `output_size`."""

    output_size: Any

    def __post_init__(self) -> None:
        self._sizes("output_size")
