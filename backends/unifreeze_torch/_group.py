"""A module that runs one of the core's wirings over its children."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from unifreeze import EngineError
from unifreeze.backend import Children, Wiring, input_names, main_output
from unifreeze_torch._ops import TorchOps
from unifreeze_torch._view import unwrap


class Group(nn.Module):
    def __init__(self, wiring: Wiring, children: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._wiring = wiring
        for name, child in children.items():
            if hasattr(self, name):
                raise EngineError(f'A torch module has its own "{name}". Rename that layer.')
            self.add_module(name, child)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != 1 or not self._wiring.sequential:
            return self._wiring.forward(_OPS, _Members(self), *inputs, **named)
        # A wiring costs microseconds a layer, which shows in a deep model of small layers.
        x = given = inputs[0]
        direct = not _hooked()
        for child in self._modules.values():
            x = x if type(x) is Tensor or x is given else main_output(x)
            x = child.forward(x) if direct and type(x) is Tensor and _is_bare(child) else child(x)
        return x

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def _get_name(self) -> str:
        return self._wiring.label


def _is_bare(module: nn.Module) -> bool:
    """Whether calling a module would do nothing but run its `forward`."""
    return type(module) in _ORDINARY and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
    )


class _Members(Children):
    def __init__(self, group: Group) -> None:
        self._modules = group._modules

    def names(self) -> tuple[str, ...]:
        return tuple(self._modules)

    def inputs(self, name: str) -> tuple[str, ...]:
        child = self._modules[name]
        if type(child) not in _ORDINARY:
            child = unwrap(child)
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        return input_names(type(child).forward)

    def native(self, name: str) -> Any:
        return self._modules[name]

    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        child = self._modules[name]
        if not (inputs and type(inputs[0]) is Tensor and _is_bare(child)) or _hooked():
            return child(*inputs, **named)
        if type(child) is nn.Dropout and not (child.p and child.training):
            return inputs[0]
        return child.forward(*inputs, **named)


_OPS = TorchOps()
_hooked = nn.modules.module._has_any_global_hook
_ORDINARY = {Group, nn.Linear, nn.LayerNorm, nn.ReLU, nn.GELU, nn.Tanh, nn.Dropout, nn.Identity}
