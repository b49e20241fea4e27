"""Safetensors files. The library's own reader maps the file and cannot name what is wrong."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from unifreeze._checkpoint._formats._stored import (
    CorruptFile,
    Disk,
    Stored,
    UnsupportedFile,
    checked_shape,
    require_count,
    require_header,
)
from unifreeze._dtypes import numpy_type
from unifreeze._errors import CheckpointError

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_safetensors(disk: Disk) -> tuple[dict[str, Stored], dict[str, str]]:
    """Reads the header, and gives the arrays, still on the disk, and the metadata."""
    length = int.from_bytes(disk.bytes_at(0, 8), "little")
    require_header(length)
    header = json.loads(disk.bytes_at(8, length))
    metadata = dict(header.pop("__metadata__", None) or {})
    require_count(len(header))
    arrays = {}
    reached = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in DTYPES:
            raise UnsupportedFile(
                f'holds "{name}" in the type {entry["dtype"]}', "Save it as floats."
            )
        shape = checked_shape(entry["shape"])
        dtype = numpy_type(DTYPES[entry["dtype"]])
        end = reached + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [reached, end]:
            raise CorruptFile(
                f'claims a size for "{name}" that its place in the file does not have'
            )
        arrays[name] = disk.array_at(8 + length + reached, shape, dtype)
        reached = end
    return arrays, metadata


def write_safetensors(
    path: Path, arrays: Mapping[str, NDArray[np.generic]], metadata: dict[str, str]
) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({n: np.asarray(a, order="C") for n, a in arrays.items()}, str(path), metadata)
    except SafetensorError as error:
        if "is not covered" not in str(error):
            raise
        raise CheckpointError(
            f"The installed safetensors is too old for this model: {error}. "
            'Run: pip install "safetensors>=0.8"'
        ) from None
    path.chmod(mode)  # the library may make the file private, whatever the umask
