"""Digests of bytes and arrays, by which contents are compared and looked up."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_digest

# 128 bits at the speed of memory, so that every step can look at all the frozen values.
digest_of = xxh3_128_digest


def joined_digest(parts: Sequence[str | bytes | memoryview]) -> bytes:
    """One digest of several texts and buffers, each of which keeps its bounds."""
    total = xxh3_128()
    for part in parts:
        total.update(digest_of(part.encode() if isinstance(part, str) else part))
    return total.digest()


def array_digest(array: NDArray[np.generic]) -> bytes:
    """The digest of an array's type, shape and elements."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return joined_digest([f"{array.dtype}{array.shape}", data.data])
