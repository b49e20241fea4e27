"""An NNX module for each leaf spec, with PyTorch's value names and arithmetic."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from numpy.typing import NDArray

from unifreeze import DataError, nn
from unifreeze._dtypes import is_half
from unifreeze.backend._refusals import lone_example
from unifreeze_jax._arrays import get_raw, is_inexact, set_raw
from unifreeze_jax._fusion import silu
from unifreeze_jax._layout import (
    WIDENS,
    Activation,
    Built,
    ChannelsLast,
    Filters,
    Matrix,
    channels_last,
    plain,
)
from unifreeze_jax._view._pins import FREE_ROWS, by_rows
from unifreeze_jax._widened import widened_product

_dropout_seeds = itertools.count()


def make_layer(spec: nn.Spec, arrays: Mapping[str, NDArray[np.generic]]) -> nnx.Module:
    return _CLASSES[type(spec)](spec, arrays)


def _with_wide(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The input in a floating-point type, and in one of 32 bits or more."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return x if is_inexact(x) else wide, wide


class _Leaf(Built):
    weight_type: ClassVar[type[nnx.Param]] = nnx.Param

    def __init__(self, spec: Any, arrays: Mapping[str, NDArray[np.generic]]) -> None:
        self.spec = spec
        for name, array in arrays.items():
            variable = {"weight": self.weight_type, "bias": nnx.Param}.get(name, nnx.BatchStat)
            if variable is Matrix and array.ndim == 3:  # a stack, which loses an axis in `scan`
                variable = nnx.Param
            if hasattr(variable, "stored_axes"):
                array = array.transpose(np.argsort(variable.stored_axes))
            setattr(self, name, variable(jax.device_put(array)))

    def _array(self, name: str) -> jax.Array:
        return self.widened(get_raw(vars(self)[name]))

    def _with_bias(self, x: jax.Array) -> jax.Array:
        return x + self._array("bias") if "bias" in vars(self) else x


class Linear(_Leaf):
    weight_type = Matrix

    def flow(self, x: Activation) -> Activation:
        weight = get_raw(self.weight)
        weight = weight if isinstance(self.weight, Matrix) else weight.T
        if WIDENS in vars(self) and is_half(weight.dtype):
            return self._with_bias(widened_product(plain(x).astype("float32"), weight))
        return self._with_bias(plain(x).astype(weight.dtype) @ weight)


class Conv(_Leaf):
    weight_type: ClassVar[type[nnx.Param]] = Filters

    def flow(self, x: Activation) -> Activation:
        return ChannelsLast(self._convolved(channels_last(x), ("NHWC", "HWIO", "NHWC")))

    def _convolved(self, x: jax.Array, layouts: tuple[str, str, str]) -> jax.Array:
        spec = self.spec
        weight = self._array("weight")
        y = lax.conv_general_dilated(
            x.astype(weight.dtype),
            weight,
            window_strides=spec.stride,
            padding=[(side, side) for side in spec.padding],
            rhs_dilation=spec.dilation,
            dimension_numbers=layouts,
            feature_group_count=spec.groups,
        )
        if 0 in y.shape[1:]:  # which other engines refuse
            raise DataError("A convolution's input is smaller than its window. Use a larger one.")
        return self._with_bias(y)


class Conv1d(Conv):
    weight_type = nnx.Param

    def flow(self, x: Activation) -> Activation:
        return self._convolved(plain(x), ("NCW", "OIW", "NWC")).swapaxes(1, 2)


class BatchNorm(_Leaf):
    reported_dtypes: ClassVar = {"num_batches_tracked": "int64"}  # JAX counts in 32 bits

    def __init__(self, spec: nn.Spec, arrays: Mapping[str, NDArray[np.generic]]) -> None:
        super().__init__(spec, arrays)
        self.use_running_average = False

    def flow(self, x: Activation) -> Activation:
        if isinstance(self.spec, nn.BatchNorm2d):
            return ChannelsLast(self._normalised(channels_last(x)))
        return jnp.moveaxis(self._normalised(jnp.moveaxis(plain(x), 1, -1)), -1, 1)

    def _normalised(self, x: jax.Array) -> jax.Array:
        x, wide = _with_wide(x)
        if self.use_running_average:
            mean = self._array("running_mean")
            var = self._array("running_var")
        else:
            if x.size == x.shape[-1]:
                raise lone_example()
            axes = tuple(range(x.ndim - 1))
            mean = wide.mean(axes)
            var = jnp.square(wide - mean).mean(axes)
            self._track(mean, var, math.prod(x.shape[:-1]))
            mean = self._in_free_rows("running_mean", mean)
            var = self._in_free_rows("running_var", var)
        scale = lax.rsqrt(var + self.spec.eps)
        if self.spec.affine:
            scale = scale * self._array("weight")
        return self._with_bias((wide - mean) * scale).astype(x.dtype)

    def _in_free_rows(self, name: str, array: jax.Array) -> jax.Array:
        """The array in the free channels, and the stored statistic in the pinned ones."""
        rows = vars(self).get(FREE_ROWS)
        return by_rows(rows, array, self._array(name)) if rows else array

    def _track(self, mean: jax.Array, var: jax.Array, count: int) -> None:
        momentum = self.spec.momentum
        unbiased = var * (count / max(count - 1, 1))
        for name, seen in (("running_mean", mean), ("running_var", unbiased)):
            moved = (1 - momentum) * self._array(name) + momentum * lax.stop_gradient(seen)
            vars(self)[name][...] = self._in_free_rows(name, moved)
        set_raw(self.num_batches_tracked, self._array("num_batches_tracked") + 1)


class GroupNorm(_Leaf):
    def flow(self, x: Activation) -> Activation:
        spec = self.spec
        array, wide = _with_wide(plain(x))
        # With the channels spelled out, an input with another number of them does not fit.
        channels = spec.num_groups, spec.num_channels // spec.num_groups
        groups = wide.reshape(len(wide), *channels, math.prod(wide.shape[2:]))
        centred = groups - groups.mean((2, 3), keepdims=True)
        y = centred * lax.rsqrt(jnp.square(centred).mean((2, 3), keepdims=True) + spec.eps)
        if spec.affine:
            weight, bias = (self._array(name).reshape(*channels, 1) for name in ("weight", "bias"))
            y = y * weight + bias
        return y.reshape(array.shape).astype(array.dtype)


class LayerNorm(_Leaf):
    def flow(self, x: Activation) -> Activation:
        axes = tuple(range(-len(self.spec.normalized_shape), 0))
        array, wide = _with_wide(plain(x))
        centred = wide - wide.mean(axes, keepdims=True)
        y = centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + self.spec.eps)
        if self.spec.elementwise_affine:
            y = y * self._array("weight")
        return self._with_bias(y).astype(array.dtype)


class RMSNorm(_Leaf):
    def flow(self, x: Activation) -> Activation:
        axes = tuple(range(-len(self.spec.normalized_shape), 0))
        array, wide = _with_wide(plain(x))
        y = wide * lax.rsqrt(jnp.square(wide).mean(axes, keepdims=True) + self.spec.eps)
        if self.spec.elementwise_affine:
            y = y * self._array("weight")
        return y.astype(array.dtype)


class Embedding(_Leaf):
    def flow(self, x: jax.Array) -> jax.Array:
        vectors = self.look_up(x)
        if self.spec.padding_idx is None:
            return vectors
        padding = (x == self.spec.padding_idx)[..., None]
        return jnp.where(padding, lax.stop_gradient(vectors), vectors)

    def look_up(self, ids: jax.Array) -> jax.Array:
        table = get_raw(self.weight)
        return self.widened(jnp.take(table.T if isinstance(self.weight, Matrix) else table, ids, 0))


class _Elementwise(_Leaf):
    def flow(self, x: Activation) -> Activation:
        return ChannelsLast(self._each(x.array)) if isinstance(x, ChannelsLast) else self._each(x)

    def _each(self, x: jax.Array) -> jax.Array:
        return x


class Identity(_Elementwise):
    pass


class ReLU(_Elementwise):
    def _each(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)


class SiLU(_Elementwise):
    def _each(self, x: jax.Array) -> jax.Array:
        return silu(x)


class Sigmoid(_Elementwise):
    def _each(self, x: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(x)


class Tanh(_Elementwise):
    def _each(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(x)


class GELU(_Elementwise):
    def _each(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, approximate=self.spec.approximate == "tanh")


class Dropout(_Elementwise):
    def __init__(self, spec: nn.Dropout, arrays: Mapping[str, NDArray[np.generic]]) -> None:
        super().__init__(spec, arrays)
        self.deterministic = False
        self.rngs = nnx.Rngs(next(_dropout_seeds))

    def _each(self, x: jax.Array) -> jax.Array:
        if self.deterministic or not self.spec.p:
            return x
        kept = jax.random.bernoulli(self.rngs(), 1 - self.spec.p, x.shape)
        return jnp.where(kept, x / (1 - self.spec.p), 0)


class Flatten(_Leaf):
    def flow(self, x: Activation) -> Activation:
        array = plain(x)
        return lax.collapse(array, self.spec.start_dim, self.spec.end_dim % array.ndim + 1)


class MaxPool2d(_Leaf):
    def flow(self, x: Activation) -> Activation:
        spec = self.spec
        padding = [(side, side) for side in spec.padding]
        floats, _ = _with_wide(channels_last(x))
        return ChannelsLast(nnx.max_pool(floats, spec.kernel_size, spec.stride, padding))


class AdaptiveAvgPool2d(_Leaf):
    def flow(self, x: Activation) -> Activation:
        y = channels_last(x)
        if self.spec.output_size == (1, 1):
            return ChannelsLast(y.mean((1, 2), keepdims=True))
        for axis, size in enumerate(self.spec.output_size, 1):
            length = y.shape[axis]
            bounds = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
            y = jnp.stack([lax.slice_in_dim(y, *b, axis=axis).mean(axis) for b in bounds], axis)
        return ChannelsLast(y)


_CLASSES: dict[type[nn.Spec], type[_Leaf]] = {
    nn.Linear: Linear,
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv,
    nn.BatchNorm1d: BatchNorm,
    nn.BatchNorm2d: BatchNorm,
    nn.GroupNorm: GroupNorm,
    nn.LayerNorm: LayerNorm,
    nn.Embedding: Embedding,
    nn.Identity: Identity,
    nn.ReLU: ReLU,
    nn.RMSNorm: RMSNorm,
    nn.SiLU: SiLU,
    nn.Sigmoid: Sigmoid,
    nn.Tanh: Tanh,
    nn.GELU: GELU,
    nn.Dropout: Dropout,
    nn.Flatten: Flatten,
    nn.MaxPool2d: MaxPool2d,
    nn.AdaptiveAvgPool2d: AdaptiveAvgPool2d,
}
