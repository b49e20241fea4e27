"""The cache: what the frozen prefix gave for each example of a data set."""

import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import UnifreezeError

LIMIT_VARIABLE = "UNIFREEZE_CACHE_MB"
Features = Sequence[NDArray[Any]]


class Store:
    def __init__(self, size: int, like: Features) -> None:
        self._arrays = [np.empty((size, *array.shape[1:]), array.dtype) for array in like]
        self._filled = np.zeros(size, bool)

    def holds(self, rows: NDArray[Any]) -> bool:
        return bool(self._filled[rows].all())

    def wanted(self, rows: NDArray[Any]) -> NDArray[Any]:
        """As many rows to compute: those of these that are missing, then any other missing ones."""
        missing = rows[~self._filled[rows]]
        if len(missing) == len(rows):
            return rows
        others = np.setdiff1d(np.flatnonzero(~self._filled), missing, assume_unique=True)
        return np.concatenate([missing, others, rows])[: len(rows)]

    def get(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        return [array[rows] for array in self._arrays]

    def put(self, rows: NDArray[Any], features: Features) -> None:
        for array, part in zip(self._arrays, features, strict=True):
            array[rows] = part
        self._filled[rows] = True


def bytes_for(size: int, like: Features) -> int:
    return size * sum(array[:1].nbytes for array in like)


def memory_limit() -> float:
    """A quarter of the memory of this machine or container, unless the user has set a limit."""
    if given := os.environ.get(LIMIT_VARIABLE):
        try:
            return float(given) * 1e6
        except ValueError:
            raise UnifreezeError(
                f"{LIMIT_VARIABLE} must be a number of megabytes, not {given!r}."
            ) from None
    total = 8 << 30  # where the system does not tell
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(ValueError, OSError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / 4


def agree(left: Features, right: Features) -> bool:
    """Whether two computations of the same features differ by rounding at most."""
    if [a.shape for a in left] != [b.shape for b in right]:
        return False
    for a, b in zip(left, right, strict=True):
        tolerance = 0 if a.dtype.kind in "biu" else 2e-2 if a.dtype.itemsize == 2 else 2e-5
        a, b = a.astype(np.float64), b.astype(np.float64)
        # Masks hold infinities, or the largest numbers that there are.
        scale = np.abs(a[np.abs(a) < 1e8]).max(initial=0)
        if not np.allclose(a, b, rtol=tolerance, atol=tolerance * scale):
            return False
    return True


def checksum(arrays: Iterable[NDArray[Any]]) -> list[int]:
    return [
        zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data) for array in arrays
    ]
