"""PEFT's `save_pretrained` on a model whose base trains too.

PEFT saves only its adapters, but it loads whatever their file holds. So the base's values that
have changed are added to that file. Their keys go into the `auto_mapping` of the adapter's config,
which PEFT loads too, so that a later run knows them from the base's other values.
"""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import safetensors.torch
import torch
from torch import Tensor, nn

from unifreeze import CheckpointError

if TYPE_CHECKING:
    from peft import PeftModel

_CONFIG = "adapter_config.json"
_BASE_KEYS = "unifreeze_base_values"
_SAVED_TOO = "modules_to_save", "trainable_tokens", "prompt_encoder"  # beside its adapters
_kept: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()  # keys of a `state_dict`


def left_out_by_peft(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a model's tensors that its `save_pretrained` would leave out."""
    is_peft = _is_peft(model)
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
    """From now on, the saves of a PeftModel also hold these tensors, and any that it came with."""
    if _is_peft(model):
        wanted = set(map(id, tensors))
        state = model.state_dict(keep_vars=True)
        _kept_keys(model).update(key for key, tensor in state.items() if id(tensor) in wanted)


def prepare_to_resume(model: nn.Module, folder: Path) -> None:
    """Refuses a checkpoint that would leave changed base values in a PeftModel as they are."""
    if not _is_peft(model):
        return
    saved: set[str] = set()
    for file in (*folder.glob(_CONFIG), *folder.glob(f"*/{_CONFIG}")):
        saved |= _base_keys(json.loads(file.read_text("utf-8")).get("auto_mapping"))
    kept = _kept_keys(model)
    if later := kept - saved:
        raise CheckpointError(
            f'"{min(later)}" has trained since this checkpoint, which holds no earlier copy of '
            "it. Make the model anew from its base, and resume with that."
        )
    kept |= saved


def _is_peft(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def _base_keys(auto_mapping: Mapping[str, Iterable[str]] | None) -> set[str]:
    return set(auto_mapping.get(_BASE_KEYS, ())) if auto_mapping else set()


def _kept_keys(model: "PeftModel") -> set[str]:
    """The live set of the base's keys that a model's saves hold."""
    _wrap(sys.modules["peft"].PeftModel)
    kept = _kept.setdefault(model, set())
    for config in model.peft_config.values():
        kept |= _base_keys(config.auto_mapping)
    return kept


@cache
def _wrap(cls: "type[PeftModel]") -> None:
    plain: Callable[..., None] = cls.save_pretrained

    @wraps(plain)
    def save_pretrained(model: "PeftModel", *args: object, **options: object) -> None:
        plain(model, *args, **options)
        call = signature(plain).bind(model, *args, **options)
        call.apply_defaults()
        given = call.arguments
        if not (_kept_keys(model) and given["is_main_process"]):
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
    config = json.loads((folder / _CONFIG).read_text("utf-8"))
    config["auto_mapping"] = (config.get("auto_mapping") or {}) | {_BASE_KEYS: sorted(values)}
    (folder / _CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
