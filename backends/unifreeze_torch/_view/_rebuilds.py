"""Noticing at once that other code rebuilds a layer, since its loop may never call us again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from unifreeze import PolicyError
from unifreeze.backend import Layer
from unifreeze.backend._view import rebuilt
from unifreeze_torch._internals import own_buffers, own_modules, own_parameters
from unifreeze_torch._view._pins import holder_of, keep_mode

# What pruning, and the older weight and spectral norms, make of a tensor.
_PARTS = "orig", "v", "g", "u", "mask"
_CHAINS = "_unifreeze_chains"  # a layer's parametrisations, for when torch has dropped them
_owners: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # of each dict of parametrisations


def forebears_of(module: Any) -> Mapping[str, Sequence[str]]:
    names = {*own_parameters(module).keys(), *own_buffers(module).keys()}
    found: dict[str, Sequence[str]] = {}
    for name in names:
        stem, _, suffix = name.rpartition("_")
        if suffix in _PARTS and stem not in names:
            found[name] = stem, f"{stem}_orig"
        else:  # the reparametrisation may have been removed
            found[name] = [old for part in _PARTS if (old := f"{name}_{part}") not in names]
    if nn.utils.parametrize.is_parametrized(module):
        for name, chain in module.parametrizations.items():
            # The parameters of the parametrisations themselves are new, as an adapter's are.
            held = [*chain.named_parameters(recurse=False), *chain.named_buffers()]
            found |= {f"parametrizations.{name}.{path}": (name,) for path, _ in held}
    return found


@cache
def listen(view: Callable[[nn.Module], Layer]) -> None:
    nn.modules.module.register_module_module_registration_hook(partial(_new_child, view))
    nn.modules.module.register_module_buffer_registration_hook(partial(_new_buffer, view))
    nn.modules.module.register_module_parameter_registration_hook(partial(_new_tensor, view))


def _new_child(view: Callable[[Any], Layer], parent: Any, name: str, new: Any) -> None:
    if name == "parametrizations" and isinstance(new, nn.ModuleDict):
        _owners[new] = ref(parent)
    elif isinstance(parent, nn.ModuleDict) and parent in _owners and _owners[parent]() is not None:
        own_modules(parent)[name] = new  # which torch is about to do
        owner = view(_owners[parent]())
        vars(owner.inner).setdefault(_CHAINS, {})[name] = new
        rebuilt(owner, owner)
    old = own_modules(parent).get(name) if isinstance(own_modules(parent), dict) else None
    if old is None or new is None or old is new or torch.compiler.is_compiling():
        return
    rebuilt(view(old), view(new))
    olds = dict(old.named_modules())
    for path, module in new.named_modules():
        keep_mode(olds.get(path, module), module)


def _new_tensor(view: Callable[[Any], Layer], module: Any, name: str, new: Any) -> None:
    """A new Parameter requires a gradient, whatever the one that it was made from did."""
    if torch.compiler.is_compiling() or new is None:
        return
    _take_back(view, module, name)
    if not (layer := view(module)).notes.records:
        return
    old = own_parameters(module).get(name)
    if old is None and not name.endswith("_g"):  # weight norm's pair is whole once _v is there
        own_parameters(module)[name] = new  # which torch is about to do
        rebuilt(layer, layer)
    elif old is not None and new.requires_grad and not old.requires_grad and _repeats(new, old):
        new.requires_grad = False


def _new_buffer(view: Callable[[Any], Layer], module: Any, name: str, new: Any) -> None:
    if torch.compiler.is_compiling() or new is None:
        return
    _take_back(view, module, name)  # torch makes a buffer of a frozen weight that is plain again
    if name == "running_mean":
        _refuse_reset(module, new)
    # A new norm is given an old one's tensors. This one comes last.
    taken = name == "num_batches_tracked" and name in own_buffers(module)
    if taken and (old := holder_of(name, new)) not in (None, module):
        own_buffers(module)[name] = new  # which torch is about to do
        rebuilt(view(old), view(module))
        keep_mode(old, module)


def _refuse_reset(module: nn.Module, new: torch.Tensor) -> None:
    """Lightning's StochasticWeightAveraging forgets statistics by putting zeros in their place."""
    old = own_buffers(module).get("running_mean")
    if old is None or holder_of("running_mean", old) is not module or old.is_meta or new.is_meta:
        return
    if not nn.parameter.is_lazy(old) and old.shape == new.shape and old.any() and not new.any():
        raise PolicyError(
            f"Other code is about to reset the frozen statistics of {module}. Unfreeze them first. "
            "Under Lightning's StochasticWeightAveraging, a FreezeCallback holds them instead."
        )


def _take_back(view: Callable[[Any], Layer], module: Any, name: str) -> None:
    """A weight that is plain again finds its record under a name that it may have had."""
    if (chain := vars(module).get(_CHAINS, {}).pop(name, None)) is not None:
        layer, records = view(module), view(chain).notes.records
        last = {f"{name}_orig": records[key] for key in records.keys() & {"original", "original1"}}
        layer.keep(replace(layer.notes, records={**layer.notes.records, **last}))


def _repeats(new: Any, old: Any) -> bool:
    """Whether it holds the old values, but for rows that were added or dropped at the end."""
    if not all(type(t) is nn.Parameter and not t.is_meta for t in (new, old)):
        return False
    shared = tuple(slice(min(sizes)) for sizes in zip(new.shape, old.shape, strict=False))
    return new.ndim == old.ndim and torch.equal(new.data[shared], old.data[shared].to(new))
