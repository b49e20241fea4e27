"""A module that runs one of the core's wirings over its children."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from unifreeze.backend.bundled import refuse_taken
from unifreeze import EngineError
from unifreeze.backend import Children, Wiring, input_names, main_output
from unifreeze_torch._build._calling import LEAVES, is_bare, may_skip_dispatch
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
        return _run(self, may_skip_dispatch(), inputs, named)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def _get_name(self) -> str:
        return self._wiring.label


def _run(group: Group, direct: bool, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
    if direct and group._wiring.sequential and len(inputs) == 1 and not named:
        return _chain(group, inputs[0])
    return group._wiring.forward(_OPS, _Members(group, direct), *inputs, **named)


def _chain(group: Group, given: Any) -> Any:
    """A sequential wiring, without the microseconds a layer that show in a model of small ones."""
    x = given
    for child in group._modules.values():
        if type(x) is not Tensor:
            x = child(x if x is given else main_output(x))
        elif (leaf := LEAVES.get(type(child))) and is_bare(child):
            x = leaf(child, x)
        elif type(child) is Group and child._wiring.sequential and is_bare(child):
            x = _chain(child, x)
        else:
            x = child(x)
    return x


class _Members(Children):
    def __init__(self, group: Group, direct: bool = False) -> None:
        self._modules, self._direct = group._modules, direct

    def names(self) -> tuple[str, ...]:
        return tuple(self._modules)

    def inputs(self, name: str) -> tuple[str, ...]:
        child = self._modules[name]
        if type(child) is not Group and type(child) not in LEAVES:
            child = unwrap(child)
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        return input_names(type(child).forward)

    def native(self, name: str) -> Any:
        return self._modules[name]

    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        child = self._modules[name]
        if self._direct and inputs and type(inputs[0]) is Tensor and is_bare(child):
            if type(child) is Group:
                return _run(child, True, inputs, named)
            if (leaf := LEAVES.get(type(child))) and len(inputs) == 1 and not named:
                return leaf(child, inputs[0])
        return child(*inputs, **named)


_OPS = TorchOps()
