"""NumPy's `.npz` archives."""

import math
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from unifreeze._checkpoint._stored import Archive, Damage, Refusal, Stored, checked_shape, fill


def read_npz(archive: Archive) -> dict[str, Stored]:
    members = [name for name in archive.sizes if name.endswith(".npy")]
    arrays = {name.removesuffix(".npy"): _member(archive, name) for name in members}
    return {name: array for name, array in arrays.items() if array.dtype.kind not in "SUMm"}


def _member(archive: Archive, name: str) -> Stored:
    with archive.open(name) as file:
        shape, fortran, dtype = _header(file)
    if dtype.hasobject:
        raise Refusal(
            f'holds "{name}" as a pickle, which could run code', "Save each array under a name."
        )
    if dtype == np.dtype("V2"):  # how NumPy writes bfloat16, a type that it does not know
        dtype = np.dtype("bfloat16")
    if math.prod(checked_shape(shape)) * dtype.itemsize > archive.sizes[name]:
        raise Damage(f'claims a size for "{name}" that it does not hold')

    def read() -> NDArray[Any]:
        with archive.open(name) as file:
            _header(file)
            array = fill(file, shape[::-1], dtype).T if fortran else fill(file, shape, dtype)
        return np.asarray(array, dtype.newbyteorder("=") if not dtype.isnative else None, "C")

    return Stored(shape, dtype, read)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    numpy: Any = npy  # typed in part only
    first = numpy.read_magic(file) == (1, 0)
    return (numpy.read_array_header_1_0 if first else numpy.read_array_header_2_0)(file)
