"""NumPy's `.npz` archives."""

import math
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from unifreeze._checkpoint._formats._stored import (
    Archive,
    CorruptFile,
    Stored,
    UnsupportedFile,
    checked_shape,
    fill,
)
from unifreeze._dtypes import numpy_type


def read_npz(archive: Archive, members: Iterable[str]) -> dict[str, Stored]:
    names = (name for name in members if name.endswith(".npy"))
    return {name.removesuffix(".npy"): _member(archive, name) for name in names}


def _member(archive: Archive, name: str) -> Stored:
    with archive.open(name) as file:
        shape, fortran, dtype = read_header(file, name)
    if math.prod(checked_shape(shape)) * dtype.itemsize > archive.sizes[name]:
        raise CorruptFile(f'claims a size for "{name}" that it does not hold')

    def read() -> NDArray[np.generic]:
        with archive.open(name) as file:
            read_header(file, name)
            array = fill(file, shape[::-1], dtype).T if fortran else fill(file, shape, dtype)
        return np.asarray(array, dtype.newbyteorder("=") if not dtype.isnative else None, "C")

    return Stored(shape, dtype, read)


def read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    """The shape of an `.npy` array, whether it is in Fortran's order, and its type."""
    numpy: Any = npy  # typed in part only
    first = numpy.read_magic(file) == (1, 0)
    read = numpy.read_array_header_1_0 if first else numpy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise UnsupportedFile(
            f'holds "{name}" as a pickle, which could run code',
            "Save plain arrays of numbers or text, each under its own name.",
        )
    if dtype.kind == "V" and dtype != np.dtype("V2"):
        raise UnsupportedFile(
            f'holds "{name}" as records', "Save each field as an array of its own."
        )
    # NumPy writes bfloat16, a type that it does not know, as two raw bytes.
    return shape, fortran, numpy_type("bfloat16") if dtype.kind == "V" else dtype
