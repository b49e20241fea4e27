"""`uf.ops` on tensors, in the calls that the frozen prefix knows and that `torch.fx` traces."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from unifreeze import EngineError
from unifreeze.backend import Arrays
from unifreeze.backend._arrays import MASKED
from unifreeze_torch._arrays import to_tensor
from unifreeze_torch._widened import is_half, widened_linear

_SAME = "abs exp expm1 log log1p sqrt sin cos tanh sign floor ceil isnan isfinite logical_not "
_SAME += "relu sigmoid reshape broadcast_to squeeze full_like softmax log_softmax"
_OPERATORS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "pow": "pow"},
    **{"negative": "neg"},
    **{"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt"},
    "greater_equal": "ge",
}
_DIRECT = {
    **{name: getattr(torch, name) for name in _SAME.split()},
    **{name: getattr(operator, spelled) for name, spelled in _OPERATORS.items()},
    **{"permute_dims": torch.permute, "expand_dims": torch.unsqueeze, "concat": torch.cat},
    **{"silu": functional.silu, "cumulative_sum": torch.cumsum, "repeat": torch.repeat_interleave},
    "stop_gradient": operator.methodcaller("detach"),
}


class TorchArrays(Arrays):
    def __init__(self) -> None:
        vars(self).update(_DIRECT)

    def owns(self, array: Any) -> bool:
        return isinstance(array, torch.Tensor | torch.fx.Proxy)

    def convert(self, array: NDArray[Any], like: Any) -> Any:
        floats = like.dtype if like.is_floating_point() else torch.float32
        return to_tensor(array).to(like.device, floats if array.dtype.kind == "f" else None)

    def matmul(self, a: Any, b: Any) -> Any:
        mixed = isinstance(b, torch.Tensor) and b.ndim == 2 and is_half(b) and not is_half(a)
        return widened_linear(a, b.T) if mixed else a @ b

    def floor_divide(self, a: Any, b: Any) -> Any:
        return torch.div(*_tensors(a, b), rounding_mode="floor")  # `//` has no gradient

    def remainder(self, a: Any, b: Any) -> Any:
        return torch.remainder(*_tensors(a, b))

    def maximum(self, a: Any, b: Any) -> Any:
        return torch.maximum(*_tensors(a, b))

    def minimum(self, a: Any, b: Any) -> Any:
        return torch.minimum(*_tensors(a, b))

    def logical_and(self, a: Any, b: Any) -> Any:
        return torch.logical_and(*_tensors(a, b))

    def logical_or(self, a: Any, b: Any) -> Any:
        return torch.logical_or(*_tensors(a, b))

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return torch.where(_tensors(condition, b if _is_number(a) else a)[0].bool(), a, b)

    def gelu(self, x: Any, approximate: str) -> Any:
        return functional.gelu(x, approximate=approximate)

    def astype(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def sum(self, x: Any, axes: Any, keepdims: bool) -> Any:
        return x.sum(_all(x, axes), keepdims)

    def mean(self, x: Any, axes: Any, keepdims: bool) -> Any:
        return (x if x.is_floating_point() is True else x * 1.0).mean(_all(x, axes), keepdims)

    def max(self, x: Any, axes: Any, keepdims: bool) -> Any:
        return x.amax(_all(x, axes), keepdims)

    def min(self, x: Any, axes: Any, keepdims: bool) -> Any:
        return x.amin(_all(x, axes), keepdims)

    def prod(self, x: Any, axes: Any, keepdims: bool) -> Any:
        for axis in sorted((axis % x.ndim for axis in _all(x, axes)), reverse=True):
            x = x.prod(axis, keepdims)
        return x

    def argmax(self, x: Any, axis: int | None, keepdims: bool) -> Any:
        return x.argmax(axis, keepdims)

    def argmin(self, x: Any, axis: int | None, keepdims: bool) -> Any:
        return x.argmin(axis, keepdims)

    def flip(self, x: Any, axis: int) -> Any:
        return x.flip((axis,))

    def take(self, x: Any, indices: Any, axis: int) -> Any:
        return x.index_select(axis, _from_the_start(indices, x.shape[axis]))

    def take_along_axis(self, x: Any, indices: Any, axis: int) -> Any:
        # take_along_dim would broadcast these itself, but it wraps an index that is too large.
        sizes = [max(pair) for pair in zip(x.shape, indices.shape, strict=True)]
        sizes[axis] = -1
        return x.expand(sizes).gather(axis, _from_the_start(indices, x.shape[axis]).expand(sizes))

    def arange(self, count: int, like: Any) -> Any:
        return torch.arange(count, device=like.device)

    def positions(self, ids: Any) -> Any:
        return torch.ones_like(ids).cumsum(1) - 1

    def one_hot(self, x: Any, count: int) -> Any:
        return (x.unsqueeze(-1) == self.arange(count, x)).float()

    def attention(self, parts: Sequence[Any], heads: Any, padding: Any, *others: Any) -> Any:
        mask, causal, scale, dropout = others
        layer = dropout._native() if dropout else nn.Identity()
        if not isinstance(layer, nn.Dropout | nn.Identity):
            raise EngineError("The dropout inside attention must be a Dropout or an Identity.")
        if heads:
            parts = [torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in parts]
        grouped = not heads and parts[0].ndim == 4 and parts[0].shape[1] > parts[1].shape[1]
        if grouped and not parts[0].is_cpu:  # where the lean kernels take no groups in float32
            share, grouped = parts[0].shape[1] // parts[1].shape[1], False
            parts = [parts[0], *(x.repeat_interleave(share, 1) for x in parts[1:])]
        masks = [] if padding is None else [padding[:, None, None] != 0]
        masks += [] if mask is None else [mask != 0]
        if causal and masks:
            masks.append(2 * parts[0].new_ones(parts[0].shape[-2], parts[1].shape[-2]).tril() - 1)
        biases = [(allowed.type_as(parts[0]) - 1) * -MASKED for allowed in masks]
        mixed = functional.scaled_dot_product_attention(
            parts[0],
            parts[1],
            parts[2],
            attn_mask=sum(biases[1:], biases[0]) if biases else None,
            dropout_p=getattr(layer, "p", 0.0) if layer.training else 0.0,
            is_causal=causal and not masks,
            scale=scale,
            enable_gqa=grouped,
        )
        return mixed.transpose(1, 2).flatten(2) if heads else mixed

    vars(attention)["groups"] = True  # it takes keys of fewer heads, and keeps no copies of them


def _all(x: Any, axes: Any) -> Any:
    return tuple(range(x.ndim)) if axes is None else axes


def _from_the_start(indices: Any, count: int) -> Any:
    return indices.long() + (indices < 0) * count


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float)


def _tensors(a: Any, b: Any) -> list[Any]:
    """A tensor without axes leaves the other's type as a number would."""
    like = b if _is_number(a) else a
    return [torch.tensor(x, device=like.device) if _is_number(x) else x for x in (a, b)]
