"""An NDArray or a symbol, as a `Module`'s code sees it: with NumPy's operators, slices and shape.

MXNet has no arrays without axes, so a scalar is one element with a flag. Like Gluon itself, this
holds indices and truth values as floats.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import mxnet as mx
import numpy as np

from unifreeze import EngineError, ops
from unifreeze.backend import Array

SCALAR = "_unifreeze_scalar"  # marks a parameter that stands for a scalar

Native: TypeAlias = mx.nd.NDArray | mx.sym.Symbol
A = TypeVar("A", bound=Array)
_Operator = Callable[["_Arithmetic", object], "Tensor"]


class _Inputs(threading.local):
    arrays: Mapping[str, mx.nd.NDArray] = {}


_inputs = _Inputs()


@contextmanager
def knowing(arrays: Mapping[str, mx.nd.NDArray]) -> Iterator[None]:
    """Gives a trace's inputs by name, so that each symbol's shape and type can be inferred."""
    before = _inputs.arrays
    _inputs.arrays = arrays
    try:
        yield
    finally:
        _inputs.arrays = before


def in_our_trace() -> bool:
    """Whether a `Trainer` traces, which it does for each mode. Gluon keeps one graph for both."""
    return bool(_inputs.arrays)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, mx.nd.NDArray | mx.sym.Symbol | Tensor)


def _operator(name: str) -> _Operator:
    return lambda self, other: getattr(ops, name)(self, other)


def _reflected(name: str) -> _Operator:
    return lambda self, other: getattr(ops, name)(other, self)


def _logical(name: str) -> _Operator:
    def operator(self: "_Arithmetic", other: object) -> "Tensor":
        if type(other) is int:
            raise EngineError("MXNet cannot compute with the bits of a number. Use % and //.")
        return getattr(ops, name)(self, other)

    return operator


class _Arithmetic:
    __slots__ = ()

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")

    def __neg__(self: A) -> A:
        return ops.negative(self)

    def __abs__(self: A) -> A:
        return ops.abs(self)


class Tensor(_Arithmetic):
    __array_ufunc__ = None  # so that NumPy leaves a mixed operation to us

    def __init__(self, raw: Native, scalar: bool = False) -> None:
        self.raw = raw
        self.scalar = scalar
        self.F = mx.nd if isinstance(raw, mx.nd.NDArray) else mx.sym
        self._shape: tuple[int, ...] | None = () if scalar else None

    @staticmethod
    def of(array: "Native | Tensor") -> "Tensor":
        if isinstance(array, Tensor):
            return array
        whole = isinstance(array, mx.nd.NDArray) and np.dtype(array.dtype).kind != "f"
        return Tensor(array.astype("float32") if whole else array, isinstance(array, BareScalar))

    def bare(self) -> Native:
        """The engine's own array, from which `of` tells again whether it is a scalar."""
        if self.F is mx.sym or self.scalar == isinstance(self.raw, BareScalar):
            return self.raw
        fresh = mx.nd.identity(self.raw)
        fresh.__class__ = BareScalar if self.scalar else mx.nd.NDArray
        return fresh

    @property
    def shape(self) -> tuple[int, ...]:
        if self._shape is None:
            self._shape = self.raw.shape if self.F is mx.nd else _inferred(self.raw)
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        if self.F is mx.nd:
            return np.dtype(self.raw.dtype)
        inputs = _read_by(self.raw).items()
        types = {name: np.float16 if x.dtype == np.float16 else np.float32 for name, x in inputs}
        return np.dtype(self.raw.infer_type_partial(**types)[1][0] or "float32")

    @property
    def T(self) -> "Tensor":
        return ops.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> "Tensor":
        return ops.matrix_transpose(self)

    def reshape(self, *sizes: Any) -> "Tensor":
        return ops.reshape(self, sizes[0] if isinstance(sizes[0], tuple) else sizes)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[at] for at in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.raw.asscalar())  # a symbol has no value, and its step then runs eagerly

    def __getitem__(self, key: object) -> "Tensor":
        parts: list[Any] = list(key) if isinstance(key, tuple) else [key]
        if not all(p is ... or isinstance(p, int | np.integer | slice | None) for p in parts):
            raise EngineError("A Module cannot index by arrays on every engine. Use uf.ops.take.")
        result = self
        axis = 0
        for part in parts:
            if part is ...:
                axis += self.ndim - sum(p is not None and p is not ... for p in parts)
            elif part is None:
                result = ops.expand_dims(result, axis)
                axis += 1
            elif isinstance(part, slice):
                result = result._sliced(axis, part)
                axis += 1
            else:
                picked = self.F.slice_axis(result.raw, axis=axis, begin=part, end=part + 1 or None)
                result = ops.squeeze(Tensor(picked), axis)
        return result

    def _sliced(self, axis: int, part: slice) -> "Tensor":
        if part == slice(None):
            return self
        rows = range(self.shape[axis])[part]
        if not rows:
            raise EngineError("MXNet has no empty arrays, and this slice is empty.")
        if rows.step == 1:
            return Tensor(self.F.slice_axis(self.raw, axis=axis, begin=rows.start, end=rows.stop))
        return ops.take(self, ops.arange(len(rows), like=self) * rows.step + rows.start, axis=axis)

    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _logical("logical_and"), _logical("logical_and")
    __or__, __ror__ = _logical("logical_or"), _logical("logical_or")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __pos__(self) -> "Tensor":
        return self

    def __invert__(self) -> "Tensor":
        return ops.logical_not(self)


class BareScalar(_Arithmetic, mx.nd.NDArray):
    """What `uf.ops` gives outside a `Module`, as in a loss, for a result without axes."""

    __slots__ = ()


def _read_by(symbol: mx.sym.Symbol) -> dict[str, mx.nd.NDArray]:
    return {name: _inputs.arrays[name] for name in symbol.list_inputs() if name in _inputs.arrays}


def _inferred(symbol: mx.sym.Symbol) -> tuple[int, ...]:
    known = {name: tuple(array.shape) for name, array in _read_by(symbol).items()}
    shape = (symbol.infer_shape_partial(**known)[1] or [None])[0]
    if not shape or 0 in shape:
        raise EngineError(
            "This Module needs an array's shape, and the hybridized block around it traces without "
            "any. Call hybridize(False) on that block, or train it with uf.Trainer."
        )
    return tuple(shape)
