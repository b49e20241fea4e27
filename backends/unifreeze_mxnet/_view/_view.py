"""Gluon blocks as layers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain
from operator import attrgetter

import numpy as np
from mxnet import gluon

from unifreeze import EngineError
from unifreeze.backend import Layer, Nature, Notes, Resolved, Value, input_names
from unifreeze_mxnet._family import (
    BRIDGE,
    blocks_in,
    note_parent,
    own_parameters,
    parameters_in,
    retrace,
)
from unifreeze_mxnet._view._buffers import written_in_vain
from unifreeze_mxnet._view._gradients import attach, set_reached
from unifreeze_mxnet._view._kinds import kind_of
from unifreeze_mxnet._view._values import Counter, GluonValue, SymbolValue, is_pinned, is_split

_NOTES = "_unifreeze"
_NO_NOTES = Notes()
_OURS = "unifreeze_mxnet."


class GluonLayer(Layer):
    def __init__(self, block: gluon.Block) -> None:
        self._block = block
        self._wiring = vars(block).get("_wiring")
        chained = type(block) in (gluon.nn.Sequential, gluon.nn.HybridSequential)
        self.sequential = self._wiring.sequential if self._wiring else chained

    @property
    def native(self) -> gluon.Block:
        return self._block

    @property
    def type_name(self) -> str:
        return self._wiring.label if self._wiring else type(self._block).__name__

    @property
    def kind(self) -> str | None:
        return kind_of(self.layer_class)

    @property
    def inputs(self) -> tuple[str, ...]:
        cls = type(self._block)
        return input_names(getattr(cls, "hybrid_forward", cls.forward))

    @property
    def hooked(self) -> bool:
        block = self._block
        patched = "forward" in vars(block) or "hybrid_forward" in vars(block)
        return bool(patched or block._forward_hooks or block._forward_pre_hooks)

    @property
    def notes(self) -> Notes:
        return vars(self._block).get(_NOTES) or self.transient.get(_NOTES, _NO_NOTES)

    def keep(self, notes: Notes) -> None:
        if notes._plain:
            self.transient[_NOTES] = notes
            vars(self._block).pop(_NOTES, None)
        else:
            vars(self._block)[_NOTES] = notes

    def undone_writes(self) -> Collection[str]:
        return [name for name, p in own_parameters(self._block).items() if p in written_in_vain]

    def needs_casts(self, model: Layer) -> bool:
        return vars(self._block).get(BRIDGE) is not None

    def unwrap(self) -> None:
        self.keep(_NO_NOTES)
        for value in self.values().values():
            if value.nature == "statistic" and is_split(value.native):
                value.apply(Resolved(True))  # its norm was pinned only for the sake of some rows
        parameters = own_parameters(self._block).values()
        for parameter in parameters:
            set_reached(parameter, False)
        for owner in (self._block, *parameters):
            attributes = vars(owner)
            for name, member in list(attributes.items()):
                method = isinstance(member, partial) and member.func.__module__.startswith(_OURS)
                if method or name.startswith(_NOTES):
                    del attributes[name]
        retrace(self._block)

    def children(self) -> Mapping[str, Layer]:
        return {name: layer for name in self._block._children if (layer := self.child(name))}

    def child(self, name: str) -> Layer | None:
        child = self._block._children.get(name)
        if child is None:
            return None
        note_parent(self._block, child)
        return GluonLayer(child)

    def values(self) -> Mapping[str, Value]:
        block = self._block
        cls = SymbolValue if isinstance(block, gluon.SymbolBlock) else GluonValue
        shown = vars(block).get("_shown")  # a built layer lists its values by PyTorch's names
        if shown is None:
            parameters = own_parameters(block)
        else:
            parameters = {name: vars(block)[attribute] for name, attribute in shown.items()}
        values: dict[str, Value] = {
            name.replace(".", "_"): cls(block, parameter, self._nature(name, parameter))
            for name, parameter in parameters.items()
        }
        if shown and "running_var" in shown:
            values["num_batches_tracked"] = Counter(block)
        return values

    def replace(self, name: str, layer: Layer) -> None:
        block = self._block
        new = layer.native
        if isinstance(block, gluon.HybridBlock) and not isinstance(new, gluon.HybridBlock):
            raise EngineError(
                f"{self.type_name} is a HybridBlock, so its layers must be too, and "
                f"{layer.type_name} is not. Derive it from HybridBlock."
            )
        like = next((p for p in parameters_in(block) if p._data is not None), None)
        contexts = None if like is None else like.list_ctx()
        for parameter in parameters_in(new):
            if parameter._data is None and not parameter._deferred_init:
                parameter.initialize(ctx=contexts)
            elif contexts and parameter.list_ctx() != contexts:
                parameter.reset_ctx(contexts)
        # Not by setattr, which insists on the old layer's type.
        block._children[name] = new
        if name in vars(block):
            vars(block)[name] = new
        note_parent(block, new)
        retrace(block)

    def watch(self) -> Callable[[], bool]:
        blocks = list(blocks_in(self._block))
        parameters = parameters_in(self._block)
        tables = [block._children for block in blocks]
        norms = [block._kwargs for block in blocks if is_pinned(block) is not None]
        request_of = attrgetter("_grad_req")
        arrays_of = attrgetter("_data")

        def parts() -> list[object]:
            children = chain.from_iterable(table.values() for table in tables)
            return [*children, *map(arrays_of, parameters)]

        def flags() -> list[object]:
            return [*map(request_of, parameters), *(norm["use_global_stats"] for norm in norms)]

        old_parts = parts()  # kept alive, so that their ids stay theirs
        old_flags = flags()
        return lambda: flags() == old_flags and list(map(id, parts())) == list(map(id, old_parts))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        for parameter in parameters_in(self._block):
            attach(parameter)

    def _nature(self, name: str, parameter: gluon.Parameter) -> Nature:
        if name.startswith(("running_", "moving_")) and (self.notes.kind or self.kind) == "norm":
            return "statistic"
        floats = np.dtype(parameter.dtype or "float32").kind == "f"
        constant = isinstance(parameter, gluon.Constant) or not parameter._differentiable
        return "learnable" if floats and not constant else "buffer"
