"""Faster convolutions in a frozen prefix, on copies of their weights."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

from unifreeze_torch._tracing import Trace, aten

_SUMS = (operator.add, aten.add.Tensor)


def fold(traced: Trace, nodes: Collection[fx.Node], dtype: torch.dtype | None) -> int:
    """Folds norms into the convolutions among `nodes` and lays them out channels-last.

    Each node keeps its meaning, or is left without users. Gives the number of convolutions.
    """
    fresh: set[fx.Node] = set()  # results that nothing else shares memory with
    count = 0
    for node in nodes:
        if node.target is aten.conv2d.default and _only_constants(traced, node):
            fresh.add(_fold_one(traced, node, nodes, dtype))
            count += 1
        elif count and node.target is aten.view.default:
            node.target = aten.reshape.default  # a view would fail on the new layout
        elif node.args and isinstance(first := node.args[0], fx.Node) and first in fresh:
            if len(first.users) == 1 and node.target in (aten.relu.default, aten.relu_.default):
                node.target = aten.relu_.default
                if first.target is _convolve and len(first.args) == 2:
                    node.target, node.args = _convolve, (*first.args, "relu")
                fresh.add(node)
            elif len(first.users) == 1 and node.target in _SUMS and not node.kwargs:
                node.target = _add_into
                fresh.add(node)
    return count


def _only_constants(traced: Trace, node: fx.Node) -> bool:
    return all(arg in traced.constants for arg in node.args[1:] if isinstance(arg, fx.Node))


def _fold_one(traced: Trace, conv: fx.Node, nodes: Collection[fx.Node], dtype: Any) -> fx.Node:
    weight: Any
    weight, bias = (traced.constants.get(arg) for arg in (*conv.args, None)[1:3])
    norm = next(iter(conv.users))
    normed = len(conv.users) == 1 and norm in nodes and norm.target is aten.batch_norm.default
    last = norm if normed and _only_constants(traced, norm) else conv
    if last is norm:
        scale, shift, mean, variance = map(traced.constants.get, norm.args[1:5])
        weight, bias = fuse_conv_bn_weights(
            weight, bias, mean, variance, norm.args[7], scale, shift
        )
    weight = weight.detach().to(dtype=dtype, memory_format=torch.channels_last)
    bias = None if bias is None else bias.detach().to(dtype=dtype)
    if _Packed.serves(weight):
        packed = traced.hold(_Packed(weight, bias, *conv.args[3:]), last)
        last.target, last.args = _convolve, (conv.args[0], packed)
    else:
        last.target = aten.conv2d.default
        held = traced.hold(weight, last), traced.hold(bias, last)
        last.args = (conv.args[0], *held, *conv.args[3:])
    return last


class _Packed:
    """A convolution in oneDNN's own layout, into which torch would reorder it at every call.

    That layout depends on the input's size. In any other, each call reorders the weight again.
    """

    def __init__(
        self,
        weight: Any,
        bias: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        pairs = (
            [size] if isinstance(size, int) else list(size) for size in (padding, stride, dilation)
        )
        self.sizes = (*((pair * 2)[:2] for pair in pairs), groups)
        self.weight, self.bias = weight, bias
        self._packed: Any = None
        self._shape = None

    def weight_for(self, x: Any) -> Any:
        if x.shape != self._shape:
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self._packed, self._shape = reorder(self.weight, *self.sizes, x.shape), x.shape
        return self._packed

    @staticmethod
    def serves(weight: Any) -> bool:
        mkldnn = torch.backends.mkldnn
        if not (weight.is_cpu and mkldnn.is_available() and mkldnn.enabled):
            return False
        half = weight.dtype is torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return half or weight.dtype is torch.float32


def _convolve(x: Any, packed: _Packed, activation: str = "none") -> Any:
    x = x.to(packed.weight.dtype, memory_format=torch.channels_last)
    return torch.ops.mkldnn._convolution_pointwise(
        x, packed.weight_for(x), packed.bias, *packed.sizes, activation, [], ""
    )


def _add_into(total: Any, other: Any) -> Any:
    same = torch.is_tensor(other) and (total.shape, total.dtype) == (other.shape, other.dtype)
    return total.add_(other) if same else total + other
