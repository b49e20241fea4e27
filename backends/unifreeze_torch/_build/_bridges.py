"""A layer that keeps its own floating-point type in a model of another."""

from typing import Any

import torch
from torch import nn

from unifreeze.backend import leaves_in, map_leaves
from unifreeze_torch._arrays import BRIDGE


def bridge(module: nn.Module, dtype: str, back: bool) -> None:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):  # these are never called themselves
        for child in module.children():
            bridge(child, dtype, back)
        return
    if BRIDGE not in vars(module):
        module.register_forward_pre_hook(_inward, with_kwargs=True)
        if back:
            module.register_forward_hook(_outward)
    vars(module)[BRIDGE] = getattr(torch, dtype)


def _inward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The model's type is that of the inputs, so a later cast of the model is followed."""
    given = next(filter(_is_float, leaves_in((args, kwargs))), None)
    if given is not None:
        vars(module)[BRIDGE] = given.dtype
    own = {tensor.dtype for tensor in module.parameters() if _is_float(tensor)}
    own = own or {tensor.dtype for tensor in module.buffers() if _is_float(tensor)}
    return _cast((args, kwargs), own.pop()) if len(own) == 1 else None


def _outward(module: nn.Module, args: Any, output: Any) -> Any:
    return _cast(output, vars(module)[BRIDGE])


def _cast(tree: Any, dtype: Any) -> Any:
    """Each tensor once, since attention tells by identity that its keys are its queries."""
    floats = {id(leaf): leaf for leaf in leaves_in(tree) if _is_float(leaf)}
    cast = {key: tensor.to(dtype) for key, tensor in floats.items()}
    return map_leaves(lambda leaf: cast.get(id(leaf), leaf), tree)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
