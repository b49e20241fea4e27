"""A frozen prefix whose convolutions may run on copies of their weights, where that is faster."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

from unifreeze.backend import Cut, Kernels, Request
from unifreeze_torch._prefix._tracing import Trace, aten
from unifreeze_torch._step._kernels import PLAIN, platform_of, trial_of

_FOLDED, _CHANNELS_LAST, _PACKED = "folded", "channels-last", "packed"
_NOTES = {
    _FOLDED: "keep their layout",
    _CHANNELS_LAST: "run channels-last",
    _PACKED: "run channels-last on weights packed for oneDNN",
}
_SUMS = (operator.add, aten.add.Tensor)
_TRIAL_EXAMPLES = 8


class Prefix:
    """Runs the prefix of a cut. Without the request's `kernels`, it runs it as the model does."""

    def __init__(self, traced: Trace, cut: Cut[Any], dtype: Any, request: Request) -> None:
        self._plain = traced.compile(cut.prefix, traced.data, cut.edge)
        self._kernels, self._examples, self._dtype = request.kernels, request.examples, dtype
        self._chosen: dict[Any, str] = {}
        known, inside = set(traced.graph.nodes), dict.fromkeys(cut.prefix)
        self._convolutions = _fold(traced, inside, dtype) if request.kernels else []
        if self._convolutions:
            operations = [getattr(node.target, "__name__", node.op) for node in cut.prefix]
            self._layers = [*map(str, self._convolutions), *operations]
            nodes = [node for node in traced.graph.nodes if node in inside or node not in known]
            # A convolution that was folded into its norm has no users left.
            needed = [n for n in nodes if n.users or n in cut.edge or n.is_impure()]
            self._folded = traced.compile(needed, traced.data, cut.edge)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        return self._run(self.kernel_for(tensors), tensors)

    def kernel_for(self, tensors: Sequence[Any], overhead: float = 0) -> str:
        """Times the kernels, unless that was done for examples of about this shape."""
        if self._kernels is None or not self._convolutions:
            return PLAIN
        sizes = tuple(tuple(map(Kernels.roughly, tensor.shape[1:])) for tensor in tensors)
        if sizes not in self._chosen:
            sample = [t[:_TRIAL_EXAMPLES] if t.ndim else t for t in tensors]
            device, names = sample[0].device, [PLAIN, _FOLDED, _CHANNELS_LAST]
            names += [_PACKED] * (device.type == "cpu" and torch.backends.mkldnn.enabled)
            self._chosen[sizes] = self._kernels.choose(
                f"{platform_of(device)}: {self._layers} in {self._dtype} on about {sizes}",
                max(len(tensor) for tensor in sample if tensor.ndim),
                {name: partial(self._prepare, name, sample) for name in names},
                examples=self._examples,
                overhead=overhead,
            )
            for convolution in self._convolutions:
                convolution.copies.clear()
        return self._chosen[sizes]

    def notes(self) -> list[str]:
        taken = set(self._chosen.values()) - {PLAIN}
        if _PACKED in taken and any(each.failure for each in self._convolutions):
            taken = taken - {_PACKED} | {_CHANNELS_LAST}
        norms = sum(each.norm is not None for each in self._convolutions)
        folded = f", and {norms} frozen norms are folded into their convolutions" * bool(norms)
        count = len(self._convolutions)
        return [
            f"{count} frozen convolutions {_NOTES[name]}{folded}. That was timed as fastest here."
            for name in sorted(taken)
        ]

    def _run(self, kernel: str, tensors: Sequence[Any]) -> Any:
        if kernel == PLAIN:
            return self._plain(*tensors)
        for convolution in self._convolutions:
            convolution.kernel = kernel
        return self._folded(*tensors)

    def _prepare(self, kernel: str, tensors: Sequence[Any]) -> Any:
        for convolution in self._convolutions:
            convolution.copies.pop(kernel, None)
        return trial_of(tensors[0].device, self._try, kernel, tensors)()

    def _try(self, kernel: str, tensors: Sequence[Any]) -> None:
        self._run(kernel, [tensor.clone() for tensor in tensors])  # a model may write to its input
        for convolution in self._convolutions if kernel == _PACKED else ():
            if convolution.failure:
                raise RuntimeError(convolution.failure)


@dataclass
class _Copy:
    """A convolution's values as one kernel wants them."""

    weight: Any
    bias: Any
    packed: Any = None
    packed_for: Any = None  # the shape of an input


class _Convolution:
    """A frozen convolution with its norm. Each kernel's weights are made when it first runs."""

    def __init__(self, weight: Any, bias: Any, norm: Any, dtype: Any, options: Any) -> None:
        self._weight, self._bias, self.norm, self._dtype = weight, bias, norm, dtype
        given = [*options, *[1, 0, 1, 1][len(options) :]]  # the rest of conv2d's defaults
        pairs = ([size] if isinstance(size, int) else list(size) for size in given[:3])
        self._stride, self._padding, self._dilation = ((pair * 2)[:2] for pair in pairs)
        self._groups = given[3]
        self.kernel, self.failure = _FOLDED, ""
        self.copies: dict[str, _Copy] = {}

    def __str__(self) -> str:
        sizes = tuple(self._weight.shape), self._stride, self._dilation, self._groups
        return f"{self._weight.dtype} conv{sizes}" + " norm" * (self.norm is not None)

    def run(self, x: Any, relu: bool) -> Any:
        if self.kernel not in self.copies:
            self.copies[self.kernel] = self._copy()
        copy = self.copies[self.kernel]
        if self.kernel == _PACKED and not self.failure:
            try:
                return self._run_packed(x, copy, relu)
            except Exception as error:  # a private operator may be missing, or fail in any way
                self.failure = repr(error)
        sizes = self._stride, self._padding, self._dilation, self._groups
        y = torch.conv2d(x, copy.weight, copy.bias, *sizes)
        return y.relu_() if relu else y

    def _copy(self) -> _Copy:
        weight, bias = self._weight, self._bias
        if self.norm is not None:
            weight, bias = fuse_conv_bn_weights(weight, bias, *self.norm)
        layout = torch.preserve_format if self.kernel == _FOLDED else torch.channels_last
        weight = weight.detach().to(dtype=self._dtype, memory_format=layout)
        return _Copy(weight, None if bias is None else bias.detach().to(dtype=self._dtype))

    def _run_packed(self, x: Any, copy: _Copy, relu: bool) -> Any:
        """In oneDNN's own layout, into which torch would reorder the weight at every call.

        That layout depends on the input's size. In any other, each call reorders it again.
        """
        sizes = self._padding, self._stride, self._dilation, self._groups
        if x.shape != copy.packed_for:
            copy.packed = torch.ops.mkldnn._reorder_convolution_weight(copy.weight, *sizes, x.shape)
            copy.packed_for = x.shape
        x = x.to(copy.weight.dtype, memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(
            x, copy.packed, copy.bias, *sizes, "relu" if relu else "none", [], ""
        )


def _fold(traced: Trace, nodes: Collection[fx.Node], dtype: Any) -> list[_Convolution]:
    """Gives each convolution among `nodes` its norm and activation.

    Each node keeps its meaning, or is left without users.
    """
    fresh: set[fx.Node] = set()  # results that nothing else shares memory with
    convolutions = []
    for node in nodes:
        if node.target is aten.conv2d.default and _only_constants(traced, node):
            fresh.add(last := _fold_one(traced, node, nodes, dtype))
            convolutions.append(traced.constants[last.args[1]])
        elif convolutions and node.target is aten.view.default:
            node.target = aten.reshape.default  # a view would fail on the new layout
        elif node.args and isinstance(first := node.args[0], fx.Node) and first in fresh:
            if len(first.users) == 1 and node.target in (aten.relu.default, aten.relu_.default):
                node.target = aten.relu_.default
                if first.target is _convolve and len(first.args) == 2:
                    node.target, node.args = _convolve, (*first.args, True)
                fresh.add(node)
            elif len(first.users) == 1 and node.target in _SUMS and not node.kwargs:
                node.target = _add_into
                fresh.add(node)
    return convolutions


def _only_constants(traced: Trace, node: fx.Node) -> bool:
    return all(arg in traced.constants for arg in node.args[1:] if isinstance(arg, fx.Node))


def _fold_one(traced: Trace, conv: fx.Node, nodes: Collection[fx.Node], dtype: Any) -> fx.Node:
    weight, bias = (traced.constants.get(arg) for arg in (*conv.args, None)[1:3])
    after, last, norm = next(iter(conv.users)), conv, None
    normed = len(conv.users) == 1 and after in nodes and after.target is aten.batch_norm.default
    if normed and _only_constants(traced, after):
        scale, shift, mean, variance = map(traced.constants.get, after.args[1:5])
        last, norm = after, (mean, variance, after.args[7], scale, shift)
    held = traced.hold(_Convolution(weight, bias, norm, dtype, conv.args[3:]), last)
    last.target, last.args = _convolve, (conv.args[0], held)
    return last


def _convolve(x: Any, convolution: _Convolution, relu: bool = False) -> Any:
    return convolution.run(x, relu)


def _add_into(total: Any, other: Any) -> Any:
    same = torch.is_tensor(other) and (total.shape, total.dtype) == (other.shape, other.dtype)
    return total.add_(other) if same else total + other
