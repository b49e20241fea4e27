"""Tensors as bytes: their digests, and their examples as entries of a cache."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from unifreeze._digests import digest_of
from unifreeze_torch._devices import is_accelerator
from unifreeze_torch._prefix._checksums import checksums
from unifreeze_torch._prefix._graph import TensorMeta

# One type for every size, since making a type takes longer than reading most tensors.
_MEMORY = ctypes.c_ubyte * 2**48


def content_digest(tensor: Tensor) -> bytes:
    """A digest of every byte, since a write through `.data` or NumPy leaves no other trace."""
    return content_digests([tensor])[0]


def content_digests(tensors: Sequence[Tensor]) -> list[bytes]:
    """Each tensor's `content_digest`. An accelerator reads its own, and sends them all at once."""
    headers = []
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for place, tensor in enumerate(tensors):
        order = None if tensor.is_contiguous() else tuple(_order(tensor.stride()))
        headers.append(_header(tensor.dtype, tensor.shape, order))
        in_memory_order = tensor.permute(order) if order else tensor
        by_device.setdefault(tensor.device, {})[place] = in_memory_order
    digests: dict[int, bytes] = {}
    for device, own in by_device.items():
        ordered = list(own.values())
        # All views are made first, since reading a large tensor empties the processor's caches.
        contents = checksums(ordered) if is_accelerator(device) else list(map(_bytes_of, ordered))
        digests.update(zip(own, map(digest_of, contents), strict=True))
    return [digest_of(header + digests[place]) for place, header in enumerate(headers)]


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


@lru_cache(1024)
def _header(dtype: torch.dtype, shape: torch.Size, order: tuple[int, ...] | None) -> bytes:
    layout = list(order) if order else True
    return f"{dtype}{tuple(shape)}{layout}".encode()


def _order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes, without `.numpy()`, which would forbid resizing the tensor ever after."""
    tensor = tensor.resolve_neg().contiguous().cpu()
    data: Any = _MEMORY.from_address(tensor.data_ptr())
    data.owner = tensor
    return memoryview(data).cast("B")[: tensor.nbytes] if tensor.nbytes else memoryview(b"")
