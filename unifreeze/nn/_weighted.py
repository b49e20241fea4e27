"""Specs of the layers that hold values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unifreeze._errors import DataError
from unifreeze.nn._spec import Leaf, Slot


def _weight_and_bias(shape: tuple[int, ...], bias: bool) -> dict[str, Slot]:
    bound = math.prod(shape[1:]) ** -0.5
    slots = {"weight": Slot(shape, "uniform", bound)}
    return slots | {"bias": Slot(shape[:1], "uniform", bound)} if bias else slots


@dataclass(frozen=True)
class Linear(Leaf):
    """An affine map over the last axis."""

    in_features: int
    out_features: int
    bias: bool = True

    def __post_init__(self) -> None:
        self._whole("in_features", "out_features")

    def _slots(self) -> dict[str, Slot]:
        return _weight_and_bias((self.out_features, self.in_features), self.bias)

    def _resized(self, shapes: Mapping[str, tuple[int, ...]]) -> Leaf:
        outputs, inputs = shapes["weight"][-2:]  # LoRA's factors may be stacked
        return replace(self, in_features=inputs, out_features=outputs)


@dataclass(frozen=True)
class _Conv(Leaf):
    in_channels: int
    out_channels: int
    kernel_size: Any
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    bias: bool = True
    _axes: ClassVar[int]  # how many it slides along

    def __post_init__(self) -> None:
        self._whole("in_channels", "out_channels", "groups")
        for name in ("kernel_size", "stride", "dilation"):
            self._sizes(name, self._axes)
        if self.padding == "same":
            reach = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]
            even = max(self.stride) == 1 and not any(r % 2 for r in reach)
            self._require(even, "padding", "given in numbers for a stride or an even kernel")
            object.__setattr__(self, "padding", [r // 2 for r in reach])
        elif self.padding == "valid":
            object.__setattr__(self, "padding", 0)
        self._sizes("padding", self._axes, least=0)
        divides = not (self.in_channels % self.groups or self.out_channels % self.groups)
        self._require(divides, "groups", "a divisor of both channel counts")

    def _slots(self) -> dict[str, Slot]:
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        return _weight_and_bias(shape, self.bias)

    def _resized(self, shapes: Mapping[str, tuple[int, ...]]) -> Leaf:
        outputs, inputs, *_ = shapes["weight"]
        return replace(self, in_channels=inputs * self.groups, out_channels=outputs)


@dataclass(frozen=True)
class Conv1d(_Conv):
    """A convolution over (batch, channels, length). `padding` may be "same"."""

    _axes = 1


@dataclass(frozen=True)
class Conv2d(_Conv):
    """A convolution over NCHW images. Sizes are numbers or pairs; `padding` may be "same"."""

    _axes = 2


@dataclass(frozen=True)
class _BatchNorm(Leaf):
    num_features: int
    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    def __post_init__(self) -> None:
        self._whole("num_features")
        self._fraction("eps", "momentum")

    def _slots(self) -> dict[str, Slot]:
        ones, zeros = Slot((self.num_features,), scale=1), Slot((self.num_features,))
        learnable = {"weight": ones, "bias": zeros} if self.affine else {}
        counter = Slot((), dtype="int64")
        return learnable | {
            "running_mean": zeros,
            "running_var": ones,
            "num_batches_tracked": counter,
        }


@dataclass(frozen=True)
class BatchNorm1d(_BatchNorm):
    """Batch normalisation over axis 1 of (batch, features) or (batch, features, length)."""


@dataclass(frozen=True)
class BatchNorm2d(_BatchNorm):
    """Batch normalisation over the channels of NCHW images."""


@dataclass(frozen=True)
class GroupNorm(Leaf):
    """Normalisation of each example within groups of channels, which lie on axis 1."""

    num_groups: int
    num_channels: int
    eps: float = 1e-5
    affine: bool = True
    _kind = "norm"

    def __post_init__(self) -> None:
        self._whole("num_groups", "num_channels")
        self._fraction("eps")
        divides = not self.num_channels % self.num_groups
        self._require(divides, "num_groups", "a divisor of num_channels")

    def _slots(self) -> dict[str, Slot]:
        shape = (self.num_channels,)
        return {"weight": Slot(shape, scale=1), "bias": Slot(shape)} if self.affine else {}


@dataclass(frozen=True)
class LayerNorm(Leaf):
    """Normalisation over the last axes."""

    normalized_shape: Any
    eps: float = 1e-5
    elementwise_affine: bool = True
    bias: bool = True

    def __post_init__(self) -> None:
        self._sizes("normalized_shape", count=None)
        self._fraction("eps")

    def _slots(self) -> dict[str, Slot]:
        if not self.elementwise_affine:
            return {}
        slots = {"weight": Slot(self.normalized_shape, scale=1)}
        return slots | {"bias": Slot(self.normalized_shape)} if self.bias else slots


@dataclass(frozen=True)
class RMSNorm(Leaf):
    """Division by the root of the mean square over the last axes. `eps` is float32's by default."""

    normalized_shape: Any
    eps: Any = None
    elementwise_affine: bool = True
    _kind = "norm"

    def __post_init__(self) -> None:
        self._sizes("normalized_shape", count=None)
        if self.eps is None:
            object.__setattr__(self, "eps", float(np.finfo(np.float32).eps))
        self._fraction("eps")

    def _slots(self) -> dict[str, Slot]:
        return {"weight": Slot(self.normalized_shape, scale=1)} if self.elementwise_affine else {}


@dataclass(frozen=True)
class Embedding(Leaf):
    """A table of vectors, looked up by index. The row `padding_idx` gets no gradient."""

    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None = None
    _table: NDArray[np.generic] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._whole("num_embeddings", "embedding_dim")
        if self.padding_idx is not None:
            self._whole("padding_idx", least=-self.num_embeddings)
            self._require(self.padding_idx < self.num_embeddings, "padding_idx", "a row")
            object.__setattr__(self, "padding_idx", self.padding_idx % self.num_embeddings)

    @classmethod
    def from_pretrained(cls, array: ArrayLike, *, padding_idx: int | None = None) -> Embedding:
        """A table with these values. It counts as loaded, so it starts frozen."""
        table = np.asarray(array).astype(np.float32)
        if table.ndim != 2:
            raise DataError(f"An embedding takes a (rows, width) array, not shape {table.shape}.")
        spec = cls(table.shape[0], table.shape[1], padding_idx)
        object.__setattr__(spec, "_table", table)
        return spec

    def _slots(self) -> dict[str, Slot]:
        shape = (self.num_embeddings, self.embedding_dim)
        return {"weight": Slot(shape, "normal", zero_row=self.padding_idx)}

    def _pretrained(self) -> dict[str, NDArray[np.generic]]:
        return {} if self._table is None else {"weight": self._table}

    def _resized(self, shapes: Mapping[str, tuple[int, ...]]) -> Leaf:
        rows, width = shapes["weight"]
        return replace(self, num_embeddings=rows, embedding_dim=width)
