"""Computing in float32 with 16-bit weights, and keeping no float32 copy of them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

WIDENS = "_unifreeze_widens"  # marks a module that does so

T = TypeVar("T", bound=Tensor | None)


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def wide(tensor: T) -> T:
    """A 16-bit tensor in float32, and anything else as it is."""
    return cast(T, tensor.float()) if tensor is not None and is_half(tensor) else tensor


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` in float32, with a 16-bit weight.

    The frozen prefix sees it as one operation, and so holds no float32 copy of the weight.
    """
    operands = x, weight, bias
    if has_torch_function(operands):
        return handle_torch_function(widened_linear, operands, x, weight, bias)
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled():
        return functional.linear(x, weight, bias)
    if not (torch.is_grad_enabled() and x.requires_grad) or weight.requires_grad:
        return functional.linear(x, wide(weight), wide(bias))
    apply: Callable[[Tensor, Tensor], Tensor] = _Product.apply
    product = apply(x, weight)
    return product if bias is None else product + bias


class _Product(torch.autograd.Function):
    """Keeps the 16-bit weight for the backward pass, and widens it again there."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, wide(weight))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ wide(ctx.saved_tensors[0]), None
