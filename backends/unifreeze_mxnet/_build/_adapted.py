"""The `weight` that a Gluon layer with LoRA shows: the base's plus the update."""

from collections.abc import Callable
from typing import Any, NoReturn

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend._low_rank import update_of
from unifreeze_mxnet._arrays import Operand
from unifreeze_mxnet._tensor import Tensor

# Gluon keeps a layer's sizes under these names, and has no public ones.
SIZES = "_units", "_in_units", "_channels", "_in_channels", "_kwargs"


class UpdatedWeight:
    """Stands for the base layer's `Parameter`, with the update in its data."""

    def __init__(self, group: gluon.Block) -> None:
        vars(self)["_group"] = group  # past `__setattr__`, which writes to the base
        vars(self)["_base"] = group.base_layer.weight

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a copy is asked for these before it has a base
            raise AttributeError(name)
        return getattr(self._base, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._base, name, value)

    def data(self, ctx: mx.Context | None = None) -> nd.NDArray:
        total = self._total(lambda parameter: parameter.data(ctx))
        total.__class__ = _ReadOnly
        total.writable = False
        return total

    def list_data(self) -> list[nd.NDArray]:
        return [self.data(ctx) for ctx in self._base.list_ctx()]

    def var(self) -> mx.sym.Symbol:
        return self._total(lambda parameter: parameter.var())

    def set_data(self, data: nd.NDArray | NDArray[np.generic]) -> None:
        """Gives the base what makes the layer compute with these numbers."""
        ctx = self._base.list_ctx()[0]
        self._base.shape = data.shape  # raises for another one
        with autograd.pause():
            written = nd.array(data, ctx, self._base.dtype)
            update = self._update(lambda parameter: parameter.data(ctx))
            wanted = (written.astype(update.dtype) - update).astype(written.dtype)
            self._base.set_data(nd.where(written != self.data(ctx), wanted, self._base.data(ctx)))

    def _total(self, read: Callable[[gluon.Parameter], Operand]) -> Operand:
        base = read(self._base).astype(self._group.lora_A.weight.dtype)
        return (base + self._update(read)).astype(self._base.dtype)

    def _update(self, read: Callable[[gluon.Parameter], Operand]) -> Operand:
        group = self._group
        down, up = (Tensor(read(layer.weight)) for layer in (group.lora_A, group.lora_B))
        table = isinstance(group.lora_A, gluon.nn.Embedding)
        return update_of(down, up, group._wiring.scale, table).raw


class _ReadOnly(nd.NDArray):
    """An array that refuses assignment to a slice, which `writable = False` lets through."""

    __slots__ = ()

    def __getitem__(self, key: object) -> nd.NDArray:
        part = super().__getitem__(key)
        if not part.writable:  # it is a view
            part.__class__ = _ReadOnly
        return part

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise EngineError(
            "The weight of a layer with LoRA is computed at each read, so this write would be "
            "lost. Change a copy, and pass it to layer.weight.set_data."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return self.copy().__reduce__()
