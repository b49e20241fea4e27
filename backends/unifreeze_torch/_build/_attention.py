"""LoRA on the projections that `MultiheadAttention` keeps as bare tensors, not as layers."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from torch import Tensor, nn

from unifreeze.backend import LinearForm
from unifreeze_torch._build._updated_weight import require_replaceable, stands_for, updated_weight
from unifreeze_torch._internals import own_modules, own_parameters

_NAMES = "q_proj", "k_proj", "v_proj"
_WEIGHTS = "in_proj_weight", *(f"{name}_weight" for name in _NAMES)
_PLAIN = "_unifreeze_plain_class"


def projections_of(module: nn.Module) -> Mapping[str, LinearForm]:
    """Where an attention layer's weights hold its queries', keys' and values' maps."""
    if not isinstance(module, nn.MultiheadAttention):
        return {}
    width = module.embed_dim
    held = own_parameters(module)
    if held.get("in_proj_weight") is not None:
        form = partial(LinearForm, "in_proj_weight", width, width)
        return {name: form(first=at * width) for at, name in enumerate(_NAMES)}
    weights = ((name, held.get(f"{name}_weight")) for name in _NAMES)
    return {n: LinearForm(f"{n}_weight", w.shape[1], width) for n, w in weights if w is not None}


def attach(module: nn.MultiheadAttention, name: str, adapter: nn.Module | None) -> None:
    """Gives a projection an adapter, or with None takes it away."""
    if adapter is None:
        del own_modules(module)[name]
    else:
        own_modules(module)[name] = adapter.to(module.out_proj.weight.device).train(module.training)
    base = vars(type(module)).get(_PLAIN, type(module))
    module.__class__ = _adapted_class(base) if own_modules(module).keys() & _NAMES else base


@cache
def _adapted_class(base: type[nn.Module]) -> type:
    """A subclass whose weights come with their updates, since the layer's code reads them."""
    plain_assign: Callable[..., None] = base.__setattr__

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        return _revive, (base,), module.__getstate__()

    def assign(module: nn.Module, name: str, value: Tensor) -> None:
        if name in _WEIGHTS:
            weight = own_parameters(module)[name]
            if stands_for(value, weight):
                return
            require_replaceable(weight, value, partial(_with_updates, name, module))
        plain_assign(module, name, value)

    members = {_PLAIN: base, "__reduce_ex__": reduce, "__setattr__": assign, "__module__": __name__}
    members |= {name: _weight_property(name) for name in _WEIGHTS}
    return type(base.__name__, (base,), members)


def _revive(base: type) -> nn.Module:
    return object.__new__(_adapted_class(base))


def _weight_property(name: str) -> property:
    # torch 2.6 compiles no property that is made of a `partial`.
    def read(module: nn.Module) -> Tensor:
        return updated_weight(own_parameters(module)[name], partial(_with_updates, name, module))

    return property(read)


def _with_updates(name: str, module: nn.Module, weight: Tensor) -> Tensor:
    adapters = own_modules(module)
    parts = []
    for key, form in projections_of(module).items():
        if form.weight == name:
            rows = weight[form.first : form.first + form.outputs]
            parts.append(adapters[key].updated(rows) if key in adapters else rows)
    return torch.cat(parts) if parts else weight
