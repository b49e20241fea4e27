"""What is read off a model once, for as long as its layers and its policy stay the same."""

import sys
from collections.abc import Hashable
from functools import cached_property
from itertools import chain
from types import FrameType

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from unifreeze._digests import digest_of
from unifreeze_torch._internals import (
    FSDP1_CHILD,
    NormBase,
    accumulation_hooks,
    backward_hooks,
    backward_pre_hooks,
    base_of,
    gradient_hooks,
    has_global_hooks,
    is_compiled,
    own_buffers,
    own_modules,
    own_parameters,
    post_hooks,
    pre_hooks,
)
from unifreeze_torch._prefix._graph import Node, Tape
from unifreeze_torch._prefix._provenance import storage_of
from unifreeze_torch._shards import is_fsdp
from unifreeze_torch._view._pins import only_held
from unifreeze_torch._view._view import unwrap

_LIBRARIES = "torch", "transformers", "peft", "unifreeze", "unifreeze_torch"
_OURS = "train", "reset_running_stats", "_wiring"  # the functions that we put on a module


class ModelInfo:
    """What tracing must know of a model. `static`: no user's code runs between two of its calls."""

    def __init__(self, model: nn.Module, static: bool) -> None:
        self.root = model
        self._static = static
        self.modules = {id(m): (m, path) for path, m in unwrap(model).named_modules()}
        tensors = chain(unwrap(model).named_parameters(), unwrap(model).named_buffers())
        self.tensors = {id(tensor): (tensor, path) for path, tensor in tensors}
        self.has_encoder = any(isinstance(m, nn.TransformerEncoder) for m in model.modules())
        convolutions = (m for m in model.modules() if isinstance(m, nn.Conv2d))
        self.convolves = any(not any(p.requires_grad for p in m.parameters()) for m in convolutions)
        self._own_layers = [module for module in model.modules() if _is_own(type(module))]
        self._forward_hooks = [of(m) for m in model.modules() for of in (pre_hooks, post_hooks)]
        self._backward_hooks = [
            of(m) for m in model.modules() for of in (backward_hooks, backward_pre_hooks)
        ]
        self.in_gradients: set[int] = set()  # the values that training has used with gradients on
        self._new: dict[int, bool | None] = {}
        self._frozen: dict[int, list[nn.Module]] = {}
        self.recheck()

    @cached_property
    def refusal(self) -> str:
        """Why no call of this model may be watched, or ""."""
        return next(filter(None, map(_refusal, self.root.modules())), "")

    @cached_property
    def keeps_leaves(self) -> bool:
        """Whether digests of frozen values hold from call to call, as no user's code runs."""
        if not self._static or has_global_hooks() or not all(map(_is_stock, self.root.modules())):
            return False
        memories = [storage_of(tensor) for tensor, _ in self.tensors.values()]
        return len(set(memories)) == len(memories)

    @cached_property
    def signature(self) -> str:
        """A digest of its layers' classes, the same in every process."""
        classes = [type(module).__qualname__ for module in self.root.modules()]
        return digest_of(repr(classes).encode()).hex()

    @cached_property
    def row_work(self) -> dict[bool, float]:
        """The average linear map's multiplications for one row, by whether gradients are on.

        It takes the layers to run in the order in which the model holds them.
        """
        forward = backward = maps = 0
        is_crossed = False
        for module in self.root.modules():
            for value in module.parameters(recurse=False):
                if not (isinstance(module, nn.Embedding) or is_lazy(value)) and value.ndim == 2:
                    maps += 1
                    forward += value.numel()
                    backward += value.numel() * (is_crossed + value.requires_grad)
                is_crossed |= value.requires_grad
        return {False: forward / max(maps, 1), True: (forward + backward) / max(maps, 1)}

    def has_own_hooks(self) -> bool:
        """Whether a layer has a forward hook that is the user's code, and not a library's."""
        hooks = (hook for table in self._forward_hooks if table for hook in table.values())
        return any(_is_own(getattr(hook, "func", hook)) for hook in hooks)

    def own_settings(self) -> list[object]:
        """The numbers, switches and words that layers of the user's own classes hold."""
        attributes = (value for each in self._own_layers for value in vars(each).values())
        return [value for value in attributes if isinstance(value, int | float | str | None)]

    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor is one of a layer's values or plain attributes."""
        for module in self.root.modules():
            for part in (vars(module), own_parameters(module), own_buffers(module)):
                if any(each is tensor for each in part.values()):
                    return True
        return False

    def recheck(self) -> None:
        self.leaves: dict[int, Node] = {}  # of frozen values, with their digests, from call to call
        self.tapes: dict[Hashable, Tape] = {}  # what stock layers have made of those
        vars(self).pop("keeps_leaves", None)

    def is_root(self, module: nn.Module) -> bool:
        return unwrap(module) is unwrap(self.root)

    def has_backward_hooks(self) -> bool:
        return any(self._backward_hooks) or has_global_hooks()

    def is_new(self, module: nn.Module) -> bool | None:
        """Whether its own dropout belongs to what trains. None if it holds no values to tell by.

        That is so where nothing in it is frozen, and in a layer with an adapter beside its base.
        """
        if id(module) not in self._new:
            trains = [value.requires_grad for value in module.parameters()]
            adapted = "base_layer" in own_modules(module) and any(trains)
            self._new[id(module)] = (adapted or all(trains)) if trains else None
        return self._new[id(module)]

    def path_of(self, tensor: Tensor) -> str:
        """The path of the model's value that a tensor is or views, or ""."""
        found = self.tensors.get(id(tensor)) or self.tensors.get(id(base_of(tensor)))
        return found[1] if found else ""

    def frozen_layers(self, module: nn.Module) -> list[nn.Module]:
        """All the layers of a module in which nothing trains or moves, else none."""
        if id(module) not in self._frozen:
            trains = any(p.requires_grad for p in module.parameters())
            self._frozen[id(module)] = [] if trains else list(module.modules())
        layers = self._frozen[id(module)]
        moves = (isinstance(m, NormBase) and m.training and m.track_running_stats for m in layers)
        return [] if any(moves) else layers

    def running(self) -> str:
        """The path of the layer whose code is running, read off the stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "forward":
                found = self.modules.get(id(frame.f_locals.get("self")))
                if found:
                    return found[1]
            frame = frame.f_back
        return ""


def _is_own(code: object) -> bool:
    """Whether a class or a function is the user's."""
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    return package not in _LIBRARIES


def _is_stock(module: nn.Module) -> bool:
    ours = type(module).__module__.startswith(("torch.nn.modules.", "unifreeze_torch."))
    ours = ours and not getattr(vars(module).get("_wiring"), "custom", False)
    hooks = post_hooks(module), backward_hooks(module), backward_pre_hooks(module)
    hooked = any(hooks) or (pre_hooks(module) and not only_held(module))
    listened = (gradient_hooks(p) or accumulation_hooks(p) for p in module.parameters(False))
    functions = (v for k, v in vars(module).items() if callable(v) and k not in _OURS)
    return ours and not (hooked or any(listened) or any(functions))


def _refusal(module: nn.Module) -> str:
    if is_compiled(module):
        return "it, or one of its layers, is compiled"
    if is_fsdp(module) or FSDP1_CHILD in own_modules(module):
        return "FSDP gathers each layer's values only while it runs"
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        return "DataParallel runs copies of it"
    return ""
