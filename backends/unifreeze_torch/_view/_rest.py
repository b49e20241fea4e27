"""What a module's `state_dict` holds beside its tensors: packed weights, and extra state."""

from functools import cache
from typing import Any

import torch
from torch import nn

from unifreeze.backend import map_leaves
from unifreeze.backend._rest import Rest
from unifreeze_torch._arrays import copy_of, to_tensor
from unifreeze_torch._internals import (
    load_own_state,
    own_buffers,
    own_parameters,
    own_state,
    per_channel_quantized,
    per_tensor_quantized,
    saves_its_own_way,
    state_hooks,
)

_TAG = "__torch__"  # marks a dict that stands for one of torch's objects


def rest_of(module: nn.Module) -> Rest | None:
    cls: type = module.__class__
    may_have_more = _saves_more(cls) or state_hooks(module)
    return TorchRest(module) if may_have_more and _others(module) else None


@cache
def _saves_more(cls: type[nn.Module]) -> bool:
    return saves_its_own_way(cls) or cls.get_extra_state is not nn.Module.get_extra_state


def _others(module: nn.Module) -> dict[str, object]:
    """The entries of a module's own state that are no parameter and no buffer."""
    saved = own_state(module)
    tensors = {*own_parameters(module).keys(), *own_buffers(module).keys()}
    others = {name: part for name, part in saved.items() if name not in tensors}
    if state_hooks(module):  # which may add entries, or only rename some
        known = set(saved)
        for name, child in module.named_children():
            known.update(child.state_dict(prefix=f"{name}.", keep_vars=True))
        held = set(map(id, (*module.parameters(), *module.buffers())))
        whole = module.state_dict(keep_vars=True).items()
        others |= {name: part for name, part in whole if name not in known and id(part) not in held}
    return others


class TorchRest(Rest):
    def get(self) -> object:
        return map_leaves(_plain, _others(self._owner))

    def put(self, tree: object) -> None:
        module = self._owner
        if state_hooks(module):
            module.load_state_dict(module.state_dict() | _native(tree), strict=False)
            return
        load_own_state(module, own_state(module) | _native(tree))


def _plain(leaf: object) -> object:
    """One of torch's objects as arrays and JSON data."""
    if isinstance(leaf, torch.dtype):
        return {_TAG: "dtype", "name": str(leaf).removeprefix("torch.")}
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if not leaf.is_quantized:
        return {_TAG: "tensor", "data": copy_of(leaf)}
    if leaf.qscheme() == torch.per_tensor_affine:
        parts = [leaf.int_repr(), leaf.q_scale(), leaf.q_zero_point()]
        return {_TAG: "per_tensor", "parts": map_leaves(_plain, parts)}
    parts = [leaf.int_repr(), leaf.q_per_channel_scales(), leaf.q_per_channel_zero_points()]
    return {_TAG: "per_channel", "parts": map_leaves(_plain, [*parts, leaf.q_per_channel_axis()])}


def _native(part: object) -> Any:
    """The inverse of `_plain`, for a whole tree."""
    if isinstance(part, list | tuple):
        return type(part)(map(_native, part))
    if not isinstance(part, dict):
        return part
    if _TAG not in part:
        return {key: _native(each) for key, each in part.items()}
    if part[_TAG] == "tensor":
        return to_tensor(part["data"])
    if part[_TAG] == "dtype":
        return {n: t for n, t in vars(torch).items() if type(t) is torch.dtype}[part["name"]]
    make = {"per_tensor": per_tensor_quantized, "per_channel": per_channel_quantized}
    return make[part[_TAG]](*_native(part["parts"]))
