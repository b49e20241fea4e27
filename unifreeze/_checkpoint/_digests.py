"""Telling which rows of a value still hold what was loaded."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from unifreeze._state import Baseline, Record
from unifreeze.backend import Value

_SIZE = 8
_WORD = np.dtype("<u8")


@dataclass(frozen=True)
class QuickBaseline(Baseline):
    """A baseline with digests that are several times faster to take, and that no file holds."""


def digests_of(array: NDArray[np.generic]) -> bytes:
    """A digest for each row. A vector or a scalar counts as one row."""
    form, rows = _rows_of(array)
    start = hashlib.sha256(form)
    digests = bytearray()
    for row in rows:
        digest = start.copy()
        digest.update(row)
        digests += digest.digest()[:_SIZE]
    return bytes(digests)


def quick_digests_of(array: NDArray[np.generic]) -> bytes:
    """A fast digest for each row, as a `QuickBaseline` holds them."""
    form, rows = _rows_of(array)
    seed = xxhash.xxh3_64_intdigest(form)
    return b"".join(xxhash.xxh3_64_digest(row, seed) for row in rows)


def _rows_of(array: NDArray[np.generic]) -> tuple[bytes, Iterator[memoryview]]:
    """The type and shape of a row in words, and the bytes of each."""
    rows = array if array.ndim > 1 else array[None]
    form = f"{array.dtype.name} {list(rows.shape[1:])}".encode()
    data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
    width = max(len(data) // max(len(rows), 1), 1)
    return form, (data[at : at + width] for at in range(0, len(data), width))


def without(digests: bytes, rows: Collection[int]) -> bytes:
    """The digests with zeros, which match nothing, for these rows."""
    words = np.frombuffer(digests, _WORD).copy()
    words[[row for row in rows if row < len(words)]] = 0
    return words.tobytes()


def joint_digest(digests: bytes, rows: Collection[int]) -> str:
    """One digest of all but these rows."""
    return hashlib.sha256(without(digests, rows)).hexdigest()


def differing(now: bytes, then: bytes) -> set[int]:
    """The rows of `now` that have changed or been added since `then`."""
    new, old = np.frombuffer(now, _WORD), np.frombuffer(then, _WORD)[: len(now) // _SIZE]
    return {*np.flatnonzero(new[: len(old)] != old).tolist(), *range(len(old), len(new))}


def row_count(digests: bytes) -> int:
    return len(digests) // _SIZE


def baselined(record: Record, value: Value) -> Record:
    """The record of a value that counts as loaded from now on, with a digest of what it holds."""
    if record.baseline is not None:
        return record
    if value.hollow or value.shape is None or not value.persistent:
        return replace(record, baseline=Baseline())
    try:
        digests = quick_digests_of(value.read())
    except Exception:  # such as a quantised or traced array: it then counts as changed
        digests = b""
    return replace(record, baseline=QuickBaseline(digests))
