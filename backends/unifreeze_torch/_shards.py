"""Tensors that FSDP2 has sharded, handled like whole ones."""

import sys
from typing import Any

from torch import Tensor, nn

from unifreeze_torch._internals import fsdp_is_idle


def is_sharded(tensor: object) -> bool:
    # No tensor is a DTensor until something has imported their module, which takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> Tensor:
    """All of a tensor. For a sharded one, every process must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shaped_like(like: Any, full: Tensor) -> Any:
    """A whole tensor that every process holds, sharded as `like` is. Nothing is sent."""
    if not is_sharded(like) or is_sharded(full):
        return full
    module = sys.modules["torch.distributed.tensor"]
    mesh = like.device_mesh
    copies = module.DTensor.from_local(full.to(like.device), mesh, [module.Replicate()] * mesh.ndim)
    return copies.redistribute(mesh, like.placements)


def local_rows(tensor: Any, mask: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """A view of this process's part of a tensor, and the index of its rows that a mask picks."""
    if not is_sharded(tensor):
        return tensor.data.movedim(axis, 0), mask
    spread = mask.reshape(-1, *[1] * (tensor.ndim - 1 - axis)).expand(tensor.shape).contiguous()
    return tensor.detach().to_local(), shaped_like(tensor, spread).to_local()


def is_fsdp(module: nn.Module) -> bool:
    home = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(home, "FSDPModule", ()))


def settle(module: Any) -> None:
    """Has an idle FSDP2 module hold its shards again.

    A forward pass with no backward pass leaves temporary tensors, on which a flag would be lost.
    """
    if is_fsdp(module) and fsdp_is_idle(module):
        module.reshard()
