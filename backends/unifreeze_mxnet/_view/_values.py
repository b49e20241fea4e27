"""Gluon parameters as values."""

from collections.abc import Callable, Hashable
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from unifreeze.backend import Nature, Resolved, Value
from unifreeze_mxnet._family import retrace
from unifreeze_mxnet._view import _pins
from unifreeze_mxnet._view._biases import fix_bias
from unifreeze_mxnet._view._gradients import set_reached, set_trainable
from unifreeze_mxnet._view._symbols import SymbolState

_SIZES = {"_units": None, "_input_dim": "input_dim", "_channels": "num_filter"}


class GluonValue(Value):
    def __init__(self, block: Any, parameter: Any, nature: Nature) -> None:
        self.block = block
        self._parameter = parameter
        self.nature = nature

    @property
    def native(self) -> Any:
        return self._parameter

    @property
    def shape(self) -> tuple[int, ...] | None:
        arrays = self._parameter._data  # a parameter that a symbol loaded may know no shape itself
        return None if arrays is None else tuple(arrays[0].shape)

    @property
    def dtype(self) -> str:
        return np.dtype(self._parameter.dtype or "float32").name

    @property
    def flag(self) -> bool | None:
        if self.nature == "learnable":
            return self._parameter.grad_req != "null"
        pinned = self._is_pinned() if self.nature == "statistic" else None
        return None if pinned is None else not pinned

    def read(self) -> NDArray[Any]:
        return self._parameter.list_data()[0].asnumpy()

    def write(self, array: NDArray[Any]) -> None:
        parameter, data = self._parameter, mx.nd.array(array, dtype=array.dtype)
        if parameter._data is not None:
            parameter.set_data(data)
            return
        contexts = parameter.list_ctx() if parameter._deferred_init else [mx.current_context()]
        parameter._shape, parameter._deferred_init = array.shape, ()
        parameter._init_impl(data, contexts)

    def resize(self, array: NDArray[Any]) -> None:
        parameter, block = self._parameter, self.block
        if parameter.shape != array.shape:
            parameter._shape, parameter._var = array.shape, None
            parameter._init_impl(mx.nd.array(array, dtype=array.dtype), parameter.list_ctx())
        for size, option in _SIZES.items():
            if size in vars(block):
                setattr(block, size, len(array))
            if option in vars(block).get("_kwargs", ()):
                block._kwargs[option] = len(array)
        retrace(block)

    def apply(self, state: Resolved) -> None:
        changes = self.flag not in (None, state.free)
        if self.nature == "statistic":
            self._parameter.grad_req = "null"
            self._pin(not state.free)
        elif self.nature == "learnable":
            set_trainable(self._parameter, state.free)
            self._fix_bias()
        if changes and (pinned := self._is_pinned()) is not None:
            set_reached(self._shift(), not pinned)

    def stash(self) -> Callable[[], None]:
        parameter = self._parameter
        grads, fresh = parameter._grad, [array._fresh_grad for array in parameter._data or ()]
        arrays = parameter._data

        def restore() -> None:
            # The old arrays come back too, because a recorded graph may still point at them.
            if grads is not None and parameter._grad is not None:
                parameter._data, parameter._grad = arrays, grads
                for array, was_fresh in zip(arrays, fresh, strict=True):
                    array._fresh_grad = was_fresh

        return restore

    def _is_pinned(self) -> bool | None:
        return _pins.is_pinned(self.block)

    def _pin(self, pinned: bool) -> None:
        _pins.pin(self.block, pinned)

    def _shift(self) -> Any:
        return self.block.beta

    def _fix_bias(self) -> None:
        fix_bias(self.block)


class SymbolValue(GluonValue):
    def __init__(self, block: Any, parameter: Any, nature: Nature) -> None:
        self._graph = graph = SymbolState.of(block)
        super().__init__(
            block, parameter, "statistic" if parameter.name in graph.statistics else nature
        )
        self.operation = graph.operations.get(parameter.name)

    def resize(self, array: NDArray[Any]) -> None:
        Value.resize(self, array)  # its operators hold the old size

    def _is_pinned(self) -> bool | None:
        return self._graph.pinned.get(self.operation.name) if self.operation else None

    def _pin(self, pinned: bool) -> None:
        if self.operation:
            self._graph.pin(self.block, self.operation.name, pinned)

    def _shift(self) -> Any:
        return self.operation and self.block.params[self._graph.shifts[self.operation.name]]

    def _fix_bias(self) -> None:
        if self.operation and self.operation.kind == "linear":
            self._graph.fix_biases(self.block)


class Counter(Value):
    """A built BatchNorm's count of batches. It stays on the host, since no operator reads it."""

    nature: Nature = "statistic"

    def __init__(self, block: Any) -> None:
        self._block = block

    @property
    def native(self) -> Any:
        return self._block.num_batches_tracked

    @property
    def identity(self) -> Hashable:
        return id(self._block), "num_batches_tracked"

    @property
    def shape(self) -> tuple[int, ...] | None:
        return ()

    @property
    def dtype(self) -> str:
        return "int64"

    @property
    def flag(self) -> bool | None:
        return not _pins.is_pinned(self._block)

    def read(self) -> NDArray[Any]:
        return np.array(self.native, np.int64)

    def write(self, array: NDArray[Any]) -> None:
        self._block.num_batches_tracked = int(array)

    def apply(self, state: Resolved) -> None:
        _pins.pin(self._block, not state.free)
