"""The checksums of our files: one of all that the header says, and one of the arrays' bytes."""

import json
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import xxhash
from numpy.typing import NDArray

from unifreeze._checkpoint._formats._stored import CorruptFile, Stored
from unifreeze._checkpoint._manifest import MANIFEST_KEY

_KEY = "unifreeze_checksum"
Array = NDArray[np.generic]


class Altered(CorruptFile):
    fix = (
        "Restore it from a copy, or save it again. If you edited it on purpose, remove "
        f'"{_KEY}" from its metadata.'
    )


def with_checksums(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> dict[str, str]:
    """The metadata, with the checksums of itself and of these arrays added."""
    header = _of_header(arrays, metadata)
    data = _of_data(arrays, arrays.__getitem__)
    return {**metadata, _KEY: f"{header} {data}"}


def check_header(arrays: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    """Refuses a header that differs from its checksum, if it has one. Reads no array."""
    if _KEY in metadata and metadata[_KEY].partition(" ")[0] != _of_header(arrays, metadata):
        raise Altered("is damaged: its header does not match its checksum")


def check_data(arrays: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    """Refuses arrays that differ from their checksum, if they have one. Reads one at a time."""
    if _KEY not in metadata:
        return
    if metadata[_KEY].partition(" ")[2] != _of_data(arrays, lambda name: arrays[name].read()):
        raise Altered("is damaged: its arrays do not match its checksum")


def _of_header(arrays: Mapping[str, Array | Stored], metadata: Mapping[str, str]) -> str:
    layouts = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    return xxhash.xxh3_64_hexdigest(json.dumps([metadata.get(MANIFEST_KEY), layouts]).encode())


def _of_data(names: Iterable[str], read: Callable[[str], Array]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(names):
        digest.update(np.ascontiguousarray(read(name)).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
