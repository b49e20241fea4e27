"""What a module's `state_dict` holds beside its tensors: packed weights, and extra state."""

from functools import cache
from typing import Any

import torch
from torch import nn

from unifreeze.backend import map_leaves
from unifreeze.backend.bundled import Rest
from unifreeze_torch._arrays import copy_of, to_tensor

_TAG = "__torch__"  # marks a dict that stands for one of torch's objects


def rest_of(module: Any) -> Rest | None:
    may = _saves_more(module.__class__) or module._state_dict_hooks
    return TorchRest(module) if may and _others(module) else None


@cache
def _saves_more(cls: Any) -> bool:
    methods = "_save_to_state_dict", "get_extra_state"
    return any(getattr(cls, name) is not getattr(nn.Module, name) for name in methods)


def _others(module: Any) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    module._save_to_state_dict(saved, "", False)
    tensors = {*module._parameters.keys(), *module._buffers.keys()}
    others = {name: part for name, part in saved.items() if name not in tensors}
    if module._state_dict_hooks:  # which may add entries, or only rename some
        below = (c.state_dict(prefix=f"{n}.", keep_vars=True) for n, c in module.named_children())
        known = set(saved).union(*below)
        held = set(map(id, (*module.parameters(), *module.buffers())))
        whole = module.state_dict(keep_vars=True).items()
        others |= {name: part for name, part in whole if name not in known and id(part) not in held}
    return others


class TorchRest(Rest):
    def get(self) -> Any:
        return map_leaves(_plain, _others(self._owner))

    def put(self, tree: Any) -> None:
        module, state = self._owner, dict[str, Any]()
        if module._state_dict_hooks:
            module.load_state_dict(module.state_dict() | _native(tree), strict=False)
            return
        module._save_to_state_dict(state, "", False)
        version = {"version": module._version}
        module._load_from_state_dict(state | _native(tree), "", version, False, [], [], [])


def _plain(leaf: Any) -> Any:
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


def _native(part: Any) -> Any:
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
    make = {
        "per_tensor": torch._make_per_tensor_quantized_tensor,
        "per_channel": torch._make_per_channel_quantized_tensor,
    }
    return make[part[_TAG]](*_native(part["parts"]))
