"""What `torch.save` writes, as a zip archive or in the older format, read without torch."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._formats._pickles import Known, text_keys, unpickle
from unifreeze._checkpoint._formats._safetensors import DTYPES
from unifreeze._checkpoint._formats._stored import (
    MAX_ARRAYS,
    MAX_HEADER,
    Archive,
    CorruptFile,
    Disk,
    Stored,
    UnsupportedFile,
    checked_shape,
    fill,
    require_count,
    require_header,
)

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_NESTING = 32
_MAX_EXPANDED = 2**20  # elements of a tensor that repeats its data, as `expand` makes
# Where training scripts put the weights, the likeliest first.
_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_TYPES = {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()}
_TYPES |= {f"torch.{name}": name for name in DTYPES.values()}
_TYPES["torch.storage.UntypedStorage"] = "uint8"
# What training scripts save beside the weights. Each reads as None.
_PASSED_OVER = (
    *("torch.Size", "torch.device", "torch.torch_version.TorchVersion", "argparse.Namespace"),
    *("numpy.dtype", "numpy.ndarray", "_codecs.encode", "pathlib.PosixPath"),
    *("pathlib.WindowsPath", "pathlib._local.PosixPath", "datetime.datetime"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *(f"{m}.{f}" for m in ("builtins", "__builtin__") for f in ("set", "dict", "list", "bytes")),
    *_TYPES,
)

# Gives a flat array from a storage's key, a start in bytes, a count and a type.
Reader = Callable[[str, int, int, np.dtype[Any]], NDArray[Any]]


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype[Any]
    bytes: int


class _Contents:
    """The storages that a pickle names, and stand-ins that turn its tensors into `Stored`."""

    def __init__(self, reader: Reader) -> None:
        self.storages: dict[str, _Storage] = {}
        self._reader = reader

    def unpickle(self, file: io.BytesIO) -> Any:
        known: Known = {
            **dict.fromkeys(_PASSED_OVER, lambda *_: None),
            "collections.OrderedDict": text_keys,
            "collections.Counter": lambda *_: {},
            "collections.defaultdict": lambda *_: {},
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": lambda *given: self._tensor(*given[:4]),
            "torch._utils._rebuild_tensor_v3": lambda *given: self._tensor(*given[:4], *given[6:7]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        }
        return unpickle(file, known, self._storage)

    def _storage(self, reference: Any) -> _Storage:
        tag, kind, key, _, count, *view = reference
        if tag != "storage" or type(key) is not str or type(count) is not int or any(view):
            raise CorruptFile("names its data in a way that torch.save does not")
        dtype = np.dtype(_TYPES[kind.name])
        return self.storages.setdefault(key, _Storage(key, dtype, max(count, 0) * dtype.itemsize))

    def _tensor(
        self, storage: _Storage, offset: Any, sizes: Any, steps: Any, kind: Any = None
    ) -> Stored:
        dtype = storage.dtype if kind is None else np.dtype(_TYPES[kind.name])
        shape, strides = checked_shape(sizes), checked_shape(steps)
        count = math.prod(shape)
        span = count and 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        inside = type(offset) is int and 0 <= offset <= storage.bytes // dtype.itemsize - span
        if count and (not inside or count > max(span, _MAX_EXPANDED)):
            raise CorruptFile("claims a size for a tensor that its data does not have")

        def read() -> NDArray[Any]:
            if not count:
                return np.empty(shape, dtype)
            flat = self._reader(storage.key, offset * dtype.itemsize, span, dtype)
            steps = [step * dtype.itemsize for step in strides]
            view: NDArray[Any] = np.ndarray(shape, dtype, flat.view(np.uint8), 0, steps)
            return np.asarray(view, order="C")

        return Stored(shape, dtype, read)


def read_torch_archive(
    archive: Archive, pickle_name: str
) -> tuple[dict[str, Stored], dict[str, str]]:
    folder = pickle_name.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.sizes:
        raise UnsupportedFile(
            "is a TorchScript program, not weights", "Save its state_dict() instead."
        )
    if f"{folder}byteorder" in archive.sizes:
        with archive.open(f"{folder}byteorder") as file:
            if file.read(3) == b"big":
                raise UnsupportedFile(
                    "was saved on a big-endian machine", "Convert it to safetensors."
                )

    def reader(key: str, start: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        with archive.open(f"{folder}data/{key}") as file:
            file.seek(start)
            return fill(file, (count,), dtype)

    contents = _Contents(reader)
    require_header(archive.sizes[pickle_name])
    with archive.open(pickle_name) as file:
        saved = contents.unpickle(io.BytesIO(file.read(MAX_HEADER)))
    for key, storage in contents.storages.items():
        if storage.bytes > archive.sizes.get(f"{folder}data/{key}", 0):
            raise CorruptFile("claims a size for a tensor that its data does not have")
    return _weights_in(saved), _metadata_in(saved)


def read_torch_legacy(disk: Disk) -> tuple[dict[str, Stored], dict[str, str]]:
    starts: dict[str, int] = {}
    contents = _Contents(
        lambda key, start, count, dtype: disk.array_at(starts[key] + start, (count,), dtype).read()
    )
    head = io.BytesIO(disk.bytes_at(0, min(disk.size, MAX_HEADER)))
    try:
        if contents.unpickle(head) != _LEGACY_MAGIC:
            raise UnsupportedFile(
                "is a pickle that torch.save did not write", "Save it as .npz instead."
            )
        _, _, saved, keys = (contents.unpickle(head) for _ in range(4))
    except ValueError:
        if head.tell() < disk.size:
            raise
        raise CorruptFile("is truncated: its pickle ends early") from None
    at = head.tell()
    for key in keys:
        if type(key) is not str:
            raise CorruptFile("names its data in a way that torch.save does not")
        starts[key] = at + 8  # after the count of its elements
        at = starts[key] + contents.storages[key].bytes
    disk.require(at)
    if starts.keys() != contents.storages.keys():
        raise CorruptFile("lacks the data of a tensor")
    return _weights_in(saved), _metadata_in(saved)


def _metadata_in(saved: Any) -> dict[str, str]:
    """The training scripts of timm and torchvision name the model beside its weights."""
    name = saved.get("arch") if isinstance(saved, dict) else None
    return {"arch": name} if isinstance(name, str) else {}


def _weights_in(saved: Any) -> dict[str, Stored]:
    """The tensors of the state dict in whatever was saved, by their dotted names."""
    for _ in range(_MAX_NESTING):
        inner = [saved[key] for key in _NESTS if key in saved] if isinstance(saved, dict) else []
        if not (nests := [nest for nest in inner if isinstance(nest, dict) and nest]):
            break
        saved = nests[0]
    found: dict[str, Stored] = {}
    level, seen = [("", saved)] if isinstance(saved, dict) else [], 0
    for _ in range(_MAX_NESTING):
        items = []
        for prefix, nest in level:
            if (seen := seen + sum(len(prefix) + len(key) + 64 for key in nest)) > MAX_HEADER:
                raise CorruptFile(f"holds more names than the limit of {MAX_ARRAYS:,} arrays needs")
            items += [(prefix + key, value) for key, value in nest.items()]
        found |= {name: value for name, value in items if isinstance(value, Stored)}
        level = [(f"{name}.", value) for name, value in items if isinstance(value, dict)]
    if level:
        raise CorruptFile(f"nests deeper than the limit of {_MAX_NESTING} levels")
    require_count(len(found))
    return found
