"""A Gluon layer for each leaf spec."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon
from numpy.typing import NDArray

from unifreeze import nn
from unifreeze_mxnet._arrays import Operand

_NORM_NAMES = {"weight": "gamma", "bias": "beta"}


def make_layer(spec: nn.Spec, arrays: Mapping[str, NDArray[np.generic]]) -> gluon.HybridBlock:
    """The Gluon layer for a spec, holding these arrays, which have PyTorch's names."""
    layer = _MAKERS[type(spec)](spec)
    renamed = _NORM_NAMES if isinstance(layer, BatchNorm | LayerNorm) else {}
    shown = {name: renamed.get(name, name) for name in arrays if name != "num_batches_tracked"}
    given = {attribute: arrays[name] for name, attribute in shown.items()}
    for attribute, parameter in layer._reg_params.items():
        if attribute in given:
            parameter._shape = given[attribute].shape
            parameter._init_impl(mx.nd.array(given[attribute]), [mx.cpu()])
        else:  # Gluon's norms hold a scale and a shift even where they learn none
            parameter.initialize(ctx=mx.cpu())
    if "num_batches_tracked" in arrays:
        layer.num_batches_tracked = int(arrays["num_batches_tracked"].item())
    layer._shown = shown
    return layer


class BatchNorm(gluon.nn.BatchNorm):
    """A batch norm that, under a `Trainer`, counts its batches and tracks an unbiased variance."""

    num_batches_tracked = 0


class LayerNorm(gluon.nn.LayerNorm):
    def __init__(self, spec: nn.LayerNorm) -> None:
        self._sizes = spec.normalized_shape
        learns = spec.elementwise_affine
        super().__init__(epsilon=spec.eps, scale=learns, center=learns and spec.bias)
        for parameter in (self.gamma, self.beta):
            parameter._shape = self._sizes

    def hybrid_forward(self, F: ModuleType, x: Operand, gamma: Operand, beta: Operand) -> Operand:
        if len(self._sizes) == 1:
            return super().hybrid_forward(F, x, gamma, beta)
        # The operator takes one axis, so the last few are merged.
        rows = F.reshape(x, (-1, self.gamma.data().size))
        flat = super().hybrid_forward(F, rows, F.reshape(gamma, -1), F.reshape(beta, -1))
        return F.reshape_like(flat, x)


class RMSNorm(gluon.HybridBlock):
    def __init__(self, spec: nn.RMSNorm) -> None:
        super().__init__()
        self._spec = spec
        if spec.elementwise_affine:
            self.weight = self.params.get("weight", shape=spec.normalized_shape)

    def hybrid_forward(self, F: ModuleType, x: Operand, weight: Operand | None = None) -> Operand:
        axes = tuple(range(-len(self._spec.normalized_shape), 0))
        y = F.broadcast_mul(x, F.rsqrt(F.mean(F.square(x), axes, True) + self._spec.eps))
        return y if weight is None else F.broadcast_mul(y, weight)


class GroupNorm(gluon.HybridBlock):
    """Gluon's own has a scale and a shift for each group, and PyTorch's for each channel."""

    def __init__(self, spec: nn.GroupNorm) -> None:
        super().__init__()
        self._spec = spec
        if spec.affine:
            self.weight = self.params.get("weight", shape=(spec.num_channels,))
            self.bias = self.params.get("bias", shape=(spec.num_channels,))

    def hybrid_forward(
        self, F: ModuleType, x: Operand, weight: Operand | None = None, bias: Operand | None = None
    ) -> Operand:
        spec = self._spec
        # In a target shape, 0 keeps an axis, -4 splits one into the next two sizes, and -1 takes
        # what is left.
        channels = spec.num_groups, spec.num_channels // spec.num_groups
        groups = F.reshape(F.reshape(x, (0, 0, -1)), (0, -4, *channels, 0))
        centred = F.broadcast_sub(groups, F.mean(groups, (2, 3), True))
        y = F.broadcast_mul(centred, F.rsqrt(F.mean(F.square(centred), (2, 3), True) + spec.eps))
        if spec.affine:
            scale, shift = (F.reshape(value, (1, *channels, 1)) for value in (weight, bias))
            y = F.broadcast_add(F.broadcast_mul(y, scale), shift)
        return F.reshape_like(y, x)


class Embedding(gluon.nn.Embedding):
    def __init__(self, spec: nn.Embedding) -> None:
        super().__init__(spec.num_embeddings, spec.embedding_dim)
        self._padding = spec.padding_idx

    def hybrid_forward(self, F: ModuleType, x: Operand, weight: Operand) -> Operand:
        vectors = super().hybrid_forward(F, x, weight)
        if self._padding is None:
            return vectors
        padding = F.broadcast_like(F.expand_dims(x == self._padding, -1), vectors)
        return F.where(padding, F.stop_gradient(vectors), vectors)


class _Plain(gluon.HybridBlock):
    def __init__(self, spec: Any) -> None:
        super().__init__()
        self._spec = spec


class Identity(_Plain):
    def hybrid_forward(self, F: ModuleType, x: Operand) -> Operand:
        return F.identity(x)


class SiLU(_Plain):
    def hybrid_forward(self, F: ModuleType, x: Operand) -> Operand:
        return x * F.sigmoid(x)


class GELU(_Plain):
    def hybrid_forward(self, F: ModuleType, x: Operand) -> Operand:
        if self._spec.approximate == "tanh":
            return 0.5 * x * (1 + F.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
        return F.LeakyReLU(x, act_type="gelu")


class Flatten(_Plain):
    def hybrid_forward(self, F: ModuleType, x: Operand) -> Operand:
        # In a target shape, 0 keeps an axis, -1 takes what is left, -2 keeps the remaining axes
        # and -3 merges two.
        kept = (0,) * self._spec.start_dim
        end = self._spec.end_dim
        if end == -1:
            return F.reshape(x, (*kept, -1))
        for _ in range(end - len(kept)):
            x = F.reshape(x, (*kept, -3, -2))
        return x


class AdaptiveAvgPool2d(_Plain):
    def hybrid_forward(self, F: ModuleType, x: Operand) -> Operand:
        if self._spec.output_size == (1, 1):
            return F.Pooling(x, kernel=(1, 1), pool_type="avg", global_pool=True)
        return F.contrib.AdaptiveAvgPooling2D(x, output_size=self._spec.output_size)


def _linear(spec: nn.Linear) -> gluon.nn.Dense:
    return gluon.nn.Dense(spec.out_features, use_bias=spec.bias, flatten=False)


def _conv(spec: nn.Conv1d | nn.Conv2d) -> gluon.HybridBlock:
    cls = gluon.nn.Conv1D if isinstance(spec, nn.Conv1d) else gluon.nn.Conv2D
    sizes = (spec.kernel_size, spec.stride, spec.padding, spec.dilation, spec.groups)
    return cls(spec.out_channels, *sizes, use_bias=spec.bias, in_channels=spec.in_channels)


def _batch_norm(spec: nn.BatchNorm1d | nn.BatchNorm2d) -> BatchNorm:
    epsilon = spec.eps
    if isinstance(spec, nn.BatchNorm1d):
        # oneDNN would reuse the kernel of a norm that saw single pixels with their channels last,
        # and MXNet crashes on that layout. Another last bit of epsilon keeps the two kernels apart.
        epsilon *= 1 + 2**-22
    # MXNet's momentum weighs the old statistics, and PyTorch's the new.
    options = {"momentum": 1 - spec.momentum, "epsilon": epsilon, "in_channels": spec.num_features}
    return BatchNorm(scale=spec.affine, center=spec.affine, **options)


_MAKERS: dict[type, Callable[..., gluon.HybridBlock]] = {
    nn.Linear: _linear,
    nn.Conv1d: _conv,
    nn.Conv2d: _conv,
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.GroupNorm: GroupNorm,
    nn.LayerNorm: LayerNorm,
    nn.Embedding: Embedding,
    nn.Identity: Identity,
    nn.ReLU: lambda spec: gluon.nn.Activation("relu"),
    nn.Tanh: lambda spec: gluon.nn.Activation("tanh"),
    nn.GELU: GELU,
    nn.RMSNorm: RMSNorm,
    nn.SiLU: SiLU,
    nn.Sigmoid: lambda spec: gluon.nn.Activation("sigmoid"),
    nn.Dropout: lambda spec: gluon.nn.Dropout(spec.p),
    nn.Flatten: Flatten,
    nn.MaxPool2d: lambda spec: gluon.nn.MaxPool2D(spec.kernel_size, spec.stride, spec.padding),
    nn.AdaptiveAvgPool2d: AdaptiveAvgPool2d,
}
