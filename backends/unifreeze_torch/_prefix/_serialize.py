"""Tensors as bytes: their digests, and their examples as entries of a cache."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from unifreeze._digests import digest_of
from unifreeze_torch._prefix._graph import TensorMeta


def content_digest(tensor: Tensor) -> bytes:
    """A digest of every byte, since a write through `.data` or NumPy leaves no other trace."""
    if tensor.is_contiguous():
        dense, layout = tensor, "True"
    else:
        order = _order(tensor.stride())
        dense, layout = tensor.permute(order), str(order)
    header = f"{tensor.dtype}{tuple(tensor.shape)}{layout}"
    return digest_of(header.encode() + digest_of(_bytes_of(dense)))


def examples_of(tensor: Tensor, axis: int, count: int) -> list[memoryview]:
    """The bytes of each example."""
    data = _bytes_of(tensor.movedim(axis, 0))
    size = len(data) // count
    return [data[place * size : (place + 1) * size] for place in range(count)]


def from_examples(entries: Sequence[bytes], meta: TensorMeta) -> Tensor:
    """A tensor from its examples' bytes, without gaps, and with its axes in the meta's order."""
    assert meta.axis is not None
    rest = [size for axis, size in enumerate(meta.shape) if axis != meta.axis]
    # In torch's own memory, since kernels round by how that is aligned.
    flat = torch.empty(prod(meta.shape), dtype=meta.dtype, device="cpu")
    for entry, place in zip(entries, examples_of(flat, 0, len(entries)), strict=True):
        place[:] = entry
    return laid_out(flat.view(-1, *rest).movedim(0, meta.axis).to(meta.device), meta)


def laid_out(value: Tensor, meta: TensorMeta) -> Tensor:
    """A value in the layout that a hit would have, since the next kernel may round by layout."""
    empty = torch.empty_permuted(
        meta.shape, _order(meta.strides), dtype=meta.dtype, device=meta.device
    )
    return value if value.stride() == empty.stride() else empty.copy_(value)


def _order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes, without `.numpy()`, which would forbid resizing the tensor ever after."""
    tensor = tensor.resolve_neg().contiguous().cpu()
    data: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    data.owner = tensor
    return memoryview(data).cast("B") if tensor.nbytes else memoryview(b"")
