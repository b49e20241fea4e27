"""Frozen convolutions that may run on copies of their weights, where that is faster."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from unifreeze_torch._internals import onednn_convolve, onednn_pack
from unifreeze_torch._prefix._graph import Node, Slot, swapped
from unifreeze_torch._prefix._serialize import content_digest

CHANNELS_LAST, PACKED = "channels-last", "packed"
_NOTES = {
    CHANNELS_LAST: "run channels-last",
    PACKED: "run channels-last on weights packed for oneDNN",
}
_RELUS = functional.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_


class Fold:
    """A convolution, with the norm and the activation that alone use its result."""

    def __init__(self, conv: Node, users: dict[Node, Node]) -> None:
        self.nodes = [conv]
        self._read_convolution(*(given := _arguments(conv))[0], **given[1])
        self.dtype, self.norm = conv.form.dtype, None
        after = users.get(conv)
        if after and after.step and after.step.func is functional.batch_norm:
            (_, mean, variance), options = _arguments(after)
            self.norm = mean, variance, options["eps"], options["weight"], options["bias"]
            self.nodes.append(after)
            after = users.get(after)
        self.relu = bool(after and after.step and after.step.func in _RELUS)
        self.nodes += [after] if after and self.relu else []
        self.leaves = [parent for node in self.nodes for parent in node.parents[1:]]

    def __str__(self) -> str:
        sizes = tuple(self.weight.shape), self.stride, self.dilation, self.groups
        return f"{self.dtype} conv{sizes}" + " norm" * (self.norm is not None)

    def _read_convolution(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        self.weight, self.bias, self.groups = weight, bias, groups
        self.named_padding = isinstance(padding, str)
        pairs = (list(s) if isinstance(s, Sequence) else [s] for s in (stride, padding, dilation))
        self.stride, self.padding, self.dilation = ((pair * 2)[:2] for pair in pairs)


def folds_in(due: Sequence[Node]) -> dict[Node, Fold]:
    """By their last node."""
    only_users = {
        first: node for node in due if (first := node.parents[0]).users == 1 and not first.held
    }
    convolutions = (
        n for n in due if n.step and n.step.func is torch.conv2d and n.step.axes[0] == 0
    )
    folds = (Fold(node, only_users) for node in convolutions)
    # A weight that the model computes anew at each call has no path to keep its copy under.
    found = {f.nodes[-1]: f for f in folds if f.leaves[0].weight and not f.named_padding}
    # Timing a whole transformer four ways, for its one convolution, would never be repaid.
    linear = sum(node.step is not None and node.step.func is functional.linear for node in due)
    return found if linear <= 2 * len(found) else {}


@dataclass
class _Copy:
    """A convolution's values as one kernel wants them."""

    digests: list[bytes]  # of the values that it was made from
    weight: Any
    bias: Any
    normed: bool
    packed: Any = None
    packed_for: Any = None  # the shape of an input


class Convolutions:
    """Each copy is made when it is first needed, and again when its values have changed."""

    def __init__(self) -> None:
        self._copies: dict[tuple[str, Any], _Copy] = {}
        self._packing_failed = False

    def keep_only(self, kernels: Collection[str | None]) -> None:
        self._copies = {key: copy for key, copy in self._copies.items() if key[0] in kernels}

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

    def run(self, fold: Fold, kernel: str, x: Any) -> Any:
        copy, x, y = self._copy(fold, kernel), x.to(fold.dtype), None
        if kernel == PACKED and not self._packing_failed:
            try:
                y = _run_packed(fold, copy, x)
            except Exception:  # a private operator may fail in any way, as on another type
                self._packing_failed = True
        if y is None:
            sizes = fold.stride, fold.padding, fold.dilation, fold.groups
            y = torch.conv2d(x, copy.weight, copy.bias, *sizes)
        return y.relu_() if fold.relu else y

    def _copy(self, fold: Fold, kernel: str) -> _Copy:
        for leaf in fold.leaves:
            leaf.key = leaf.key or content_digest(leaf.value)
        digests = [leaf.key for leaf in fold.leaves]
        key = kernel, (fold.leaves[0].weight, *(n.step and n.step.text for n in fold.nodes))
        if key not in self._copies or self._copies[key].digests != digests:
            weight, bias = fold.weight, fold.bias
            if fold.norm is not None:
                weight, bias = fuse_conv_bn_weights(weight, bias, *fold.norm)
            layout = torch.channels_last
            weight = weight.detach().to(dtype=fold.dtype, memory_format=layout, copy=True)
            bias = None if bias is None else bias.detach().to(dtype=fold.dtype, copy=True)
            self._copies[key] = _Copy(digests, weight, bias, fold.norm is not None)
        return self._copies[key]


def _run_packed(fold: Fold, copy: _Copy, x: Any) -> Any:
    """In oneDNN's own layout, into which torch would reorder the weight at every call.

    That layout depends on the input's size. In any other, each call reorders it again.
    """
    sizes = fold.padding, fold.stride, fold.dilation, fold.groups
    if x.shape != copy.packed_for:
        copy.packed = onednn_pack(copy.weight, sizes, x.shape)
        copy.packed_for = x.shape
    x = x.contiguous(memory_format=torch.channels_last)
    return onednn_convolve(x, copy.packed, copy.bias, sizes)


def _arguments(node: Node) -> Any:
    assert node.step is not None
    return swapped(node.step.arguments, Slot, lambda slot: node.parents[slot].value)
