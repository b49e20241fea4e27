"""A block that runs one of the core's wirings, and the `weight` that it shows under LoRA."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any, NoReturn

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from numpy.typing import NDArray

from unifreeze import DataError, EngineError
from unifreeze.backend import Children, LowRank, Wiring, input_names, leaves_in
from unifreeze.backend._global_draws import refusing_draws_of
from unifreeze.backend._low_rank import update_of
from unifreeze.backend._refusals import refuse_setting, refuse_taken
from unifreeze_mxnet._arrays import Operand
from unifreeze_mxnet._family import eager_blocks, group_compiles, is_stock, note_parent, retrace
from unifreeze_mxnet._long_attention import is_long_inference
from unifreeze_mxnet._ops import MxnetOps
from unifreeze_mxnet._tensor import SCALAR, Native, Tensor, in_our_trace
from unifreeze_mxnet._view._buffers import copies

# Gluon keeps a layer's sizes under these names, and has no public ones.
SIZES = "_units", "_in_units", "_channels", "_in_channels", "_kwargs"


class Group(gluon.HybridBlock):
    """Hybridized from the start, unless it holds code of the user's that is not."""

    def __init__(self, wiring: Wiring, children: Mapping[str, gluon.Block]) -> None:
        super().__init__()
        self._wiring: Any = wiring
        self._named: tuple[str, ...] = ()
        self._count = 0
        for name, child in children.items():
            refuse_taken(self, name, "A Gluon block")
            self._children[name] = self.__dict__[name] = child
            note_parent(self, child)
        self._active = True

    def __call__(self, *inputs: object, **named: object) -> Native:
        named = {name: array for name, array in named.items() if array is not None}
        if (len(inputs), tuple(named)) != (self._count, self._named):
            self._count = len(inputs)
            self._named = tuple(named)
            self._clear_cached_op()  # a Gluon graph takes a fixed list of positional inputs
        return super().__call__(*inputs, *named.values())

    def forward(self, x: Native, *args: Native) -> Native:
        if self._reads_long_text((x, *args)):  # a hybridized graph could not tell
            return self.hybrid_forward(mx.nd, x, *args)
        if self._cached_op is not None:
            return super().forward(x, *args)
        # A text model checks the shape of `inputs_embeds`, which a hybridized graph does not know.
        if "inputs_embeds" in self._named or not group_compiles(self):
            traced = any(isinstance(leaf, mx.sym.Symbol) for leaf in leaves_in((x, args)))
            return self.hybrid_forward(mx.sym if traced else mx.nd, x, *args)
        with warnings.catch_warnings():  # Pool("first") rightly ignores its mask
            warnings.filterwarnings("ignore", ".* input to HybridBlock is not used")
            return super().forward(x, *args)

    def _reads_long_text(self, arrays: Sequence[Native]) -> bool:
        if "attention_mask" not in self._named:
            return False
        mask = arrays[self._count + self._named.index("attention_mask")]
        return is_long_inference(mask, axis=-1)

    def hybrid_forward(self, F: ModuleType, *arrays: Native, **values: Native) -> Native:
        count = len(arrays) - len(self._named)
        named = dict(zip(self._named, arrays[count:], strict=True))
        # A Gluon block of the user's in it may draw, since that has a trace made at every step.
        recorded = F is mx.sym and self._wiring.custom and all(map(is_stock, eager_blocks(self)))
        with refusing_draws_of(self._wiring) if recorded else nullcontext():
            return self._wiring.forward(MxnetOps(F), _Members(self, F), *arrays[:count], **named)

    def __getitem__(self, index: int) -> gluon.Block:
        return list(self._children.values())[index]

    def __getattr__(self, name: str) -> Any:
        """A LoRA group stands in for its base layer, since models read their layers' attributes."""
        if not self._is_the_bases(name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        if name == "weight" and self._wiring.scale:
            return UpdatedWeight(self)
        if name == "act" and "activation" in self._children:
            return self.activation
        return getattr(self.base_layer, name)

    def __setattr__(self, name: str, value: object) -> None:
        refuse_setting(self, name)
        if self._is_the_bases(name):
            setattr(self.base_layer, name, value)
            retrace(self)
        else:
            super().__setattr__(name, value)

    def _is_the_bases(self, name: str) -> bool:
        """Whether this is a LoRA group, and the attribute belongs to its base layer."""
        own = vars(self)
        if (name.startswith("_") and name not in SIZES) or name in own or hasattr(Group, name):
            return False
        return isinstance(own.get("_wiring"), LowRank) and hasattr(own.get("base_layer"), name)

    def __getstate__(self) -> dict[str, object]:
        # A compiled graph cannot be copied or pickled.
        return vars(self) | {"_cached_graph": (), "_cached_op": None, "_cached_op_args": []}


def declared_inputs(block: gluon.Block) -> tuple[str, ...]:
    if isinstance(block, Group):
        return block._wiring.inputs(_Members(block))
    if not isinstance(block, gluon.HybridBlock) or isinstance(block, gluon.SymbolBlock):
        return input_names(type(block).forward)
    names = input_names(type(block).hybrid_forward)[1:]
    return tuple(name for name in names if name not in block._reg_params)


def call_model(
    block: gluon.Block, inputs: tuple[object, ...], named: Mapping[str, object]
) -> Native:
    with copies(block):
        return call(block, inputs, named)


def call(block: gluon.Block, inputs: tuple[object, ...], named: Mapping[str, object]) -> Native:
    """Calls any block with named inputs, which Gluon itself takes only by position."""
    named = {name: array for name, array in named.items() if array is not None}
    if isinstance(block, Group) or not named:
        return block(*inputs, **named)
    declared = declared_inputs(block)[len(inputs) :]
    unknown = [name for name in named if name not in declared]
    if unknown:
        raise DataError(
            f'{type(block).__name__} takes no input named "{unknown[0]}". '
            f"It takes: {', '.join(declared_inputs(block))}."
        )
    last = max(declared.index(name) for name in named)
    return block(*inputs, *(named.get(name) for name in declared[: last + 1]))


class _Members(Children):
    def __init__(self, group: gluon.Block, F: ModuleType | None = None) -> None:
        self._group = group
        self._blocks = group._children
        self._F = F

    def names(self) -> tuple[str, ...]:
        return tuple(self._blocks)

    def inputs(self, name: str) -> tuple[str, ...]:
        return declared_inputs(self._blocks[name])

    def native(self, name: str) -> gluon.Block:
        return self._blocks[name]

    def training(self) -> bool:
        if self._F is mx.sym and not in_our_trace():
            raise EngineError(
                "This Module reads self.training, and the hybridized block around it keeps one "
                "graph for both modes. Call hybridize(False) on that block."
            )
        return bool(autograd.is_training())

    def values(self) -> Mapping[str, Tensor]:
        shown = vars(self._group).get("_shown") or {name: name for name in self._group._reg_params}
        held = {name: self._group._reg_params[attribute] for name, attribute in shown.items()}
        return {
            name: Tensor(p.var() if self._F is mx.sym else p.list_data()[0], SCALAR in vars(p))
            for name, p in held.items()
        }

    def matrix(self, name: str) -> Native | None:
        child = self._blocks[name]
        if type(child) is not gluon.nn.Dense or child._flatten or "forward" in vars(child):
            return None
        if child.bias is not None or child.act is not None:
            return None
        if child._forward_hooks or child._forward_pre_hooks or self._group._forward_hooks:
            return None
        return _Members(child, self._F).values()["weight"].raw

    def inside(self, name: str) -> tuple[Wiring | None, Children]:
        child = self._blocks[name]
        return vars(child).get("_wiring"), _Members(child, self._F)

    def call(self, name: str, /, *inputs: object, **named: object) -> Native:
        return call(self._blocks[name], inputs, named)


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
