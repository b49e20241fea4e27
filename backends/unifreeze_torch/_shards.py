"""Tensors that FSDP2 has sharded, handled like whole ones."""

import sys
from typing import Any

import torch

from unifreeze_torch._internals import fsdp_is_idle


def is_sharded(tensor: Any) -> bool:
    # No tensor is a DTensor until something has imported their module, which takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> Any:
    """All of a tensor. For a sharded one, every process must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shaped_like(like: Any, full: Any) -> Any:
    """A whole tensor that every process holds, sharded as `like` is. Nothing is sent."""
    if not is_sharded(like) or is_sharded(full):
        return full
    module, mesh = sys.modules["torch.distributed.tensor"], like.device_mesh
    copies = module.DTensor.from_local(full.to(like.device), mesh, [module.Replicate()] * mesh.ndim)
    return copies.redistribute(mesh, like.placements)


def local_rows(tensor: Any, mask: torch.Tensor, axis: int) -> tuple[Any, torch.Tensor]:
    """A view of this process's part of a tensor, and the index of its rows that a mask picks."""
    if not is_sharded(tensor):
        return tensor.data.movedim(axis, 0), mask
    spread = mask.reshape(-1, *[1] * (tensor.ndim - 1 - axis)).expand(tensor.shape).contiguous()
    return tensor.detach().to_local(), shaped_like(tensor, spread).to_local()


def is_fsdp(module: Any) -> bool:
    home = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(home, "FSDPModule", ()))


def settle(module: Any) -> None:
    """After a forward pass with no backward pass, FSDP2 leaves temporary tensors in a module.

    A flag set on those would be lost.
    """
    if is_fsdp(module) and fsdp_is_idle(module):
        module.reshard()
