"""Between NumPy arrays and tensors."""

import itertools
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from unifreeze.backend import Batch, map_leaves
from unifreeze_torch._shards import whole


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor's data, shared where it is on the CPU."""
    tensor = whole(tensor.detach()).cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A CPU tensor that shares the array's data where torch can."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a dense tensor of torch's own, which no transform batches or differentiates."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        # These two set no requires_grad.
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


class Feeder:
    """Brings batches to a model's device and floating-point type."""

    def __init__(self, module: torch.nn.Module) -> None:
        tensors = itertools.chain(module.parameters(), module.buffers())
        self._like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))

    @property
    def device(self) -> torch.device:
        return self._like.device

    def convert(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            if not hasattr(leaf, "__array__"):
                return leaf
            leaf = to_tensor(np.asarray(leaf))
        return leaf.to(self._like.device, self._like.dtype if leaf.is_floating_point() else None)

    def __call__(self, batch: Batch) -> Batch:
        named = map_leaves(self.convert, batch.named) if batch.named else {}
        inputs = tuple([map_leaves(self.convert, part) for part in batch.inputs])
        return Batch(inputs, named, map_leaves(self.convert, batch.target))


def host_view(target: Any) -> Any:
    """A target as NumPy, unless reading it would stall a device."""
    if isinstance(target, torch.Tensor):
        return to_numpy(target) if target.is_cpu else target
    return np.asarray(target)
