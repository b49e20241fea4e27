"""`uf.ops` on tensors, in the calls that the frozen prefix knows and that `torch.fx` traces."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from unifreeze import EngineError
from unifreeze.backend import Arrays, Child, Ops, native_of
from unifreeze.backend._arrays import MASKED
from unifreeze_torch._arrays import to_tensor
from unifreeze_torch._widened import is_half, widened_linear

_SAME = "abs exp expm1 log log1p sqrt sin cos tanh sign floor ceil isnan isfinite logical_not "
_SAME += "relu sigmoid reshape broadcast_to squeeze full_like softmax log_softmax"
_DIRECT = {name: getattr(torch, name) for name in _SAME.split()} | {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "pow": operator.pow,
    "negative": operator.neg,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "permute_dims": torch.permute,
    "expand_dims": torch.unsqueeze,
    "concat": torch.cat,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "cumulative_sum": torch.cumsum,
    "repeat": torch.repeat_interleave,
    "stop_gradient": operator.methodcaller("detach"),
}

Axes = tuple[int, ...] | None


class TorchOps(Ops):
    plain = True

    def flatten(self, x: Tensor, start: int) -> Tensor:
        return x.flatten(start)

    def add_update(self, x: Tensor, update: Tensor) -> Tensor:
        total = x + update
        return total if total.dtype is x.dtype else total.type_as(x)


class CopyingOps(TorchOps):
    """Gives a `Module`'s code copies of its values, its inputs and its layers' results.

    On other engines `x += y` makes a new array. On torch it writes to `x`, which may be a weight.
    """

    plain = False

    def lift(self, array: object) -> object:
        return array.clone() if isinstance(array, Tensor) else array


class TorchArrays(Arrays):
    groups_heads = True

    def __init__(self) -> None:
        vars(self).update(_DIRECT)

    def owns(self, array: object) -> bool:
        return isinstance(array, Tensor | torch.fx.Proxy)

    def convert(self, array: NDArray[np.generic], like: Tensor) -> Tensor:
        floats = like.dtype if like.is_floating_point() else torch.float32
        return to_tensor(array).to(like.device, floats if array.dtype.kind == "f" else None)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        mixed = isinstance(b, Tensor) and b.ndim == 2 and is_half(b) and not is_half(a)
        return widened_linear(a, b.T) if mixed else a @ b

    def einsum(self, equation: str, *operands: Tensor) -> Tensor:
        dtype = reduce(torch.promote_types, (x.dtype for x in operands))  # torch takes one type
        return torch.einsum(equation, *(x if x.dtype is dtype else x.to(dtype) for x in operands))

    def floor_divide(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return torch.div(*_tensors(a, b), rounding_mode="floor")  # `//` has no gradient

    def remainder(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return torch.remainder(*_tensors(a, b))

    def maximum(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return torch.maximum(*_tensors(a, b))

    def minimum(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return torch.minimum(*_tensors(a, b))

    def logical_and(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return torch.logical_and(*_tensors(a, b))

    def logical_or(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return torch.logical_or(*_tensors(a, b))

    def where(self, condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
        condition, _ = _tensors(condition, b if isinstance(a, int | float) else a)
        return torch.where(condition.bool(), a, b)

    def gelu(self, x: Tensor, approximate: Literal["none", "tanh"]) -> Tensor:
        return functional.gelu(x, approximate=approximate)

    def astype(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def sum(self, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        return x.sum(_all(x, axes), keepdims)

    def mean(self, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        if x.is_floating_point() is not True:  # under torch.fx, the answer is no bool
            x = x * 1.0
        return x.mean(_all(x, axes), keepdims)

    def masked_mean(self, x: Tensor, mask: Tensor) -> Tensor:
        weights = (mask != 0).unsqueeze(-1).type_as(x)
        return (x * weights).sum(1) / weights.sum(1).clamp(min=1)

    def max(self, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        return x.amax(_all(x, axes), keepdims)

    def min(self, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        return x.amin(_all(x, axes), keepdims)

    def logsumexp(self, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        return x.logsumexp(_all(x, axes), keepdims)

    def prod(self, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        for axis in sorted((axis % x.ndim for axis in _all(x, axes)), reverse=True):
            x = x.prod(axis, keepdims)
        return x

    def argmax(self, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
        return x.argmax(axis, keepdims)

    def argmin(self, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
        return x.argmin(axis, keepdims)

    def flip(self, x: Tensor, axis: int) -> Tensor:
        return x.flip((axis,))

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, _from_the_start(indices, x.shape[axis]))

    def take_along_axis(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        # take_along_dim would broadcast these itself, but it wraps an index that is too large.
        sizes = [max(pair) for pair in zip(x.shape, indices.shape, strict=True)]
        sizes[axis] = -1
        return x.expand(sizes).gather(axis, _from_the_start(indices, x.shape[axis]).expand(sizes))

    def topk(self, x: Tensor, k: int, axis: int, largest: bool) -> Tensor:
        # torch.topk leaves the order of equal elements open.
        return x.argsort(dim=axis, descending=largest, stable=True).narrow(axis, 0, k)

    def normal(self, like: Tensor) -> Tensor:
        return _drawn(torch.randn_like, like)

    def uniform(self, like: Tensor) -> Tensor:
        return _drawn(torch.rand_like, like)

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def positions(self, ids: Tensor) -> Tensor:
        return torch.ones_like(ids).cumsum(1) - 1

    def one_hot(self, x: Tensor, count: int) -> Tensor:
        return (x.unsqueeze(-1) == self.arange(count, x)).float()

    def attention(
        self,
        parts: Sequence[Tensor],
        heads: int | None,
        padding: Tensor | None,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
        dropout: Child | None,
    ) -> Tensor:
        rate = _dropout_rate(dropout)
        if heads:
            parts = [torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in parts]
        query, key, value = parts
        grouped = not heads and query.ndim == 4 and query.shape[1] > key.shape[1]
        if grouped and not query.is_cpu:  # the memory-saving kernels take no groups in float32
            share = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(share, 1), value.repeat_interleave(share, 1)
            grouped = False
        masks = []
        if padding is not None:
            masks.append(padding[:, None, None] != 0)
        if mask is not None:
            masks.append(torch.atleast_2d(mask) != 0)
        if causal and masks:
            masks.append(2 * query.new_ones(query.shape[-2], key.shape[-2]).tril() - 1)
        biases = [(allowed.type_as(query) - 1) * -MASKED for allowed in masks]
        mixed = functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=sum(biases[1:], biases[0]) if biases else None,
            dropout_p=rate,
            is_causal=causal and not masks,
            scale=scale,
            enable_gqa=grouped,
        )
        return mixed.transpose(1, 2).flatten(2) if heads else mixed


def _dropout_rate(dropout: Child | None) -> float:
    if not dropout:
        return 0.0
    layer = native_of(dropout)
    if not isinstance(layer, nn.Dropout | nn.Identity):
        raise EngineError("The dropout inside attention must be a Dropout or an Identity.")
    return layer.p if isinstance(layer, nn.Dropout) and layer.training else 0.0


def _drawn(draw: Callable[..., Tensor], like: Tensor) -> Tensor:
    """Random floats that do not depend on how `like` lies in memory, which fast paths change."""
    dtype = like.dtype if like.is_floating_point() else torch.float32
    return draw(like, dtype=dtype, memory_format=torch.contiguous_format)


def _all(x: Tensor, axes: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axes is None else axes


def _from_the_start(indices: Tensor, count: int) -> Tensor:
    """Indices without negative ones, which count from the end."""
    return indices.long() + (indices < 0) * count


def _tensors(a: Tensor | float, b: Tensor | float) -> tuple[Tensor, Tensor]:
    """Two operands as tensors. A number gets no axes, so that the result has the other's type."""
    if isinstance(a, int | float):
        a = torch.tensor(a, device=getattr(b, "device", None))
    if isinstance(b, int | float):
        b = torch.tensor(b, device=a.device)
    return a, b
