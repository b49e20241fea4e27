"""Conversions between NumPy's arrays and MXNet's."""

from itertools import chain
from typing import TypeAlias

import mxnet as mx
import numpy as np
from mxnet import gluon, nd
from numpy.typing import NDArray

from unifreeze import DataError
from unifreeze.backend import Batch, map_leaves
from unifreeze_mxnet._family import parameters_in, unbridged_parameters

# Gluon runs the same code on arrays and, to record a graph, on symbols.
Operand: TypeAlias = nd.NDArray | mx.sym.Symbol


class InputCaster:
    """Brings batches to a model's device. Like Gluon itself, it holds indices as floats."""

    def __init__(self, block: gluon.Block) -> None:
        parameters = chain(unbridged_parameters(block), parameters_in(block))
        ready = (p for p in parameters if p._data is not None or p._deferred_init)
        like = next((p for p in ready if np.dtype(p.dtype).kind == "f"), None)
        self.context = mx.current_context() if like is None else like.list_ctx()[0]
        self._dtype = np.dtype("float32" if like is None else like.dtype)

    def convert(self, leaf: object, exact: bool = False) -> object:
        """An array on the model's device, and anything else as it is.

        Floats take the model's type, or with `exact` at least float32.
        """
        if isinstance(leaf, nd.NDArray):
            return leaf.as_in_context(self.context)
        if not hasattr(leaf, "__array__"):
            return leaf
        array = np.atleast_1d(np.asarray(leaf))  # to MXNet, no axes means an unknown shape
        if array.dtype.kind == "c":
            raise DataError(
                "The data is complex, and MXNet has no such type. Pass its real and imaginary "
                "parts as features, as with np.concatenate([x.real, x.imag], -1)."
            )
        # Half precision can hold neither large indices nor targets.
        rounds = array.dtype.kind == "f" and not exact
        dtype = self._dtype if rounds else np.promote_types(self._dtype, "float32")
        return nd.array(array, self.context, dtype)

    def target(self, target: object) -> object:
        return map_leaves(lambda leaf: self.convert(leaf, exact=True), target)

    def __call__(self, batch: Batch) -> Batch:
        inputs, named = map_leaves(self.convert, (batch.inputs, batch.named))
        named = dict(named)
        if "labels" in named:
            named["labels"] = self.target(batch.named["labels"])
        return Batch(inputs, named, self.target(batch.target))


class Scalar:
    """A loss that the engine may still be computing. `float` waits for it."""

    def __init__(self, array: nd.NDArray) -> None:
        self.array = array

    def __float__(self) -> float:
        return float(self.array.asscalar())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))


def host_view(target: object) -> NDArray[np.generic] | nd.NDArray:
    """A target as NumPy, unless reading it would stall a device."""
    if isinstance(target, nd.NDArray):
        return target.asnumpy() if target.context.device_type != "gpu" else target
    return np.asarray(target)
