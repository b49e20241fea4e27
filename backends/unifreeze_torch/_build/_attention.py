"""LoRA on the projections that `MultiheadAttention` keeps as bare tensors, not as layers."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from unifreeze.backend import LinearForm
from unifreeze_torch._build._updated_weight import require_replaceable, stands_for, updated_weight
from unifreeze_torch._internals import own_modules, own_parameters

_NAMES = "q_proj", "k_proj", "v_proj"
_PLAIN = "_unifreeze_plain_class"


def projections_of(module: Any) -> Mapping[str, LinearForm]:
    if not isinstance(module, nn.MultiheadAttention):
        return {}
    width, held = module.embed_dim, own_parameters(module)
    if held.get("in_proj_weight") is not None:
        form = partial(LinearForm, "in_proj_weight", width, width)
        return {name: form(first=at * width) for at, name in enumerate(_NAMES)}
    weights = ((name, held.get(f"{name}_weight")) for name in _NAMES)
    return {n: LinearForm(f"{n}_weight", w.shape[1], width) for n, w in weights if w is not None}


def attach(module: Any, name: str, adapter: Any) -> None:
    """Its code reads those tensors, so it gets a subclass in which they come with the update."""
    if adapter is None:
        del own_modules(module)[name]
    else:
        own_modules(module)[name] = adapter.to(module.out_proj.weight.device).train(module.training)
    base = vars(type(module)).get(_PLAIN, type(module))
    module.__class__ = _adapted_class(base) if own_modules(module).keys() & _NAMES else base


@cache
def _adapted_class(base: type) -> type:
    def reduce(module: Any, protocol: int) -> Any:
        return _revive, (base,), module.__getstate__()

    def assign(module: Any, name: str, value: object) -> None:
        if name in names:
            weight = own_parameters(module)[name]
            if stands_for(value, weight):
                return
            require_replaceable(weight, value, partial(_with_updates, name, module))
        super(adapted, module).__setattr__(name, value)

    names = "in_proj_weight", *(f"{name}_weight" for name in _NAMES)
    members: dict[str, Any] = {name: _weight_property(name) for name in names}
    members |= {
        _PLAIN: base,
        "__reduce_ex__": reduce,
        "__setattr__": assign,
        "__module__": __name__,
    }
    adapted: Any = type(base.__name__, (base,), members)
    return adapted


def _revive(base: type) -> Any:
    return object.__new__(_adapted_class(base))


def _weight_property(name: str) -> property:
    def read(module: Any) -> Any:  # torch 2.6 compiles no property that is made of a `partial`
        return updated_weight(own_parameters(module)[name], partial(_with_updates, name, module))

    return property(read)


def _with_updates(name: str, module: Any, weight: Any) -> Any:
    adapters = own_modules(module)
    parts = [
        adapters[key].updated(rows) if key in adapters else rows
        for key, form in projections_of(module).items()
        if form.weight == name
        for rows in [weight[form.first : form.first + form.outputs]]
    ]
    return torch.cat(parts) if parts else weight
