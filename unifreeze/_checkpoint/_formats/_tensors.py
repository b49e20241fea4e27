"""The tensors in a pickle of torch's, as arrays that are still on the disk."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._formats._pickles import Known, Name, call, text_keys
from unifreeze._checkpoint._formats._safetensors import DTYPES
from unifreeze._checkpoint._formats._stored import (
    CorruptFile,
    Stored,
    UnsupportedFile,
    checked_shape,
)
from unifreeze._dtypes import numpy_type

_MAX_EXPANDED = 2**20  # elements of a tensor that repeats its data, as `expand` makes
_MAX_SPARSE = 2**28  # elements of a sparse tensor, once it is dense
_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
    **{"QInt8": "int8", "QInt32": "int32"},
    **dict.fromkeys(("QUInt8", "QUInt4x2", "QUInt2x4"), "uint8"),
}
_TYPES = {f"{m}.{name}Storage": x for name, x in _STORAGES.items() for m in ("torch", "torch.cuda")}
_TYPES |= {f"torch.{name}": name for name in DTYPES.values()}
_TYPES["torch.storage.UntypedStorage"] = "uint8"


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: np.dtype[np.generic]
    bytes: int


class Tensors:
    """The storages that a pickle names, and stand-ins that turn its tensors into `Stored`.

    Args:
        reader: Gives a storage's bytes from its key, a start and a count.
        seekable: Whether reading a part of a storage costs no more than that part.
        swapped: Whether the bytes are big-endian.
    """

    def __init__(
        self,
        reader: Callable[[str, int, int], NDArray[np.generic]],
        seekable: Callable[[str], bool] = lambda key: True,
        swapped: bool = False,
    ) -> None:
        self.storages: dict[str, Storage] = {}
        self._reader = reader
        self._seekable = seekable
        self._swapped = swapped
        self._whole = lru_cache(4)(lambda key, size: reader(key, 0, size))

    def stand_ins(self) -> Known:
        """For each function by which torch rebuilds a tensor, ours with the same arguments."""
        rebuilt: Known = {
            "tensor": self._tensor,
            # The fifth and sixth arguments are for autograd. Version 2 has its storage's type.
            "tensor_v2": lambda *given: self._tensor(*given[:4], *(None, *given[6:7])),
            "tensor_v3": lambda *given: self._tensor(*given[:4], *given[6:]),
            "sparse_tensor": _sparse,
            **dict.fromkeys(
                ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor"), _first
            ),
            "qtensor": lambda storage, offset, shape, *_: _unread("a quantised tensor", shape),
            "meta_tensor_no_storage": lambda kind, shape, *_: _unread("a tensor of no data", shape),
            "wrapper_subclass": lambda cls, kind, shape, *_: _unread(f"a {cls.name:.80}", shape),
            "nested_tensor": lambda *_: _unread("a nested tensor", ()),
        }
        plain = {f"torch._utils._rebuild_{name}": make for name, make in rebuilt.items()}
        return plain | {
            # A tensor with attributes, such as a Buffer, or of a subclass.
            "torch._tensor._rebuild_from_type_v2": lambda make, _, given, *__: call(
                plain, make, given
            ),
            **dict.fromkeys(("torch.nn.parameter.Parameter", "torch.Size"), _first),
            "torch.serialization._get_layout": _first,
            "collections.OrderedDict": text_keys,
            "collections.defaultdict": lambda *_: {},
        }

    def storage(self, reference: Sequence[Any]) -> object:
        """Resolves a persistent id of the pickle, which names a storage."""
        if reference[0] == "module":  # a pickled model's class, with its source
            return reference[1]
        tag, kind, key, _, count, *view = reference
        if tag != "storage" or type(key) is not str or type(count) is not int or any(view):
            raise CorruptFile("names its data in a way that torch.save does not")
        dtype = numpy_type(_TYPES[kind.name])
        return self.storages.setdefault(key, Storage(key, dtype, max(count, 0) * dtype.itemsize))

    def _tensor(
        self,
        storage: Storage,
        offset: int,
        sizes: object,
        steps: object,
        kind: Name | None = None,
        flags: Mapping[str, bool] | None = None,
    ) -> Stored:
        if kind is not None and kind.name not in _TYPES:
            return _unread(f"a tensor of {kind.name:.80}", sizes)
        dtype = storage.dtype if kind is None else numpy_type(_TYPES[kind.name])
        shape = checked_shape(sizes)
        strides = checked_shape(steps)
        count = math.prod(shape)
        # The elements of the storage from the tensor's first to its last.
        span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        inside = type(offset) is int and 0 <= offset <= storage.bytes // dtype.itemsize - span
        if count and (not inside or count > max(span, _MAX_EXPANDED)):
            raise CorruptFile("claims a size for a tensor that its data does not have")

        def read() -> NDArray[np.generic]:
            if not count:
                return np.empty(shape, dtype)
            start = offset * dtype.itemsize
            size = span * dtype.itemsize
            # Columns of one matrix each span all of it, so it is read once for them.
            shared = size < storage.bytes and (span > 2 * count or not self._seekable(storage.key))
            if shared:
                data = self._whole(storage.key, storage.bytes)[start : start + size]
            else:
                data = self._reader(storage.key, start, size)
            view: Any = np.ndarray(shape, dtype, data, 0, [n * dtype.itemsize for n in strides])
            array = np.array(view, order="C") if shared else np.asarray(view, order="C")
            if self._swapped:
                array = array.byteswap()
            if flags and flags.get("conj"):
                array = array.conj()
            if flags and flags.get("neg"):
                array = -array
            return np.asarray(array)

        return Stored(shape, dtype, read)


def _first(given: object = None, *_: object) -> object:
    return given


def _unread(what: str, shape: object) -> Stored:
    """A tensor that cannot be read. The file opens, and is refused only if this one is wanted."""

    def read() -> NoReturn:
        raise UnsupportedFile(f"holds {what} among its weights", "Save it as a plain tensor.")

    return Stored(checked_shape(shape), np.dtype(np.float32), read)


def _sparse(layout: str, parts: Sequence[Any]) -> Stored:
    """A sparse tensor that is read as dense. Its parts are indices, then values, then the shape."""
    at = 1 if layout == "torch.sparse_coo" else 2  # of the values
    shape = checked_shape(parts[at + 1])
    compressed = layout in ("torch.sparse_csr", "torch.sparse_csc") and len(shape) == 2
    if not (compressed or layout == "torch.sparse_coo") or math.prod(shape) > _MAX_SPARSE:
        return _unread("a sparse tensor in blocks or of great size", shape)
    return Stored(shape, parts[at].dtype, partial(_dense, layout, parts, shape))


def _dense(layout: str, parts: Sequence[Stored], shape: tuple[int, ...]) -> NDArray[np.generic]:
    if layout == "torch.sparse_coo":
        indices, values = (part.read() for part in parts[:2])
        places = tuple(indices)
    else:
        starts, others, values = (part.read() for part in parts[:3])
        own = np.searchsorted(starts, np.arange(len(others)), "right") - 1
        places = (own, others) if layout == "torch.sparse_csr" else (others, own)
    array = np.zeros(shape, values.dtype)
    np.add.at(array, places, values)
    return array
