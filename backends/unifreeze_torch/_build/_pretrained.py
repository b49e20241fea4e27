"""transformers' `save_pretrained` on a model that holds our layers.

`from_pretrained` knows only the plain layers, and would draw random values for their weights.
"""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import nn

from unifreeze_torch._build._group import Group
from unifreeze_torch._internals import own_modules

_WRAPPED = "_unifreeze_keeps_adapters"


def keep_adapters_in_saves(low_rank: type) -> None:
    """From now on a save also holds each adapted layer merged, under the plain layer's names.

    The adapters stay in the file, since transformers' Trainer resumes from it.
    """
    home = sys.modules.get("transformers.modeling_utils")
    if home is None or hasattr(plain := home.PreTrainedModel.save_pretrained, _WRAPPED):
        return

    @functools.wraps(plain)
    def save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
        if any(isinstance(module, Group) for module in model.modules()):
            given = options.get("state_dict")
            state = dict(model.state_dict() if given is None else given)
            options["state_dict"] = state | _merged(model, low_rank)
        return plain(model, *args, **options)

    setattr(save_pretrained, _WRAPPED, True)
    home.PreTrainedModel.save_pretrained = save_pretrained


def _merged(model: Any, low_rank: type) -> dict[str, Any]:
    merged, lost = dict[str, Any](), []
    uses = [id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False)]
    for path, group in model.named_modules(remove_duplicate=False):
        if not isinstance(group, Group):
            continue
        base: Any = own_modules(group).get("base_layer")
        adapts = isinstance(group, low_rank) and not isinstance(base, nn.Identity)
        if adapts and uses.count(id(base.weight)) == 1:
            names = (name for name in ("weight", "bias") if getattr(base, name, None) is not None)
            merged |= {f"{path}.{name}": getattr(group, name).detach().clone() for name in names}
            merged[f"{path}.lora_scale"] = torch.tensor(vars(group)["_wiring"].scale)
        elif any(True for _ in group.parameters()):
            lost.append(path)
    if lost:
        warnings.warn(
            f'from_pretrained cannot rebuild "{lost[0]}", so it will open another model than this '
            "one. Keep this one with block.save(path), and open it with block.load_weights.",
            stacklevel=3,
        )
    return merged
