"""Frozen layers that keep only what the backward pass needs.

torch keeps the input of every convolution and norm, which only the weight's gradient reads.
Each backward pass here is made of differentiable operations, so second derivatives hold too.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._internals import Feature, base_of, has_storage, version_of
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._step._segments import segments

aten = torch.ops.aten
_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
_RELUS = {functional.relu: False, torch.relu: False, Tensor.relu: False}
_RELUS |= {torch.relu_: True, Tensor.relu_: True}  # whether each works in place
_GATING = functional.silu, Tensor.mul
_EXPOSING = Tensor.data.__get__, Tensor.numpy  # after which an edit leaves no trace
_Unkept = tuple[Any, torch.dtype, tuple[int, torch.Size, tuple[int, ...]]]
_SMALLEST_MASK = 2**16  # elements, after a linear map; below it the detour would show in a step


class Lean:
    """For one call of a model."""

    FUNCTIONS = frozenset(
        [*_CONVOLUTIONS, *_RELUS, functional.batch_norm, functional.linear, *_GATING, *_EXPOSING]
    )

    def __init__(self, allowed: Allowed) -> None:
        self.uses, self._allowed = 0, allowed
        self._smallest_mask = _SMALLEST_MASK if allowed.thresholds else 0
        # A layer that trains keeps its input anyway, so a mask pays only among frozen ones.
        self._mask_from: float = float("inf")
        self._gate: Any = None  # the last SiLU's node in the graph, and its input
        # What torch would have kept, by its memory: the node that needs it, and where it lies.
        self._unkept: WeakKeyDictionary[Any, list[_Unkept]] = WeakKeyDictionary()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, or None where torch's own operation should run."""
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
        self.uses += result is not None
        return result

    def finish(self) -> None:
        """What outlives the call may yet be edited, and costs nothing to keep."""
        for storage in list(self._unkept):
            self._keep(storage)

    def _keep(self, storage: Any) -> None:
        """Has the backward pass read this memory after all, as torch's own would see an edit."""
        for node, dtype, place in self._unkept.pop(storage, ()):
            with torch.no_grad():
                node.kept = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)

    def _note_unkept(self, tensor: Tensor, node: Any) -> None:
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._unkept.setdefault(tensor.untyped_storage(), []).append((node, tensor.dtype, place))

    def _is_large(self, x: Tensor) -> bool:
        return x.requires_grad and x.numel() >= self._mask_from and self._allowed(Feature.LEAN)

    def _relu(self, x: Tensor, in_place: bool) -> Tensor | None:
        # Autograd must see a write to a leaf or a view itself, to refuse or to pass it on.
        if not self._is_large(x) or (in_place and (x.is_leaf or base_of(x) is not None)):
            return None
        result = _Relu.apply(x, in_place)
        self._note_unkept(result, result.grad_fn)
        return result

    def _gated(self, opened: Tensor, other: Any) -> Tensor | None:
        (_, gate), self._gate = self._gate, None
        if version_of(opened) or not (torch.is_tensor(other) and other.requires_grad):
            return None
        if (other.shape, other.dtype) != (gate.shape, gate.dtype):
            return None
        result = _Gated.apply(opened, other, gate)
        self._note_unkept(opened, result.grad_fn)
        return result

    def _norm(
        self, input: Any, mean: Any, variance: Any, *, weight: Any, bias: Any, **options: Any
    ) -> Tensor | None:
        if options["training"] or mean is None or (weight is not None and weight.requires_grad):
            return None
        crossed = input.requires_grad or (bias is not None and bias.requires_grad)
        if not (crossed and self._allowed(Feature.LEAN)):
            return None
        return _Norm.apply(input, bias, mean, variance, weight, options["eps"])

    def _convolve(
        self,
        func: Any,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        self._mask_from = float("inf") if weight.requires_grad else 0
        crossed = input.requires_grad or (bias is not None and bias.requires_grad)
        if weight.requires_grad or not crossed or input.ndim != weight.ndim or input.is_complex():
            return None
        if not self._allowed(Feature.LEAN):
            return None
        stride, dilation = (_for_each(sizes, weight) for sizes in (stride, dilation))
        if isinstance(padding, str):
            reaches = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=False)]
            if padding != "same" or max(stride) > 1 or any(reach % 2 for reach in reaches):
                return None
            padding = [reach // 2 for reach in reaches]
        sizes = stride, _for_each(padding, weight), dilation
        return _Convolution.apply(input, weight, bias, func, sizes, groups)


def _for_each(sizes: Any, weight: Any) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * (weight.ndim - 2) if len(listed) == 1 else listed


def _by_channel(grad: Any) -> Any:
    wide = torch.promote_types(grad.dtype, torch.float32)
    return grad.sum([axis for axis in range(grad.ndim) if axis != 1], dtype=wide)


class _Convolution(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, weight: Any, bias: Any, func: Any, sizes: Any, groups: int
    ) -> Any:
        ctx.save_for_backward(weight)
        ctx.settings = torch.empty_like(x, device="meta"), sizes, groups
        return func(x, weight, bias, *sizes, groups)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        (weight,), (like, sizes, groups), to_input = ctx.saved_tensors, ctx.settings, None
        if ctx.needs_input_grad[0]:
            unread = torch.empty_like(like, dtype=grad.dtype, device=grad.device)
            options = *sizes, False, [0] * len(sizes[0]), groups, [True, False, False]
            to_input = aten.convolution_backward(
                grad, unread, weight.to(grad.dtype), None, *options
            )[0]
        return (
            to_input,
            None,
            _by_channel(grad) if ctx.needs_input_grad[2] else None,
            None,
            None,
            None,
        )


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, bias: Any, mean: Any, variance: Any, weight: Any, eps: float
    ) -> Any:
        scale = (variance.to(torch.promote_types(variance.dtype, torch.float32)) + eps).rsqrt()
        ctx.save_for_backward(scale if weight is None else scale * weight)
        return functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        scale = ctx.saved_tensors[0].view(-1, *[1] * (grad.ndim - 2))
        to_input = grad * scale if ctx.needs_input_grad[0] else None
        return (
            to_input,
            _by_channel(grad) if ctx.needs_input_grad[1] else None,
            None,
            None,
            None,
            None,
        )


class _Gated(Function):
    """`silu(gate) * other`. SiLU keeps the gate anyway, so its result need not be kept too."""

    @staticmethod
    def forward(ctx: Any, opened: Any, other: Any, gate: Any) -> Any:
        ctx.save_for_backward(other, gate)
        return opened * other

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        other, gate = ctx.saved_tensors
        opened = functional.silu(gate)
        if hasattr(ctx, "kept"):  # with the slope of the SiLU, for second derivatives
            opened = ctx.kept + (opened - opened.detach())
        return grad * other, grad * opened, None


class _Relu(Function):
    """Keeps a byte for each element, where torch keeps the element."""

    @staticmethod
    def forward(ctx: Any, x: Any, in_place: bool) -> Any:
        if in_place:
            ctx.mark_dirty(x)
        y = x.relu_() if in_place else x.relu()
        ctx.save_for_backward(y.bool())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if hasattr(ctx, "kept"):
            return aten.threshold_backward(grad, ctx.kept, 0), None
        passed = ctx.saved_tensors[0].view(torch.uint8).to(grad.dtype)
        if torch.is_grad_enabled() or not has_storage(grad):  # as when it is batched
            return aten.threshold_backward(grad, passed, 0), None
        return aten.threshold_backward.grad_input(grad, passed, 0, grad_input=passed), None
