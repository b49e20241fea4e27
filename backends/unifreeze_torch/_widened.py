"""Computing in float32 with 16-bit weights, and keeping no float32 copy of them."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

WIDENS = "_unifreeze_widens"  # marks a module that does so


def is_half(tensor: Any) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def wide(tensor: Any) -> Any:
    return tensor.float() if tensor is not None and is_half(tensor) else tensor


def widened_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """One operation to the frozen prefix, which would otherwise hold the copy of every weight."""
    if has_torch_function(operands := (x, weight, bias)):
        return handle_torch_function(widened_linear, operands, x, weight, bias)
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled():
        return functional.linear(x, weight, bias)
    if not (torch.is_grad_enabled() and x.requires_grad) or weight.requires_grad:
        return functional.linear(x, wide(weight), wide(bias))
    product = _Product.apply(x, weight)
    return product if bias is None else product + bias


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any, weight: Any) -> Any:
        return functional.linear(x, wide(weight))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad @ wide(ctx.saved_tensors[0]), None
