"""Noticing at once that other code rebuilds a layer, since its loop may never call us again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from weakref import ReferenceType, WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from unifreeze import PolicyError
from unifreeze.backend import Layer
from unifreeze.backend._view import rebuilt
from unifreeze_torch._internals import own_buffers, own_modules, own_parameters
from unifreeze_torch._view._pins import holder_of, keep_mode

View = Callable[[nn.Module], Layer]

# What pruning, and the older weight and spectral norms, make of a tensor.
_PARTS = "orig", "v", "g", "u", "mask"
_CHAINS = "_unifreeze_chains"  # a layer's parametrisations, for when torch has dropped them
# For each dict of parametrisations, the layer that it belongs to.
_owners: WeakKeyDictionary[nn.Module, ReferenceType[nn.Module]] = WeakKeyDictionary()


def forebears_of(module: nn.Module) -> Mapping[str, Sequence[str]]:
    """For each of a layer's values, the names that it may have had before a reparametrisation."""
    names = {*own_parameters(module).keys(), *own_buffers(module).keys()}
    found: dict[str, Sequence[str]] = {}
    for name in names:
        stem, _, suffix = name.rpartition("_")
        if suffix in _PARTS and stem not in names:
            found[name] = stem, f"{stem}_orig"
        else:  # the reparametrisation may have been removed
            found[name] = [old for part in _PARTS if (old := f"{name}_{part}") not in names]
    if nn.utils.parametrize.is_parametrized(module):
        for name, chain in own_modules(module)["parametrizations"].items():
            # The parameters of the parametrisations themselves are new, as an adapter's are.
            held = [*chain.named_parameters(recurse=False), *chain.named_buffers()]
            found |= {f"parametrizations.{name}.{path}": (name,) for path, _ in held}
    return found


@cache
def listen(view: View) -> None:
    """From now on, hears of every child, buffer and parameter that any module is given."""
    # This loads the core's listener for `rebuilt`, which a process that only unpickles lacks.
    from unifreeze import Block  # noqa: F401

    nn.modules.module.register_module_module_registration_hook(partial(_new_child, view))
    nn.modules.module.register_module_buffer_registration_hook(partial(_new_buffer, view))
    nn.modules.module.register_module_parameter_registration_hook(partial(_new_tensor, view))


def _new_child(view: View, parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if name == "parametrizations" and isinstance(new, nn.ModuleDict):
        _owners[new] = ref(parent)
    elif (owner := _owner_of(parent)) is not None:
        own_modules(parent)[name] = new  # which torch is about to do
        layer = view(owner)
        vars(layer.inner).setdefault(_CHAINS, {})[name] = new
        rebuilt(layer, layer)
    old = own_modules(parent).get(name) if isinstance(own_modules(parent), dict) else None
    if old is None or new is None or old is new or torch.compiler.is_compiling():
        return
    rebuilt(view(old), view(new))
    olds = dict(old.named_modules())
    for path, module in new.named_modules():
        keep_mode(olds.get(path, module), module)


def _owner_of(module: nn.Module) -> nn.Module | None:
    """The layer whose dict of parametrisations this is, if it is one."""
    return _owners[module]() if isinstance(module, nn.ModuleDict) and module in _owners else None


def _new_tensor(view: View, module: nn.Module, name: str, new: Tensor | None) -> None:
    """Keeps a rebuilt Parameter frozen, since a new one always requires a gradient."""
    if torch.compiler.is_compiling() or new is None:
        return
    _take_back(view, module, name)
    layer = view(module)
    if not layer.notes.records:
        return
    old = own_parameters(module).get(name)
    if old is None and not name.endswith("_g"):  # weight norm's pair is whole once _v is there
        own_parameters(module)[name] = new  # which torch is about to do
        rebuilt(layer, layer)
    elif old is not None and new.requires_grad and not old.requires_grad and _repeats(new, old):
        new.requires_grad = False


def _new_buffer(view: View, module: nn.Module, name: str, new: Tensor | None) -> None:
    if torch.compiler.is_compiling() or new is None:
        return
    _take_back(view, module, name)  # torch makes a buffer of a frozen weight that is plain again
    if name == "running_mean":
        _refuse_reset(module, new)
    # A new norm is given an old one's tensors. This one comes last.
    if name != "num_batches_tracked" or name not in own_buffers(module):
        return
    old = holder_of(name, new)
    if old is not None and old is not module:
        own_buffers(module)[name] = new  # which torch is about to do
        rebuilt(view(old), view(module))
        keep_mode(old, module)


def _refuse_reset(module: nn.Module, new: torch.Tensor) -> None:
    """Refuses zeros for frozen statistics, as Lightning's StochasticWeightAveraging assigns."""
    old = own_buffers(module).get("running_mean")
    if old is None or holder_of("running_mean", old) is not module or old.is_meta or new.is_meta:
        return
    if not nn.parameter.is_lazy(old) and old.shape == new.shape and old.any() and not new.any():
        raise PolicyError(
            f"Other code is about to reset the frozen statistics of {module}. Unfreeze them first. "
            "Under Lightning's StochasticWeightAveraging, a FreezeCallback holds them instead."
        )


def _take_back(view: View, module: nn.Module, name: str) -> None:
    """Moves the record of a removed parametrisation to where the plain weight will look for it."""
    chain = vars(module).get(_CHAINS, {}).pop(name, None)
    if chain is None:
        return
    records = view(chain).notes.records
    last = {f"{name}_orig": records[key] for key in records.keys() & {"original", "original1"}}
    layer = view(module)
    layer.keep(replace(layer.notes, records={**layer.notes.records, **last}))


def _repeats(new: Tensor, old: Tensor) -> bool:
    """Whether it holds the old values, but for rows that were added or dropped at the end."""
    if not all(type(t) is nn.Parameter and not t.is_meta for t in (new, old)):
        return False
    shared = tuple(slice(min(sizes)) for sizes in zip(new.shape, old.shape, strict=False))
    return new.ndim == old.ndim and torch.equal(new.data[shared], old.data[shared].to(new))
