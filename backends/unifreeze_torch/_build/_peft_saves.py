"""PEFT's `save_pretrained` on a model whose base trains too.

PEFT saves only its adapters, but it loads whatever their file holds. So the base's values that
have changed are added to that file.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from inspect import signature
from pathlib import Path
from weakref import WeakKeyDictionary

import safetensors.torch
import torch
from torch import Tensor, nn

from unifreeze import CheckpointError

_SAVED_TOO = "modules_to_save", "trainable_tokens", "prompt_encoder"  # beside its adapters
_kept: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()  # keys of a `state_dict`


def left_out_by_peft(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a model's tensors that its `save_pretrained` would leave out."""
    is_peft = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    if not (is_peft or getattr(model, "_hf_peft_config_loaded", False)):
        return {}
    own = getattr(model.base_model, "prefix", "lora_"), *_SAVED_TOO
    state = model.state_dict(keep_vars=True)
    saved = {id(tensor) for key, tensor in state.items() if any(part in key for part in own)}
    left_out = {path: tensor for path, tensor in tensors.items() if id(tensor) not in saved}
    if left_out and not is_peft:
        raise CheckpointError(
            f'"{min(left_out)}" is to change, but after add_adapter or load_adapter transformers '
            "saves only the adapter. Freeze it, or add the adapter with peft.get_peft_model."
        )
    return left_out


def keep_in_saves(model: nn.Module, tensors: Iterable[Tensor]) -> None:
    """From now on, the saves of a PeftModel also hold these tensors."""
    if not (wanted := set(map(id, tensors))):
        return
    _wrap(sys.modules["peft"].PeftModel)
    keys = {key for key, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in wanted}
    _kept.setdefault(model, set()).update(keys)


@cache
def _wrap(cls: type[nn.Module]) -> None:
    plain: Callable[..., None] = cls.save_pretrained

    @wraps(plain)
    def save_pretrained(model: nn.Module, *args: object, **options: object) -> None:
        plain(model, *args, **options)
        call = signature(plain).bind(model, *args, **options)
        call.apply_defaults()
        given = call.arguments
        if model not in _kept or not given["is_main_process"]:
            return
        state = model.state_dict()
        values = {key: state[key].to("cpu", copy=True) for key in _kept[model] & state.keys()}
        for name in given["selected_adapters"] or model.peft_config:
            folder = Path(given["save_directory"], "" if name == "default" else name)
            _add(folder, values, given["safe_serialization"])

    cls.save_pretrained = save_pretrained


def _add(folder: Path, values: Mapping[str, Tensor], safe: bool) -> None:
    if safe:
        file = folder / "adapter_model.safetensors"
        whole = safetensors.torch.load(file.read_bytes())
        whole |= {key: tensor.contiguous() for key, tensor in values.items()}
        safetensors.torch.save_file(whole, file, metadata={"format": "pt"})
    else:
        file = folder / "adapter_model.bin"
        torch.save(torch.load(file, weights_only=True) | values, file)
