"""`save_pretrained` of transformers and diffusers, on a model that holds our layers.

`from_pretrained` knows only the plain layers, and would draw random values for their weights.
So a save holds each adapted layer twice: merged, under the plain layer's names, and in parts,
from which transformers' Trainer resumes.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unifreeze import CheckpointError
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._build._group import Group
from unifreeze_torch._internals import own_modules, shadowed
from unifreeze_torch._view._kinds import is_conv1d
from unifreeze_torch._widened import is_half, wide

State = dict[str, Tensor]

_BASES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}
_WRAPPED = "_unifreeze_keeps_adapters"
_CHECKPOINT = re.compile(r"checkpoint-\d+")  # as transformers' Trainer names its folders
_ROUNDED = 0.25  # the share of an update that 16 bits may lose


def keep_adapters_in_saves(low_rank: type) -> None:
    """From now on, `save_pretrained` writes what opens as the same model, or refuses."""
    for home, name in _BASES.items():
        base = getattr(sys.modules.get(home), name, None)
        if base is not None and not hasattr(base.save_pretrained, _WRAPPED):
            base.save_pretrained = _saving(base.save_pretrained, low_rank)
            base.load_state_dict = _loading(base.load_state_dict, low_rank)


def _saving(plain: Callable[..., object], low_rank: type) -> Callable[..., object]:
    @wraps(plain)
    def save_pretrained(model: nn.Module, *args: object, **options: object) -> object:
        groups = dict(_groups_in(model))
        if not groups:
            return plain(model, *args, **options)
        call = signature(plain).bind(model, *args, **options)
        folder = Path(call.arguments["save_directory"])
        lost = [path for path, group in groups.items() if not _can_merge(group, low_rank)]
        of_transformers = "save_original_format" in call.signature.parameters
        if lost and not (of_transformers and _CHECKPOINT.fullmatch(folder.name)):
            raise CheckpointError(
                f'from_pretrained cannot rebuild "{lost[0]}", and would open another model than '
                "this one. Keep it with block.save(path), and open it with block.load_weights."
            )
        state = call.arguments.pop("state_dict", None) or model.state_dict()
        adapted = {} if lost else groups
        merged = _merged(adapted)
        untied = _are_tied(model, groups)
        if untied:
            state = _apart(state)
        state = state | merged
        if of_transformers:  # its Trainer loads by the model's own names, and passes over others
            call.arguments.setdefault("save_original_format", False)
        with shadowed(model, "state_dict", lambda *_, **__: dict(state)):
            result = plain(*call.args, **call.kwargs)
        config = folder / "config.json"
        if of_transformers and call.arguments.get("is_main_process", True) and config.exists():
            _correct(config, untied, _is_widened(adapted, merged), bool(lost))
        return result

    setattr(save_pretrained, _WRAPPED, True)
    return save_pretrained


def _loading(plain: Callable[..., object], low_rank: type) -> Callable[..., object]:
    """Refuses adapters under other names, which would start anew under `strict=False`."""

    @wraps(plain)
    def load_state_dict(
        model: nn.Module, state_dict: State, *args: object, **options: object
    ) -> object:
        modules = model.named_modules(remove_duplicate=False)
        if paths := {path for path, module in modules if isinstance(module, low_rank)}:
            saved = {key.removesuffix(".lora_scale") for key in state_dict if "lora_scale" in key}
            strays = saved - paths
            unfilled = paths - saved
            if strays and unfilled:
                raise CheckpointError(
                    f'The weights hold an adapter for "{min(strays)}", where the model has none, '
                    f'and none for "{min(unfilled)}". Adapt the layers that were adapted then, or '
                    "open the merged model with from_pretrained."
                )
        return plain(model, state_dict, *args, **options)

    return load_state_dict


def _groups_in(model: nn.Module) -> Iterator[tuple[str, Group]]:
    """Our layers that hold values, by path."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Group) and module.state_dict():
            yield path, module


def _can_merge(group: Group, low_rank: type) -> bool:
    """Whether it is an adapter whose update can become part of its layer's weight."""
    if not isinstance(group, low_rank):
        return False
    base = own_modules(group)["base_layer"]
    weight = getattr(base, "weight", None)
    if weight is None or not (is_ordinary(weight) and weight.is_floating_point()):
        return False
    if not isinstance(base, nn.Linear) or type(base).forward is nn.Linear.forward:
        return True
    # A subclass may do anything with its weight.
    x = torch.linspace(-1, 1, weight.shape[1]).to(weight)[None]
    with torch.no_grad():
        product = (base.forward(x) - base.forward(torch.zeros_like(x))).float().flatten()
        expected = wide(weight) @ wide(x[0])
    return bool((product - expected).abs().sum() <= 0.05 * expected.abs().sum())


@torch.no_grad()
def _merged(adapted: Mapping[str, Any]) -> State:
    """What the plain layers would hold. A weight is float32 where 16 bits would lose its update."""
    merged: State = {}
    for path, group in adapted.items():
        base = group.base_layer
        for name, tensor in base.state_dict().items():
            merged[f"{path}.{name}"] = tensor.to("cpu", copy=True)
        exact = group.updated(wide(base.weight), is_conv1d(base))
        rounded = exact.to(base.weight.dtype)
        keeps = (rounded - exact).abs().sum() <= _ROUNDED * (exact - base.weight).abs().sum()
        merged[f"{path}.weight"] = (rounded if keeps else exact).cpu()
        merged[f"{path}.lora_scale"] = torch.tensor(vars(group)["_wiring"].scale)
    return merged


def _is_widened(adapted: Mapping[str, Any], merged: State) -> bool:
    return any(
        is_half(group.base_layer.weight) and not is_half(merged[f"{path}.weight"])
        for path, group in adapted.items()
    )


def _are_tied(model: nn.Module, groups: Mapping[str, Group]) -> bool:
    """Whether the model uses a value of these layers at a second path."""
    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    return any(uses[id(tensor)] > 1 for group in groups.values() for tensor in group.parameters())


def _apart(state: State) -> State:
    """The state with no tensor under two names, so that none is dropped as a duplicate."""
    uses = Counter(tensor.data_ptr() for tensor in state.values() if is_ordinary(tensor))
    return {
        name: tensor.clone() if is_ordinary(tensor) and uses[tensor.data_ptr()] > 1 else tensor
        for name, tensor in state.items()
    }


def _correct(file: Path, untied: bool, widened: bool, lost: bool) -> None:
    """Makes a saved config say what the weights beside it are."""
    config = json.loads(file.read_text("utf-8"))
    changes: dict[str, object] = {}
    # T5 reads the flag as an order to scale. transformers ties no two tensors that differ.
    if untied and not config.get("is_encoder_decoder"):
        changes["tie_word_embeddings"] = False
    if widened:
        changes["dtype"] = "float32"
    if lost:  # the Trainer resumes from the folder, but from_pretrained asks for this file
        changes["transformers_weights"] = "only-for-resuming.safetensors"
    if changes:
        file.write_text(json.dumps(config | changes, indent=2) + "\n", "utf-8")
