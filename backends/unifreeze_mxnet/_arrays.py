"""Between NumPy arrays and NDArrays."""

from itertools import chain
from typing import Any

import mxnet as mx
import numpy as np

from unifreeze import DataError
from unifreeze.backend import Batch, map_leaves
from unifreeze_mxnet._family import parameters_in, unbridged_parameters


class InputCaster:
    """Brings batches to a model's device. Like Gluon itself, it holds indices as floats."""

    def __init__(self, block: Any) -> None:
        parameters = chain(unbridged_parameters(block), parameters_in(block))
        ready = (p for p in parameters if p._data is not None or p._deferred_init)
        like = next((p for p in ready if np.dtype(p.dtype).kind == "f"), None)
        self.context = mx.current_context() if like is None else like.list_ctx()[0]
        self._dtype = np.dtype("float32" if like is None else like.dtype)

    def convert(self, leaf: Any, exact: bool = False) -> Any:
        if isinstance(leaf, mx.nd.NDArray):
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
        return mx.nd.array(array, self.context, dtype)

    def target(self, target: Any) -> Any:
        return map_leaves(lambda leaf: self.convert(leaf, True), target)

    def __call__(self, batch: Batch) -> Batch:
        inputs, named = map_leaves(self.convert, (batch.inputs, batch.named))
        labels = {name: self.target(batch.named[name]) for name in named.keys() & {"labels"}}
        return Batch(inputs, {**named, **labels}, self.target(batch.target))


class Scalar:
    """A loss that the engine may still be computing. `float` waits for it."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __float__(self) -> float:
        return float(self._array.asscalar())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))


def host_view(target: Any) -> Any:
    """A target as NumPy, unless reading it would stall a device."""
    if isinstance(target, mx.nd.NDArray):
        return target.asnumpy() if target.context.device_type != "gpu" else target
    return np.asarray(target)
