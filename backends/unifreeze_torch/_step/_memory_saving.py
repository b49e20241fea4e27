"""Frozen layers that keep only what the backward pass needs.

torch keeps the input of every convolution and norm, which only the weight's gradient reads.
Each backward pass here is made of differentiable operations, so second derivatives hold too.
"""

from collections.abc import Callable
from inspect import getattr_static
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import Function
from torch.nn import functional

from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._internals import Feature, base_of, has_storage, version_of
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._step._kernels import ConvArguments
from unifreeze_torch._step._segments import segments

ConvSizes = tuple[list[int], list[int], list[int]]  # stride, padding and dilation

aten = torch.ops.aten
_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
_RELUS = {functional.relu: False, torch.relu: False, Tensor.relu: False}
_RELUS |= {torch.relu_: True, Tensor.relu_: True}  # whether each works in place
_GATING = functional.silu, Tensor.mul
_EXPOSING = getattr_static(Tensor, "data").__get__, Tensor.numpy  # then an edit leaves no trace
_SMALLEST_MASK = 2**16  # elements, after a linear map; below it the detour would show in a step


class _Context(Protocol):
    """What the Functions here use of their `ctx`, which is also their result's `grad_fn`."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    kept: Tensor  # what torch would have saved; set only if it may have been edited since
    settings: tuple[Tensor, ConvSizes, int]  # a convolution's input on "meta", sizes and groups

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def mark_dirty(self, *tensors: Tensor) -> None: ...


# A tensor that torch would have kept: the node that needs it, its type, offset, shape and strides.
_Unkept = tuple[_Context, torch.dtype, int, torch.Size, tuple[int, ...]]


class MemorySaver:
    """Runs frozen layers in forms that save memory, for one call of a model."""

    FUNCTIONS = frozenset(
        [*_CONVOLUTIONS, *_RELUS, functional.batch_norm, functional.linear, *_GATING, *_EXPOSING]
    )

    def __init__(self, allowed: Allowed) -> None:
        self.uses = 0
        self._allowed = allowed
        self._smallest_mask = _SMALLEST_MASK if allowed.thresholds else 0
        # A layer that trains keeps its input anyway, so a mask pays only among frozen ones.
        self._mask_from: float = float("inf")
        self._gate: tuple[object, Tensor] | None = None  # the last SiLU's grad_fn, and its input
        self._unkept: WeakKeyDictionary[UntypedStorage, list[_Unkept]] = WeakKeyDictionary()

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Calls one of `FUNCTIONS` in its saving form. Gives None where torch's own should run."""
        if func in _EXPOSING:
            self._gate = None
            if is_ordinary(args[0]):
                self._keep(args[0].untyped_storage())
            return None
        if func is Tensor.mul and not (self._gate and args[0].grad_fn is self._gate[0]):
            return None
        if not args or not torch.is_grad_enabled() or segments.depth:
            return None
        if not all(is_ordinary(a) for a in (*args, *kwargs.values()) if torch.is_tensor(a)):
            return None
        if func is functional.linear:
            frozen = len(args) > 1 and not args[1].requires_grad
            self._mask_from = self._smallest_mask if frozen else float("inf")
            return None
        if func is functional.silu:
            opened = func(*args) if self._is_large(args[0]) and not kwargs.get("inplace") else None
            self._gate = None if opened is None else (opened.grad_fn, args[0])
            return opened
        if func is Tensor.mul:
            result = None if kwargs else self._gated(*args)
        elif func is functional.batch_norm:
            result = self._norm(*args, **kwargs)
        elif func in _RELUS:
            result = self._relu(args[0], _RELUS[func] or kwargs.get("inplace", False))
        else:
            result = self._convolve(func, *args, **kwargs)
        if result is not None:
            self.uses += 1
        return result

    def finish(self) -> None:
        """Keeps what outlives the call, since it may yet be edited, and costs nothing more."""
        self._gate = None
        for storage in list(self._unkept):
            self._keep(storage)

    def _keep(self, storage: UntypedStorage) -> None:
        """Has the backward pass read this memory after all, as torch's own would see an edit."""
        for node, dtype, offset, shape, strides in self._unkept.pop(storage, ()):
            with torch.no_grad():
                empty = torch.empty(0, dtype=dtype, device=storage.device)
                node.kept = empty.set_(storage, offset, shape, strides)

    def _note_unkept(self, tensor: Tensor, node: _Context) -> None:
        offset = int(tensor.storage_offset())
        unkept = node, tensor.dtype, offset, tensor.shape, tensor.stride()
        self._unkept.setdefault(tensor.untyped_storage(), []).append(unkept)

    def _is_large(self, x: Tensor) -> bool:
        return x.requires_grad and x.numel() >= self._mask_from and self._allowed(Feature.LEAN)

    def _relu(self, x: Tensor, in_place: bool) -> Tensor | None:
        # Autograd must see a write to a leaf or a view itself, to refuse or to pass it on.
        if not self._is_large(x) or (in_place and (x.is_leaf or base_of(x) is not None)):
            return None
        result = _Relu.apply(x, in_place)
        self._note_unkept(result, result.grad_fn)
        return result

    def _gated(self, opened: Tensor, other: object) -> Tensor | None:
        assert self._gate is not None
        _, gate = self._gate
        self._gate = None
        if version_of(opened) or not (isinstance(other, Tensor) and other.requires_grad):
            return None
        if (other.shape, other.dtype) != (gate.shape, gate.dtype):
            return None
        result = _Gated.apply(opened, other, gate)
        self._note_unkept(opened, result.grad_fn)
        return result

    def _norm(
        self,
        input: Tensor,
        mean: Tensor | None,
        variance: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        **options: object,
    ) -> Tensor | None:
        if options["training"] or mean is None or (weight is not None and weight.requires_grad):
            return None
        crossed = input.requires_grad or (bias is not None and bias.requires_grad)
        if not (crossed and self._allowed(Feature.LEAN)):
            return None
        return _Norm.apply(input, bias, mean, variance, weight, options["eps"])

    def _convolve(self, func: object, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        conv = ConvArguments.of(input, *args, **kwargs)
        weight = conv.weight
        self._mask_from = float("inf") if weight.requires_grad else 0
        crossed = input.requires_grad or (conv.bias is not None and conv.bias.requires_grad)
        if weight.requires_grad or not crossed or input.ndim != weight.ndim or input.is_complex():
            return None
        if not self._allowed(Feature.LEAN):
            return None
        padding = conv.padding
        if conv.padding_name is not None:
            reaches = [d * (k - 1) for d, k in zip(conv.dilation, weight.shape[2:], strict=False)]
            if conv.padding_name != "same" or max(conv.stride) > 1 or any(r % 2 for r in reaches):
                return None
            padding = [reach // 2 for reach in reaches]
        sizes = conv.stride, padding, conv.dilation
        return _Convolution.apply(input, weight, conv.bias, func, sizes, conv.groups)


def _by_channel(grad: Tensor) -> Tensor:
    wide = torch.promote_types(grad.dtype, torch.float32)
    return grad.sum([axis for axis in range(grad.ndim) if axis != 1], dtype=wide)


class _Convolution(Function):
    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        func: Callable[..., Tensor],
        sizes: ConvSizes,
        groups: int,
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.settings = torch.empty_like(x, device="meta"), sizes, groups
        return func(x, weight, bias, *sizes, groups)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        like, sizes, groups = ctx.settings
        to_input = None
        if ctx.needs_input_grad[0]:
            unread = torch.empty_like(like, dtype=grad.dtype, device=grad.device)
            options = *sizes, False, [0] * len(sizes[0]), groups, [True, False, False]
            weight = weight.to(grad.dtype)
            to_input, _, _ = aten.convolution_backward(grad, unread, weight, None, *options)
        to_bias = _by_channel(grad) if ctx.needs_input_grad[2] else None
        return to_input, None, to_bias, None, None, None


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None,
        eps: float,
    ) -> Tensor:
        scale = (variance.to(torch.promote_types(variance.dtype, torch.float32)) + eps).rsqrt()
        ctx.save_for_backward(scale if weight is None else scale * weight)
        return functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale = ctx.saved_tensors[0].view(-1, *[1] * (grad.ndim - 2))
        to_input = grad * scale if ctx.needs_input_grad[0] else None
        to_bias = _by_channel(grad) if ctx.needs_input_grad[1] else None
        return to_input, to_bias, None, None, None, None


class _Gated(Function):
    """`silu(gate) * other`. SiLU keeps the gate anyway, so its result need not be kept too."""

    @staticmethod
    def forward(ctx: _Context, opened: Tensor, other: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(other, gate)
        return opened * other

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        other, gate = ctx.saved_tensors
        opened = functional.silu(gate)
        if hasattr(ctx, "kept"):  # with the slope of the SiLU, for second derivatives
            opened = ctx.kept + (opened - opened.detach())
        return grad * other, grad * opened, None


class _Relu(Function):
    """Keeps a byte for each element, where torch keeps the element."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, in_place: bool) -> Tensor:
        if in_place:
            ctx.mark_dirty(x)
        y = x.relu_() if in_place else x.relu()
        ctx.save_for_backward(y.bool())
        return y

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        if hasattr(ctx, "kept"):
            return aten.threshold_backward(grad, ctx.kept, 0), None
        passed = ctx.saved_tensors[0].view(torch.uint8).to(grad.dtype)
        if torch.is_grad_enabled() or not has_storage(grad):  # as when it is batched
            return aten.threshold_backward(grad, passed, 0), None
        return aten.threshold_backward.grad_input(grad, passed, 0, grad_input=passed), None
