"""Modules and their tensors as layers and values."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unifreeze.backend import Layer, Nature, Notes, Resolved, Value, input_names
from unifreeze_torch._arrays import BRIDGE, contents_of, copy_of, to_tensor, type_name
from unifreeze_torch._internals import (
    WRAPPED_CHILDREN,
    has_global_hooks,
    own_buffers,
    own_modules,
    own_parameters,
    post_hooks,
    pre_hooks,
    remove_hooks,
    unsaved_buffers,
)
from unifreeze_torch._shards import settle, shaped_like
from unifreeze_torch._view import _buffers, _guards, _pins, _rebuilds
from unifreeze_torch._view._ddp_check import check_under_ddp
from unifreeze_torch._view._kinds import kind_of, note_sizes, units_of
from unifreeze_torch._view._rest import rest_of

# On the module, since attributes on a Parameter vanish in deepcopy and in
# load_state_dict(assign=True).
_NOTES = "_unifreeze"
_BEACON = "_unifreeze_beacon"
_NO_NOTES = Notes()
_OURS = "unifreeze_torch."


class _Beacon:
    """Lies beside a module's notes, and sets up the guards wherever a copy of it is made."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = weakref.ref(module) if module is not None else lambda: None

    def __reduce__(self) -> tuple[object, ...]:
        return _arrived, (self._module(),)


def _arrived(module: nn.Module | None) -> _Beacon:
    """Guards a module that is being copied or unpickled, and has no attributes yet."""
    # Pickles name this function.
    _guards.install()
    _rebuilds.listen(TorchLayer)
    if module is not None:
        _guards.wrapped_modules.add(module)
    return _Beacon(module)


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP, torch.compile and activation checkpoint wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    for name in WRAPPED_CHILDREN:
        if name in own_modules(module):
            return unwrap(own_modules(module)[name])
    return module


class TorchValue(Value):
    def __init__(self, module: nn.Module, name: str, nature: Nature) -> None:
        self.module = module
        self.name = name
        self.nature = nature
        if nature == "learnable" and isinstance(module, nn.RNNBase | nn.RNNCellBase):
            self.role = "bias" if name.startswith("bias") else "weight"

    @property
    def native(self) -> Tensor:
        parameters = own_parameters(self.module)
        return (parameters if self.name in parameters else own_buffers(self.module))[self.name]

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None if nn.parameter.is_lazy(self.native) else tuple(self.native.shape)

    @property
    def dtype(self) -> str:
        return type_name(self.native)

    @property
    def flag(self) -> bool | None:
        return self.native.requires_grad if self.nature == "learnable" else None

    @property
    def persistent(self) -> bool:
        return self.name not in unsaved_buffers(self.module)

    @property
    def hollow(self) -> bool:
        return self.native.is_meta

    @property
    def units(self) -> Mapping[str, int] | None:
        return units_of(self.module, len(self.shape or ()))

    def takes_rows(self, axis: int) -> bool:
        splits = self.nature == "statistic" and _pins.can_split(self.module)
        return self.nature == "learnable" or splits

    def read(self) -> NDArray[np.generic]:
        return copy_of(self.native)

    def contents(self) -> NDArray[np.generic]:
        return contents_of(self.native)

    def write(self, array: NDArray[np.generic]) -> None:
        old = self.native
        if isinstance(old, nn.UninitializedParameter | nn.UninitializedBuffer):
            old.materialize(array.shape)
        if old.layout is not torch.strided:
            sparse = to_tensor(array).to(old.device).to_sparse(layout=old.layout)
            if self.name in own_buffers(self.module):
                own_buffers(self.module)[self.name] = sparse
            else:
                old.data = sparse
            return
        with torch.no_grad():
            old.copy_(shaped_like(old, to_tensor(array)))

    def widen(self) -> None:
        self.native.data = self.native.data.float()

    def resize(self, array: NDArray[np.generic]) -> None:
        tensor: Any = self.native  # torch's types lack the `set_` that takes a tensor
        if tensor.shape != array.shape:
            # A live graph holds the old shape, and only set_ makes autograd forget it.
            with torch.no_grad():
                tensor.set_(to_tensor(array).to(tensor.device, copy=True))
            tensor.grad = None
        if self.name == "weight":
            note_sizes(self.module, array.shape)

    def apply(self, state: Resolved) -> None:
        _rebuilds.listen(TorchLayer)
        module = self.module
        if self.nature == "statistic":
            counts_batches = self.shape == () and _pins.can_split(module)
            if not counts_batches:  # that count follows the other statistics
                _pins.pin(module, not state.free, state.rows)
        # A pin is enough for torch's own layers. Other code may write in any mode.
        pinned = self.nature == "statistic" and type(module).__module__.startswith("torch.")
        if self.name in own_buffers(module) and not pinned:
            _buffers.hold(module, self.name, not state.free)
        if self.nature == "learnable":
            # A tensor that was made in inference mode refuses even the flag that it has.
            if self.native.requires_grad != state.free:
                check_under_ddp(self.module)
                self.native.requires_grad = state.free
            if not state.free:
                self.native.grad = None  # optimizers go on moving a value with a stale gradient
            _guards.guard(self.module, self.name, state)

    def stash(self) -> Callable[[], None]:
        tensor = self.native
        grad = tensor.grad

        def restore() -> None:
            if grad is not None and tensor.requires_grad and tensor.grad is None:
                tensor.grad = grad

        return restore


class TorchLayer(Layer):
    def __init__(self, module: nn.Module) -> None:
        self._outer = module
        self._module = unwrap(module)
        wiring = vars(self._module).get("_wiring")
        self._label = wiring.label if wiring else None
        cls = type(self._module)
        chained = issubclass(cls, nn.Sequential) and cls.forward is nn.Sequential.forward
        self.sequential = wiring.sequential if wiring else chained

    @property
    def native(self) -> nn.Module:
        return self._outer

    @property
    def inner(self) -> nn.Module:
        return self._module

    @property
    def layer_class(self) -> type:
        module = self._module
        if isinstance(module, torch.jit.ScriptModule):  # only the name of its class is left
            return getattr(nn, module.original_name, type(module))
        return type(module)

    @property
    def type_name(self) -> str:
        return self._label or type(self._module).__name__

    @property
    def kind(self) -> str | None:
        return kind_of(self.layer_class)

    @property
    def inputs(self) -> tuple[str, ...]:
        forward = getattr(self.layer_class, "forward", None)
        return input_names(forward) if inspect.isfunction(forward) else ()

    @property
    def causal(self) -> bool:
        stock = (c.__name__ for c in type(self._module).__mro__ if "transformers" in c.__module__)
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in stock)

    @property
    def hooked(self) -> bool:
        module = self._module
        hooks = (*pre_hooks(module).values(), *post_hooks(module).values())
        homes = (getattr(hook, "__module__", None) or "" for hook in hooks)
        of_others = any(not home.startswith("unifreeze_torch.") for home in homes)
        return of_others or has_global_hooks() or "forward" in vars(module)

    @property
    def notes(self) -> Notes:
        if self._module not in _guards.wrapped_modules:  # the hooks ask of any module
            return vars(self._module).get(_NOTES, _NO_NOTES)
        return vars(self._module).get(_NOTES) or self.transient.get(_NOTES, _NO_NOTES)

    def keep(self, notes: Notes) -> None:
        module = self._module
        _guards.wrapped_modules.add(module)
        if notes._plain:
            self.transient[_NOTES] = notes
            vars(module).pop(_NOTES, None)
            vars(module).pop(_BEACON, None)
        else:
            vars(module).update({_NOTES: notes, _BEACON: _Beacon(module)})

    def undone_writes(self) -> Collection[str]:
        return _buffers.undone_writes(self._module)

    def needs_casts(self, model: Layer) -> bool:
        if BRIDGE not in vars(self._module):
            return False
        return len({t.dtype for t in model.inner.parameters() if t.is_floating_point()}) > 1

    def unwrap(self) -> None:
        module = self._module
        self.keep(_NO_NOTES)
        mode = module.training
        _pins.pin(module, False)
        module.training = mode  # a pinned norm stays in eval mode until the next train()
        _guards.unguard(module)
        for name in [name for name in vars(module) if name.startswith(_NOTES)]:
            del vars(module)[name]
        remove_hooks(module, lambda hook: getattr(hook, "__module__", "").startswith(_OURS))

    def children(self) -> Mapping[str, Layer]:
        return {n: TorchLayer(m) for n, m in own_modules(self._module).items() if m is not None}

    def child(self, name: str) -> Layer | None:
        settle(self._module)
        modules = own_modules(self._module)
        return TorchLayer(modules[name]) if name in modules and modules[name] is not None else None

    def values(self) -> Mapping[str, Value]:
        module = self._module
        values = {}
        settle(module)
        for name, tensor in own_parameters(module).items():
            if tensor is not None:
                learnable = tensor.dtype.is_floating_point or tensor.dtype.is_complex
                values[name] = TorchValue(module, name, "learnable" if learnable else "buffer")
        for name, tensor in own_buffers(module).items():
            if tensor is not None:
                moves = (self.notes.kind or self.kind) == "norm" or _pins.is_spectral(module, name)
                values[name] = TorchValue(module, name, "statistic" if moves else "buffer")
        return values

    def rest(self) -> Value | None:
        return rest_of(self._module)

    def forebears(self) -> Mapping[str, Sequence[str]]:
        return _rebuilds.forebears_of(self._module)

    def adapters(self) -> Mapping[str, tuple[int, float]]:
        own = vars(self._module)  # as PEFT's LoRA layers keep them
        if not all(isinstance(own.get(name), dict) for name in ("r", "scaling")):
            return {}
        return {
            path: (int(rank), float(own["scaling"][name]))
            for name, rank in own["r"].items()
            for path in (f"lora_B.{name}.weight", f"lora_embedding_B.{name}")
        }

    def replace(self, name: str, layer: Layer) -> None:
        old = own_modules(self._module)[name]
        new = layer.native
        tensors = chain(old.parameters(), self._module.parameters())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        if like is not None:
            new.to(like.device)
        own_modules(self._module)[name] = new.train(self._module.training)
        check_under_ddp(new)

    def watch(self) -> Callable[[], bool]:
        modules = list(self._outer.modules())
        tables = [
            t for m in modules for t in (own_modules(m), own_parameters(m)) if isinstance(t, dict)
        ]
        seen = [table.copy() for table in tables]
        tensors = list(self._outer.parameters())
        # Dicts compare by identity first, and then by ==, which two equal scalars would pass.
        scalars = [
            (own_parameters(m), name, tensor)
            for m in modules
            for name, tensor in own_parameters(m).items()
            if tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.numel() == 1
        ]
        # Other code may move the model, or resize a table, in place.
        lookups = (m for m in modules if isinstance(m, nn.Embedding))
        telling = tensors[:1] + [tensor for m in lookups for tensor in m.parameters()]
        flag = attrgetter("requires_grad", "dtype")
        form = attrgetter("device", "data.shape")
        flags = list(map(flag, tensors))
        forms = list(map(form, telling))

        def unchanged() -> bool:
            try:
                same = tables == seen and all(t[name] is tensor for t, name, tensor in scalars)
            except RuntimeError:  # a new tensor, which has no truth value
                return False
            return same and list(map(flag, tensors)) == flags and list(map(form, telling)) == forms

        return unchanged
