"""A module that runs one of the core's wirings over its children."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unifreeze.backend import Children, Wiring, input_names, main_output, map_leaves
from unifreeze.backend.bundled import refuse_taken
from unifreeze_torch._build._widening import Linear
from unifreeze_torch._ops import TorchOps
from unifreeze_torch._view._pins import only_held
from unifreeze_torch._view._view import unwrap
from unifreeze_torch._widened import WIDENS, wide

_HOOKS = "forward", "forward_pre", "backward", "backward_pre"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in _HOOKS]


class Group(nn.Module):
    def __init__(self, wiring: Wiring, children: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._wiring = wiring
        for name, child in children.items():
            refuse_taken(self, name, "A torch module")
            self.add_module(name, child)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        watched = torch.compiler.is_compiling() or torch._C._is_torch_function_mode_enabled()
        direct = not (watched or any(GLOBAL_HOOKS))
        if direct and self._wiring.sequential and len(inputs) == 1 and not named:
            return _chain(self, inputs[0])
        return self._wiring.forward(_OPS, _Members(self, direct), *inputs, **named)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def _get_name(self) -> str:
        return self._wiring.label


def _chain(group: Group, given: Any) -> Any:
    x = given
    for child in group._modules.values():
        x = _call(child, x if type(x) is Tensor or x is given else main_output(x))
    return x


def _call(layer: Any, x: Any, /, *more: Any, **named: Any) -> Any:
    """`layer(x, ...)`, without `Module.__call__` where that would only run the class's `forward`.

    The detour costs ResNet-18's and MiniLM's small steps 1 to 2%. A tracer's input is no Tensor.
    """
    own, cls = layer.__dict__, type(layer)  # a module's attributes are slow to look up
    if (
        type(x) is not Tensor
        or own["_forward_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or (own["_forward_pre_hooks"] and not only_held(layer))
        or "_compiled_call_impl" in own
        or cls.__call__ is not nn.Module.__call__
    ):
        return layer(x, *more, **named)
    if "forward" in own:
        return layer.forward(x, *more, **named)
    if cls is Group:
        if own["_wiring"].sequential and not (more or named):
            return _chain(layer, x)
        return own["_wiring"].forward(_OPS, _Members(layer, True), x, *more, **named)
    if not (more or named):
        held = own["_parameters"]
        if cls is nn.Linear and "weight" in held and "bias" in held:
            return nn.functional.linear(x, held["weight"], held["bias"])
        if cls is nn.LayerNorm and "weight" in held and "bias" in held:
            return torch.layer_norm(
                x, own["normalized_shape"], held["weight"], held["bias"], own["eps"]
            )
        if cls is nn.Dropout and not (own["p"] and own["training"]):
            return x
    return layer.forward(x, *more, **named)


class _Members(Children):
    def __init__(self, group: Any, direct: bool = False) -> None:
        self._group, self._modules, self._direct = group, group._modules, direct

    def names(self) -> tuple[str, ...]:
        return tuple(self._modules)

    def inputs(self, name: str) -> tuple[str, ...]:
        child = unwrap(self._modules[name])
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        return input_names(type(child).forward)

    def native(self, name: str) -> Any:
        return self._modules[name]

    def values(self) -> Mapping[str, Any]:
        group = self._group
        names = *group._parameters, *group._buffers
        values = {name: getattr(group, name) for name in names} if names else {}
        if values and WIDENS in vars(group) and isinstance(group, Group):
            # `ops.matmul` widens a linear layer's matrix, and keeps no copy.
            return values if group._wiring.kind == "linear" else map_leaves(wide, values)
        return values

    def matrix(self, name: str) -> Any:
        child = self._modules[name]
        plain = type(child) in (nn.Linear, Linear) and child.bias is None
        hooks = (vars(m)[f"_{kind}_hooks"] for m in (child, self._group) for kind in _HOOKS)
        seen = any(hooks) or any(GLOBAL_HOOKS) or "forward" in vars(child)
        return child.weight if plain and not seen else None

    def inside(self, name: str) -> tuple[Wiring | None, Children]:
        child = unwrap(self._modules[name])
        return vars(child).get("_wiring"), _Members(child, self._direct)

    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        child = self._modules[name]
        return (
            _call(child, *inputs, **named) if self._direct and inputs else child(*inputs, **named)
        )


_OPS = TorchOps()
