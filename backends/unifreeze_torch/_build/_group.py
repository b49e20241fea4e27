"""A module that runs one of the core's wirings over its children."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from unifreeze.backend.bundled import refuse_taken
from unifreeze import EngineError
from unifreeze.backend import Children, Wiring, input_names, main_output
from unifreeze_torch._ops import TorchOps
from unifreeze_torch._view._view import unwrap


class Group(nn.Module):
    def __init__(self, wiring: Wiring, children: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._wiring = wiring
        for name, child in children.items():
            refuse_taken(self, name, "A torch module")
            self.add_module(name, child)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self._wiring.forward(_OPS, _Members(self), *inputs, **named)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def _get_name(self) -> str:
        return self._wiring.label


class _Members(Children):
    def __init__(self, group: Group) -> None:
        self._modules = group._modules

    def names(self) -> tuple[str, ...]:
        return tuple(self._modules)

    def inputs(self, name: str) -> tuple[str, ...]:
        child = unwrap(self._modules[name])
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        return input_names(type(child).forward)

    def native(self, name: str) -> Any:
        return self._modules[name]

    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        return self._modules[name](*inputs, **named)


_OPS = TorchOps()
