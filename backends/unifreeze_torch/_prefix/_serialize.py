"""Tensors as bytes: their digests, and their examples as entries of a cache."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from unifreeze._digests import digest_of
from unifreeze_torch._prefix._graph import Form


def content_digest(tensor: Tensor) -> bytes:
    """Of every byte, since a write through `.data` or NumPy leaves no other trace."""
    dense = tensor if tensor.is_contiguous() else tensor.permute(_order(tensor.stride()))
    form = f"{tensor.dtype}{tuple(tensor.shape)}{dense is tensor or _order(tensor.stride())}"
    return digest_of(form.encode() + digest_of(_bytes_of(dense)))


def examples_of(tensor: Tensor, axis: int, count: int) -> list[memoryview]:
    """The bytes of each example."""
    data = _bytes_of(tensor.movedim(axis, 0))
    size = len(data) // count
    return [data[place * size : (place + 1) * size] for place in range(count)]


def from_examples(entries: Sequence[Any], form: Form) -> Tensor:
    """The inverse, in a layout without gaps whose axes lie in the order of the form's."""
    assert form.axis is not None
    rest = [size for axis, size in enumerate(form.shape) if axis != form.axis]
    # In torch's own memory, since kernels round by how that is aligned.
    flat = torch.empty(prod(form.shape), dtype=form.dtype, device="cpu")
    for entry, place in zip(entries, examples_of(flat, 0, len(entries)), strict=True):
        place[:] = entry
    return laid_out(flat.view(-1, *rest).movedim(0, form.axis).to(form.device), form)


def laid_out(value: Tensor, form: Form) -> Tensor:
    """The next kernel may round by the layout, which must not depend on where a value came from."""
    empty = torch.empty_permuted(
        form.shape, _order(form.strides), dtype=form.dtype, device=form.device
    )
    return value if value.stride() == empty.stride() else empty.copy_(value)


def _order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _bytes_of(tensor: Tensor) -> memoryview:
    """`.numpy()` would forbid resizing the user's tensor ever after."""
    tensor = tensor.resolve_neg().contiguous().cpu()
    data: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    data.owner = tensor
    return memoryview(data).cast("B") if tensor.nbytes else memoryview(b"")
