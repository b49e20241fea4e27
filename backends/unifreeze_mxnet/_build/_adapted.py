"""The weight that an adapted Gluon block shows: base plus update, whose writes reach the base."""

from collections.abc import Callable
from typing import Any, NoReturn

import mxnet as mx
from mxnet import autograd, gluon, nd

from unifreeze import EngineError

# Gluon keeps a layer's sizes under these names, and has no public ones.
SIZES = "_units", "_in_units", "_channels", "_in_channels", "_kwargs"


class UpdatedWeight:
    """Stands for the base layer's `Parameter`, with the update in its data."""

    def __init__(self, group: Any) -> None:
        vars(self).update(_group=group, _base=group.base_layer.weight)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a copy is asked for these before it has a base
            raise AttributeError(name)
        return getattr(self._base, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._base, name, value)

    def data(self, ctx: mx.Context | None = None) -> nd.NDArray:
        total = self._total(nd, lambda parameter: parameter.data(ctx))
        total.__class__, total.writable = _ReadOnly, False
        return total

    def list_data(self) -> list[nd.NDArray]:
        return [self.data(ctx) for ctx in self._base.list_ctx()]

    def var(self) -> mx.sym.Symbol:
        return self._total(mx.sym, lambda parameter: parameter.var())

    def set_data(self, data: Any) -> None:
        """Gives the base what makes the layer compute with these numbers."""
        ctx = self._base.list_ctx()[0]
        self._base.shape = data.shape  # raises for another one
        with autograd.pause():
            written = nd.array(data, ctx, self._base.dtype)
            update = self._update(nd, lambda parameter: parameter.data(ctx))
            wanted = (written.astype(update.dtype) - update).astype(written.dtype)
            self._base.set_data(nd.where(written != self.data(ctx), wanted, self._base.data(ctx)))

    def _total(self, F: Any, read: Callable[[gluon.Parameter], Any]) -> Any:
        base = read(self._base).astype(self._group.lora_A.weight.dtype)
        return (base + self._update(F, read)).astype(self._base.dtype)

    def _update(self, F: Any, read: Callable[[gluon.Parameter], Any]) -> Any:
        group = self._group
        down, up = (F.flatten(read(layer.weight)) for layer in (group.lora_A, group.lora_B))
        table = isinstance(group.lora_A, gluon.nn.Embedding)
        update = F.dot(down, up, transpose_b=True) if table else F.dot(up, down)
        return F.reshape(update, self._base.shape) * group._wiring.scale


class _ReadOnly(nd.NDArray):
    """`writable` stops `+=` and the like, but no assignment to a slice."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> nd.NDArray:
        part = super().__getitem__(key)
        if not part.writable:  # it is a view
            part.__class__ = _ReadOnly
        return part

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise EngineError(
            "The weight of a layer with LoRA is computed at each read, so this write would be "
            "lost. Change a copy, and pass it to layer.weight.set_data."
        )

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()
