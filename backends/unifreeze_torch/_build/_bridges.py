"""Hooks that cast a layer's inputs and outputs, where its type is not its model's."""

from typing import TypeVar

import torch
from torch import nn

from unifreeze.backend import leaves_in, map_leaves
from unifreeze_torch._arrays import BRIDGE

Tree = TypeVar("Tree")
Call = tuple[tuple[object, ...], dict[str, object]]


def bridge(module: nn.Module, dtype: str, back: bool) -> None:
    """Casts a layer's inputs to its own type, and with `back` its outputs to the model's."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):  # these are never called themselves
        for child in module.children():
            bridge(child, dtype, back)
        return
    if BRIDGE not in vars(module):
        module.register_forward_pre_hook(_inward, with_kwargs=True)
        if back:
            module.register_forward_hook(_outward)
    vars(module)[BRIDGE] = getattr(torch, dtype)


def _inward(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Call | None:
    # The model's type is read from the inputs, so that a later cast of the model is followed.
    given = next(filter(_is_float, leaves_in((args, kwargs))), None)
    if given is not None:
        vars(module)[BRIDGE] = given.dtype
    own = {tensor.dtype for tensor in module.parameters() if _is_float(tensor)}
    if not own:
        own = {tensor.dtype for tensor in module.buffers() if _is_float(tensor)}
    return _cast((args, kwargs), own.pop()) if len(own) == 1 else None


def _outward(module: nn.Module, args: object, output: Tree) -> Tree:
    return _cast(output, vars(module)[BRIDGE])


def _cast(tree: Tree, dtype: torch.dtype) -> Tree:
    """Casts each tensor once, since attention tells by identity that its keys are its queries."""
    floats = {id(leaf): leaf for leaf in leaves_in(tree) if _is_float(leaf)}
    cast = {key: tensor.to(dtype) for key, tensor in floats.items()}
    return map_leaves(lambda leaf: cast.get(id(leaf), leaf), tree)


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
