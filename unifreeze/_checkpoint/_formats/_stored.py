"""Arrays that are still on the disk, and the limits on what a file may claim."""

import math
import os
import struct
import weakref
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

MAX_HEADER = 32 * 2**20  # bytes of JSON or pickle
MAX_ARRAYS = 100_000
MAX_AXES = 16
_MAX_AXIS = 2**31
_MAX_DEFLATION = 1100  # the deflate algorithm cannot do better than 1032 to 1
_CHUNK = 2**20
BYTE = np.dtype(np.uint8)


class CorruptFile(Exception):
    """Why a file cannot be read, as the end of a sentence that starts with its name."""

    fix = "Download or save it again."


class UnsupportedFile(CorruptFile):
    """A file that may be whole, and that this library does not read."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


@dataclass(frozen=True)
class Stored:
    """An array whose extent has been checked against its file, and that has not been read."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    read: Callable[[], NDArray[np.generic]]


class Disk:
    """An open file. It is read, not mapped, since mapped pages would double a load's memory."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        self.size = os.fstat(self.file.fileno()).st_size
        weakref.finalize(self, self.file.close)

    def require(self, end: int) -> None:
        if end > self.size:
            raise CorruptFile(
                f"is truncated: it has {self.size:,} bytes and claims at least {end:,}"
            )

    def bytes_at(self, start: int, count: int) -> bytes:
        self.require(start + count)
        self.file.seek(start)
        return self.file.read(count)

    def array_at(self, start: int, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Stored:
        self.require(start + math.prod(shape) * dtype.itemsize)

        def read() -> NDArray[np.generic]:
            self.file.seek(start)
            return fill(self.file, shape, dtype)

        return Stored(shape, dtype, read)


class Archive:
    """A zip file whose members claim no more than they can hold."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk  # keeps the file open
        try:
            self._zip = zipfile.ZipFile(disk.file)
        except zipfile.BadZipFile:
            raise CorruptFile("is a truncated or damaged zip archive") from None
        members = self._zip.infolist()
        self.sizes = {member.filename: member.file_size for member in members}
        require_count(len(members))
        disk.require(sum(member.compress_size for member in members))
        most = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_DEFLATION}
        for member in members:
            if member.file_size > member.compress_size * most.get(member.compress_type, 0):
                raise CorruptFile(f'claims an absurd size or compression for "{member.filename}"')
            if not member.CRC:  # torch can be told to write none, and zipfile then checks none
                del member.CRC
        self._checked: set[str] = set()

    def open(self, name: str) -> IO[bytes]:
        return self._zip.open(name)

    def is_seekable(self, name: str) -> bool:
        return self._zip.getinfo(name).compress_type == zipfile.ZIP_STORED

    def part(self, name: str, start: int, count: int) -> NDArray[np.generic]:
        """Some bytes of a member. zipfile would read all before them again for each part."""
        if not start and count == self.sizes[name]:
            with self.open(name) as file:
                return fill(file, (count,), BYTE)
        if name not in self._checked:  # zipfile checks the CRC once a member is read to its end
            with self.open(name) as file:
                while file.read(_CHUNK):
                    pass
            self._checked.add(name)
        header = self._zip.getinfo(name).header_offset
        # The data follows a header of 30 bytes, which ends with the lengths of two more fields.
        fields = sum(struct.unpack("<HH", self._disk.bytes_at(header + 26, 4)))
        return self._disk.array_at(header + 30 + fields + start, (count,), BYTE).read()


def fill(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[np.generic]
) -> NDArray[np.generic]:
    """An array from a file's next bytes, with no second copy of them in memory."""
    array = np.empty(shape, dtype)
    target = array.reshape(-1).view(np.uint8).data
    for at in range(0, len(target), _CHUNK):
        part = target[at : at + _CHUNK]
        data = file.read(len(part))
        if len(data) < len(part):
            raise CorruptFile("is truncated: an array ends early")
        part[:] = data
    return array


def checked_shape(sizes: object) -> tuple[int, ...]:
    if (
        isinstance(sizes, Sequence)
        and len(sizes) <= MAX_AXES
        and all(type(size) is int and 0 <= size < _MAX_AXIS for size in sizes)
    ):
        return tuple(sizes)
    raise CorruptFile(f"claims an absurd shape (the limit is {MAX_AXES} axes, each below 2**31)")


def require_count(count: int) -> None:
    if count > MAX_ARRAYS:
        raise CorruptFile(f"claims {count:,} arrays, over the limit of {MAX_ARRAYS:,}")


def require_header(size: int) -> None:
    if size > MAX_HEADER:
        raise CorruptFile(f"claims a header of {size:,} bytes, over the limit of {MAX_HEADER:,}")
