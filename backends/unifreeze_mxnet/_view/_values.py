"""Gluon parameters as values."""

from collections.abc import Callable, Hashable, Mapping

import mxnet as mx
import numpy as np
from mxnet import gluon
from numpy.typing import NDArray

from unifreeze.backend import Nature, Resolved, Value
from unifreeze_mxnet._family import retrace
from unifreeze_mxnet._tensor import SCALAR
from unifreeze_mxnet._view._biases import fix_bias
from unifreeze_mxnet._view._buffers import hold
from unifreeze_mxnet._view._gradients import note_rows, set_reached, set_trainable
from unifreeze_mxnet._view._kinds import units_of
from unifreeze_mxnet._view._symbols import SymbolState

# The attributes and options in which Gluon's layers keep their numbers of units.
_SIZES = {
    "out": ("_units", "_channels", "_output_dim", "num_filter", "output_dim"),
    "in": ("_in_units", "_in_channels", "_input_dim", "input_dim"),
}
_SPLIT = "_unifreeze_split"  # marks a statistic that moves in some rows only, and its norm's beta


def is_pinned(block: gluon.Block) -> bool | None:
    """Whether a batch norm keeps its statistics fixed. None for a layer that has no such switch."""
    options = vars(block).get("_kwargs", {})
    return bool(options["use_global_stats"]) if "use_global_stats" in options else None


def is_split(parameter: gluon.Parameter) -> bool:
    """Whether it is a statistic or the beta of a norm whose statistics move in some rows only."""
    return hasattr(parameter, _SPLIT)


class GluonValue(Value):
    def __init__(self, block: gluon.Block, parameter: gluon.Parameter, nature: Nature) -> None:
        self.block = block
        self._parameter = parameter
        self.nature = nature

    @property
    def native(self) -> gluon.Parameter:
        return self._parameter

    @property
    def shape(self) -> tuple[int, ...] | None:
        arrays = self._parameter._data  # a parameter that a symbol loaded may know no shape itself
        if SCALAR in vars(self._parameter):
            return ()
        return None if arrays is None else tuple(arrays[0].shape)

    @property
    def dtype(self) -> str:
        return np.dtype(self._parameter.dtype or "float32").name

    @property
    def flag(self) -> bool | None:
        if self.nature == "learnable":
            return self._parameter.grad_req != "null"
        if self.nature != "statistic" or is_split(self._parameter):
            return None
        pinned = self._is_pinned()
        return None if pinned is None else not pinned

    @property
    def units(self) -> Mapping[str, int] | None:
        own = vars(self.block)
        if len(self.shape or ()) < 2 or self._parameter is not own.get("weight"):
            return None
        if isinstance(self.block, mx.gluon.nn.Embedding):
            return {"in": 0, "out": 1}
        if isinstance(self.block, mx.gluon.nn.Dense):
            return units_of("FullyConnected", {})
        return units_of(own.get("_op_name", ""), own.get("_kwargs", {}))

    def takes_rows(self, axis: int) -> bool:
        splits = self.nature == "statistic" and self._is_pinned() is not None
        return self.nature == "learnable" or splits

    def read(self) -> NDArray[np.generic]:
        if self.nature == "statistic":  # a user's backward pass may be moving it unannounced
            mx.nd.waitall()
        return self._parameter.list_data()[0].asnumpy().reshape(self.shape)

    def write(self, array: NDArray[np.generic]) -> None:
        parameter = self._parameter
        data = mx.nd.array(np.atleast_1d(array), dtype=array.dtype)
        if parameter._data is not None:
            parameter.set_data(data)
            return
        contexts = parameter.list_ctx() if parameter._deferred_init else [mx.current_context()]
        parameter._shape = array.shape
        parameter._deferred_init = ()
        parameter._init_impl(data, contexts)

    def resize(self, array: NDArray[np.generic]) -> None:
        parameter = self._parameter
        if parameter.shape != array.shape:
            parameter._shape = array.shape
            parameter._var = None  # its symbol holds the old shape
            parameter._init_impl(mx.nd.array(array, dtype=array.dtype), parameter.list_ctx())
        for side, axis in (self.units or {}).items():
            for table in (vars(self.block), vars(self.block).get("_kwargs", {})):
                table.update(dict.fromkeys(table.keys() & _SIZES[side], array.shape[axis]))
        retrace(self.block)

    def apply(self, state: Resolved) -> None:
        changes = self.flag not in (None, state.free)
        hold(self._parameter, not state.free)
        if self.nature == "statistic":
            # The operator moves all rows or none, so only a Trainer's own graph can split them.
            # Any other trainer refuses the mark, and may hold only the learnable values.
            if state.rows or is_split(self._parameter):
                for parameter in (self._parameter, self._shift()):
                    vars(parameter).pop(_SPLIT, None)
                    if state.rows:
                        vars(parameter)[_SPLIT] = True
            pinned = state != Resolved(True)
            changes = self._is_pinned() not in (None, pinned)
            self._parameter.grad_req = "null"
            self._pin(pinned)
        elif self.nature == "learnable":
            set_trainable(self._parameter, state.free)
            note_rows(self._parameter, state)
            self._fix_bias()
        if changes and self._is_pinned() is not None:
            set_reached(self._shift(), not self._is_pinned())

    def stash(self) -> Callable[[], None]:
        parameter = self._parameter
        arrays, grads = parameter._data, parameter._grad
        fresh = [array._fresh_grad for array in arrays or ()]

        def restore() -> None:
            # The old arrays come back too, because a recorded graph may still point at them.
            if grads is not None and parameter._grad is not None:
                parameter._data, parameter._grad = arrays, grads
                for array, was_fresh in zip(arrays, fresh, strict=True):
                    array._fresh_grad = was_fresh

        return restore

    def _is_pinned(self) -> bool | None:
        return is_pinned(self.block)

    def _pin(self, pinned: bool) -> None:
        # BatchNorm moves its statistics whatever `grad_req` says, unless it uses global ones.
        # Running it under `predict_mode` instead would give wrong input gradients.
        if is_pinned(self.block) not in (None, pinned):
            self.block._kwargs["use_global_stats"] = pinned
            retrace(self.block)

    def _shift(self) -> gluon.Parameter:
        """The beta of the batch norm that holds this value."""
        return self.block.beta

    def _fix_bias(self) -> None:
        fix_bias(self.block)


class SymbolValue(GluonValue):
    def __init__(self, block: gluon.Block, parameter: gluon.Parameter, nature: Nature) -> None:
        self._graph = SymbolState.of(block)
        if parameter.name in self._graph.statistics:
            nature = "statistic"
        super().__init__(block, parameter, nature)
        self.operation = self._graph.operations.get(parameter.name)

    def resize(self, array: NDArray[np.generic]) -> None:
        Value.resize(self, array)  # its operators hold the old size

    @property
    def units(self) -> Mapping[str, int] | None:
        known = getattr(self._graph, "units", {})  # release 0.1 pickled none
        return known.get(self._parameter.name)

    def _is_pinned(self) -> bool | None:
        return self._graph.pinned.get(self.operation.name) if self.operation else None

    def _pin(self, pinned: bool) -> None:
        if self.operation:
            self._graph.pin(self.block, self.operation.name, pinned)

    def _shift(self) -> gluon.Parameter:
        assert self.operation is not None
        return self.block.params[self._graph.shifts[self.operation.name]]

    def _fix_bias(self) -> None:
        if self.operation and self.operation.kind == "linear":
            self._graph.fix_biases(self.block)


class Counter(Value):
    """A built BatchNorm's count of batches. It stays on the host, since no operator reads it."""

    nature: Nature = "statistic"
    shape = ()
    dtype = "int64"

    def __init__(self, block: gluon.Block) -> None:
        self._block = block

    @property
    def native(self) -> int:
        return self._block.num_batches_tracked

    @property
    def identity(self) -> Hashable:
        return id(self._block), "num_batches_tracked"

    @property
    def flag(self) -> bool | None:
        return None if is_split(self._block.running_var) else not is_pinned(self._block)

    def read(self) -> NDArray[np.generic]:
        return np.array(self.native, np.int64)

    def write(self, array: NDArray[np.generic]) -> None:
        self._block.num_batches_tracked = int(array.item())

    def apply(self, state: Resolved) -> None:
        """Does nothing. The count follows the other statistics, which are always set with it."""
