"""Digests of bytes and arrays, by which contents are compared and looked up."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_digest

# 128 bits at the speed of memory, so that every step can look at all the frozen values.
digest_of = xxh3_128_digest
_BYTES_FOR_A_THREAD = 2**24


def digests_of(buffers: Sequence[bytes | memoryview], threads: int) -> list[bytes]:
    """Each buffer's `digest_of`. Many megabytes are read by up to so many threads at once."""
    threads = min(threads, sum(map(len, buffers)) // _BYTES_FOR_A_THREAD)
    if threads < 2:
        return list(map(digest_of, buffers))
    digests = [b""] * len(buffers)
    waiting = iter(enumerate(buffers))

    def work() -> None:
        for place, buffer in waiting:
            total = xxh3_128()
            total.update(buffer)  # which lets other threads run
            digests[place] = total.digest()

    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()
    return digests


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
