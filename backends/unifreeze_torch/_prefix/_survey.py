"""What is read off a model once, for as long as its layers and its policy stay the same."""

import sys
from itertools import chain
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from unifreeze_torch._build._group import GLOBAL_HOOKS
from unifreeze_torch._prefix._origins import storage_of
from unifreeze_torch._shards import is_fsdp
from unifreeze_torch._view._pins import only_held
from unifreeze_torch._view._view import unwrap

_OURS = "train", "reset_running_stats", "_wiring"  # the functions that we put on a module


class Survey:
    """`sealed` says that no code of the user's runs between two calls of the model."""

    def __init__(self, model: nn.Module, sealed: bool) -> None:
        self._model, self._sealed = model, sealed
        self.modules = {id(m): (m, path) for path, m in unwrap(model).named_modules()}
        tensors = chain(unwrap(model).named_parameters(), unwrap(model).named_buffers())
        self.tensors = {id(tensor): (tensor, path) for path, tensor in tensors}
        self.refusal = next(filter(None, map(_refusal, model.modules())), "")
        self.has_encoder = any(isinstance(m, nn.TransformerEncoder) for m in model.modules())
        convolutions = (m for m in model.modules() if isinstance(m, nn.Conv2d))
        self.convolves = any(not any(p.requires_grad for p in m.parameters()) for m in convolutions)
        self.idle: dict[Any, int] = {}  # kinds of call that gained nothing, and how many since
        self._frozen: dict[int, list[nn.Module]] = {}
        self.recheck()

    def recheck(self) -> None:
        """Where none runs within a call either, nothing can write to a frozen value."""
        self.leaves: dict[int, Any] = {}  # of such values, with their digests, from call to call
        self.keeps_leaves = self._sealed and all(map(_is_stock, self._model.modules()))
        if self.keeps_leaves:
            memories = [storage_of(tensor) for tensor, _ in self.tensors.values()]
            self.keeps_leaves = len(set(memories)) == len(memories) and not any(GLOBAL_HOOKS)

    def path_of(self, tensor: Any) -> str:
        """Of the model's value that a tensor is, or is a view of."""
        found = self.tensors.get(id(tensor)) or self.tensors.get(id(tensor._base))
        return found[1] if found else ""

    def frozen_layers(self, module: nn.Module) -> list[nn.Module]:
        """All the layers of a module in which nothing trains or moves, else none."""
        if id(module) not in self._frozen:
            trains = any(p.requires_grad for p in module.parameters())
            self._frozen[id(module)] = [] if trains else list(module.modules())
        layers = self._frozen[id(module)]
        moves = (isinstance(m, _NormBase) and m.training and m.track_running_stats for m in layers)
        return [] if any(moves) else layers

    def running(self) -> str:
        """The path of the layer whose code is running, read off the stack."""
        frame: Any = sys._getframe()
        while frame is not None:
            if (
                frame.f_code.co_name == "forward"
                and id(me := frame.f_locals.get("self")) in self.modules
            ):
                return self.modules[id(me)][1]
            frame = frame.f_back
        return ""


def _is_stock(module: nn.Module) -> bool:
    ours = type(module).__module__.startswith(("torch.nn.modules.", "unifreeze_torch."))
    ours = ours and not getattr(vars(module).get("_wiring"), "custom", False)
    hooks = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    hooked = any(hooks) or (module._forward_pre_hooks and not only_held(module))
    listened = (
        p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters(False)
    )
    functions = (v for k, v in vars(module).items() if callable(v) and k not in _OURS)
    return ours and not (hooked or any(listened) or any(functions))


def _refusal(module: Any) -> str:
    compiled = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    if compiled or module._compiled_call_impl or "_orig_mod" in module._modules:
        return "it, or one of its layers, is compiled"
    if is_fsdp(module) or "_fsdp_wrapped_module" in module._modules:
        return "FSDP gathers each layer's values only while it runs"
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        return "DataParallel runs copies of it"
    return ""
