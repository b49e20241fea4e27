"""Checksums of a tensor's bytes that its own device works out, so that few bytes must leave it.

The elements are read as integers, in rows of 32,768. Each row gives two sums of its integers times
fixed random weights, modulo 2**64. Integers add up alike in any order, and so on any device.

- One changed integer changes both sums, since all weights are odd.
- Two cannot cancel in both sums, as a swap would need, since no two places have the same ratio of
  weights modulo 2**32. The seed is one for which that holds.
- Any other change goes unseen with a chance of at most 2**-64.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import shake_128
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ROW = 2**15
_ROWS_AT_ONCE = 64  # whose products take 32 MB, however large the tensor is
_SEED = b"checksums"
_INTEGERS = {1: torch.int8, 2: torch.int16}  # by the bytes of an element; else int32


def checksums(tensors: Sequence[Tensor]) -> list[bytes]:
    """The sums of each of some tensors on one device. They reach the host in one transfer."""
    weights = _weights_on(tensors[0].device)
    sums = [[_sums(rows, weights) for rows in _rows_of(tensor)] for tensor in tensors]
    parts = [part for own in sums for part in own]
    table = (torch.cat(parts) if parts else weights[:0]).cpu().numpy()
    ends = list(accumulate(sum(map(len, own)) for own in sums))
    return [own.tobytes() for own in np.split(table, ends[:-1])]


def _sums(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows[:, None] * weights[:, : rows.shape[1]]).sum(-1)


def _rows_of(tensor: Tensor) -> Iterator[Tensor]:
    """Views of a tensor's integers, a few rows at a time. The last row may be short."""
    if not tensor.numel():
        return
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(), 1), (1, 1))
    # An element of 64 bits has its halves in two columns, so that a swap changes two in a row.
    for column in flat.view(_INTEGERS.get(flat.itemsize, torch.int32)).unbind(1):
        whole = len(column) - len(column) % _ROW
        if whole:
            yield from column[:whole].view(-1, _ROW).split(_ROWS_AT_ONCE)
        if whole < len(column):
            yield column[None, whole:]


def _weights() -> NDArray[np.int64]:
    random = np.frombuffer(shake_128(_SEED).digest(2 * _ROW * 8), "<i8")
    return random.reshape(2, _ROW) | 1


@cache
def _weights_on(device: torch.device) -> Tensor:
    return torch.from_numpy(_weights()).to(device)
