"""A file of weights in any format, read one array at a time."""

import json
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._checksums import check_data, check_header
from unifreeze._checkpoint._formats import _params
from unifreeze._checkpoint._formats._npz import read_npz
from unifreeze._checkpoint._formats._safetensors import read_safetensors
from unifreeze._checkpoint._formats._stored import (
    Archive,
    CorruptFile,
    Disk,
    Stored,
    UnsupportedFile,
    require_header,
)
from unifreeze._checkpoint._formats._torch import read_torch_archive, read_torch_legacy
from unifreeze._checkpoint._manifest import TRAINING_PREFIX, read_manifest, require_version
from unifreeze._errors import CheckpointError, UnifreezeError

T = TypeVar("T")

ADAPTER_CONFIG = "adapter_config.json"
# How parsers fail on bytes that are not what the format says.
_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, EOFError),
    *(SyntaxError, tokenize.TokenError, struct.error, zipfile.BadZipFile, zlib.error),
)


class Weights:
    """The arrays of a file, or of the shards that an index lists. The content says the format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with faults_of(path):
            arrays, metadata = _open(path)
            check_header(arrays, metadata)
            # The data is checked whole before the first array is given out.
            self._check_once = cache(partial(check_data, arrays, metadata))
            self.arrays = {n: a for n, a in arrays.items() if not n.startswith(TRAINING_PREFIX)}
            self.optimizer = {name: arrays[name] for name in arrays.keys() - self.arrays.keys()}
            self.architecture = metadata.get("architecture") or metadata.get("arch")
            self.manifest = read_manifest(metadata, self.shapes, path)
            if not self.arrays and self.manifest is None:
                raise UnsupportedFile(
                    "holds no named arrays", "Save a state dict, or arrays by name."
                )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}

    def read(self, name: str) -> NDArray[np.generic]:
        stored = self.arrays.get(name) or self.optimizer[name]
        with faults_of(self.path):
            self._check_once()
            return stored.read()

    def section(self, name: str, newest: int, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """A section of the manifest, of a version up to `newest`. None if the file has none."""
        if self.manifest is None or name not in self.manifest.extra:
            return None
        with faults_of(self.path):
            require_version(self.manifest.extra[name], newest, name)
            return parse(self.manifest.extra[name])

    def equal(self, first: str, second: str) -> bool:
        """Whether two arrays hold the same numbers."""
        return np.array_equal(self.read(first), self.read(second))


@contextmanager
def faults_of(path: Path, fault: type[UnifreezeError] = CheckpointError) -> Iterator[None]:
    """Turns whatever is wrong with a file into an error that names it."""
    try:
        yield
    except CorruptFile as error:
        raise fault(f'"{path}" {error}. {error.fix}') from None
    except OSError as error:
        cause = error.strerror or error
        raise fault(f'Cannot read "{path}": {cause}. Check the file.') from None
    except RecursionError:
        raise fault(f'"{path}" nests too deeply. {CorruptFile.fix}') from None
    except _MALFORMED as error:
        cause = f"{type(error).__name__}: {error!s:.120}"
        raise fault(f'"{path}" is damaged ({cause}). {CorruptFile.fix}') from None


def adapter_error(source: str) -> CheckpointError:
    return CheckpointError(
        f'"{source}" is a PEFT adapter, not a model. Load the base that its {ADAPTER_CONFIG} '
        "names, then call uf.recipes.load_adapter(block, source)."
    )


def _open(path: Path, shard: bool = False) -> tuple[dict[str, Stored], dict[str, str]]:
    """Tells a file's format by its first bytes, and gives its arrays and its metadata."""
    disk = Disk(path)
    if not disk.size:
        raise CorruptFile("is empty")
    head = disk.bytes_at(0, min(disk.size, 64))
    if path.name.endswith(".index.json") and not shard:
        return _open_shards(disk, path.parent), {}
    if head.startswith(b"PK\x03\x04"):
        archive = Archive(disk)
        pickles = (name for name in archive.sizes if name.split("/")[1:] == ["data.pkl"])
        name = next(pickles, None)
        if name is not None:
            return read_torch_archive(archive, name)
        arrays = read_npz(archive, archive.sizes)
        return {n: array for n, array in arrays.items() if array.dtype.kind not in "SUMm"}, {}
    is_pickle = head[0] == 0x80 and head[1:2] in b"\x02\x03\x04\x05"
    # A safetensors file starts with a length, which may look like the start of any other format.
    if head[8:9] == b"{" and not (is_pickle and any(head[4:8])):
        return read_safetensors(disk)
    if head.startswith(_params.MAGIC):
        return _params.read_params(disk), {}
    if is_pickle:
        return read_torch_legacy(disk)
    if head.startswith(b"version https://git-lfs"):
        raise UnsupportedFile("is a Git LFS pointer, not the weights", "Run `git lfs pull`.")
    if disk.size <= 8:
        raise CorruptFile(f"is truncated: it has only {disk.size} bytes")
    raise UnsupportedFile(
        f"is in no format of weights that unifreeze knows (it starts with {head[:12]!r})",
        "Give a .safetensors, .pt, .pth, .bin, .npz or .params file.",
    )


def _open_shards(index: Disk, folder: Path) -> dict[str, Stored]:
    homes = _weight_map(index)
    shards = {}
    for name in dict.fromkeys(homes.values()):
        with faults_of(folder / name):
            shards[name] = _open(folder / name, shard=True)[0]
    if absent := [array for array, name in homes.items() if array not in shards[name]]:
        raise CorruptFile(f'lists "{absent[0]}" in "{homes[absent[0]]}", which lacks it')
    return {array: shards[name][array] for array, name in homes.items()}


def shard_names(index: Path) -> list[str]:
    with faults_of(index):
        return list(dict.fromkeys(_weight_map(Disk(index)).values()))


def _weight_map(index: Disk) -> dict[str, str]:
    require_header(index.size)
    homes = dict(json.loads(index.bytes_at(0, index.size))["weight_map"])
    if outside := [name for name in homes.values() if Path(name).name != name]:
        raise CorruptFile(f'lists the shard "{outside[0]}", which is outside its folder')
    return homes
