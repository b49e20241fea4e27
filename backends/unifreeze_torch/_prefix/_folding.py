"""Frozen convolutions that may run on copies of their weights, where that is faster."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from unifreeze_torch._internals import onednn_convolve, onednn_pack
from unifreeze_torch._prefix._graph import Keys, Node, Placeholder, swapped
from unifreeze_torch._prefix._keys import key_constants
from unifreeze_torch._step._kernels import ConvArguments

CHANNELS_LAST, PACKED = "channels-last", "packed"
_NOTES = {
    CHANNELS_LAST: "run channels-last",
    PACKED: "run channels-last on weights packed for oneDNN",
}
_RELUS = functional.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_


class Fold:
    """A convolution, with the norm and the activation that alone use its result."""

    def __init__(self, conv: Node, users: dict[Node, Node]) -> None:
        args, kwargs = _arguments(conv)
        self.conv = ConvArguments.of(*args, **kwargs)
        self.dtype = conv.meta.dtype
        self.nodes = [conv]
        self.norm = None
        self.relu = False
        after = users.get(conv)
        if after and after.op and after.op.func is functional.batch_norm:
            (_, mean, variance), options = _arguments(after)
            self.norm = mean, variance, options["eps"], options["weight"], options["bias"]
            self.nodes.append(after)
            after = users.get(after)
        if after and after.op and after.op.func in _RELUS:
            self.relu = True
            self.nodes.append(after)
        self.leaves = [parent for node in self.nodes for parent in node.parents[1:]]

    def __str__(self) -> str:
        conv = self.conv
        sizes = tuple(conv.weight.shape), conv.stride, conv.dilation, conv.groups
        norm = " norm" if self.norm else ""
        return f"{self.dtype} conv{sizes}{norm}"


def folds_in(due: Sequence[Node]) -> dict[Node, Fold]:
    """The frozen convolutions that may take another kernel, each under its last node."""
    firsts = ((node.parents[0], node) for node in due)
    only_users = {first: node for first, node in firsts if first.users == 1 and not first.held}
    convolutions = (n for n in due if n.op and n.op.func is torch.conv2d and n.op.axes[0] == 0)
    folds = (Fold(node, only_users) for node in convolutions)
    # A weight that the model computes anew at each call has no path to keep its copy under.
    found = {f.nodes[-1]: f for f in folds if f.leaves[0].weight and f.conv.padding_name is None}
    # Timing a whole transformer four ways, for its one convolution, would never be repaid.
    linear = sum(node.op is not None and node.op.func is functional.linear for node in due)
    return found if linear <= 2 * len(found) else {}


@dataclass
class _Copy:
    """A convolution's values as one kernel wants them."""

    digests: list[Keys | None]  # of the values that it was made from
    weight: Tensor
    bias: Tensor | None
    normed: bool
    packed: Tensor | None = None
    packed_for: torch.Size | None = None  # the shape of an input


class Convolutions:
    """Runs folds on copies of their weights, made when first needed and again after a change."""

    def __init__(self) -> None:
        self._copies: dict[tuple[str, Hashable], _Copy] = {}
        self._packing_failed = False

    def keep_only(self, kernels: Collection[str | None]) -> None:
        self._copies = {key: copy for key, copy in self._copies.items() if key[0] in kernels}

    def has_run(self, kernel: str) -> bool:
        return not self._packing_failed and any(used == kernel for used, _ in self._copies)

    def notes(self, chosen: Collection[str | None]) -> list[str]:
        notes = []
        for kernel in sorted({kernel for kernel, _ in self._copies if kernel in chosen}):
            norms = sum(copy.normed for key, copy in self._copies.items() if key[0] == kernel)
            how = _NOTES[CHANNELS_LAST if self._packing_failed else kernel]
            if norms == 1:
                how += ", and a frozen norm is folded into its convolution"
            elif norms:
                how += f", and {norms} frozen norms are folded into their convolutions"
            notes.append(f"Frozen convolutions {how}. That was timed as fastest here.")
        return notes

    def run(self, fold: Fold, kernel: str, x: Tensor) -> Tensor:
        conv = fold.conv
        copy = self._copy(fold, kernel)
        x = x.to(fold.dtype)
        y = None
        if kernel == PACKED and not self._packing_failed:
            try:
                y = _run_packed(conv, copy, x)
            except Exception:  # a private operator may fail in any way, as on another type
                self._packing_failed = True
        if y is None:
            sizes = conv.stride, conv.padding, conv.dilation, conv.groups
            y = torch.conv2d(x, copy.weight, copy.bias, *sizes)
        return y.relu_() if fold.relu else y

    def _copy(self, fold: Fold, kernel: str) -> _Copy:
        key_constants(fold.leaves)
        digests = [leaf.keys for leaf in fold.leaves]
        key = kernel, (fold.leaves[0].weight, *(n.op and n.op.digest for n in fold.nodes))
        if key not in self._copies or self._copies[key].digests != digests:
            weight, bias = fold.conv.weight, fold.conv.bias
            if fold.norm is not None:
                weight, bias = fuse_conv_bn_weights(weight, bias, *fold.norm)
            layout = torch.channels_last
            weight = weight.detach().to(dtype=fold.dtype, memory_format=layout, copy=True)
            bias = None if bias is None else bias.detach().to(dtype=fold.dtype, copy=True)
            self._copies[key] = _Copy(digests, weight, bias, fold.norm is not None)
        return self._copies[key]


def _run_packed(conv: ConvArguments, copy: _Copy, x: Tensor) -> Tensor:
    """Convolves on a weight in oneDNN's layout, into which torch would reorder it at every call.

    That layout depends on the input's size. In any other, each call reorders it again.
    """
    sizes = conv.padding, conv.stride, conv.dilation, conv.groups
    if copy.packed is None or x.shape != copy.packed_for:
        copy.packed = onednn_pack(copy.weight, sizes, x.shape)
        copy.packed_for = x.shape
    x = x.contiguous(memory_format=torch.channels_last)
    return onednn_convolve(x, copy.packed, copy.bias, sizes)


def _arguments(node: Node) -> Any:
    assert node.op is not None
    return swapped(node.op.arguments, Placeholder, lambda slot: node.parents[slot].value)
