"""MXNet's `.params` files, as `save_parameters`, `export` and `mx.nd.save` write them."""

import math
import struct

from unifreeze._checkpoint._formats._stored import (
    MAX_AXES,
    CorruptFile,
    Disk,
    Stored,
    UnsupportedFile,
    checked_shape,
    require_count,
    require_header,
)
from unifreeze._dtypes import numpy_type

MAGIC = (0x112).to_bytes(8, "little")
# The versions of an array's record, each named for what it added.
_WIDE_SHAPES = 0xF993FAC8
_STORAGE_TYPES = 0xF993FAC9
_SCALARS = 0xF993FACA
_DTYPES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)


class _Cursor:
    def __init__(self, disk: Disk, at: int) -> None:
        self.disk = disk
        self.at = at

    def take(self, count: int) -> bytes:
        self.at += count
        return self.disk.bytes_at(self.at - count, count)

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))


def read_params(disk: Disk) -> dict[str, Stored]:
    cursor = _Cursor(disk, 16)
    (count,) = cursor.numbers("Q")
    require_count(count)
    arrays = [_array(cursor) for _ in range(count)]
    if cursor.numbers("Q") != (count,):
        raise UnsupportedFile(
            "holds a list of arrays without names", "Save them with save_parameters."
        )
    named = {}
    for array in arrays:
        (length,) = cursor.numbers("Q")
        require_header(length)
        named[cursor.take(length).decode()] = array
    return {name: array for name, array in named.items() if array is not None}


def _array(cursor: _Cursor) -> Stored | None:
    (version,) = cursor.numbers("I")
    if version in (_STORAGE_TYPES, _SCALARS) and cursor.numbers("i") != (0,):
        raise UnsupportedFile("holds a sparse array", 'Save it after tostype("default").')
    wide = version in (_WIDE_SHAPES, _STORAGE_TYPES, _SCALARS)
    (axes,) = cursor.numbers("i") if wide else (version,)  # the oldest files start with this
    if not -1 <= axes <= MAX_AXES:
        raise CorruptFile(f"claims an absurd shape (the limit is {MAX_AXES} axes)")
    if axes == (-1 if version == _SCALARS else 0):
        return None  # an array that was never given data
    shape = checked_shape(cursor.numbers(f"{axes}{'q' if wide else 'I'}"))
    _, _, code = cursor.numbers("iiI")  # the first two name the device
    stored = cursor.disk.array_at(cursor.at, shape, numpy_type(_DTYPES[code]))
    cursor.at += math.prod(shape) * stored.dtype.itemsize
    return stored
