"""A module that runs one of the core's wirings over its children."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from unifreeze.backend import Children, Wiring, input_names, main_output, map_leaves
from unifreeze.backend._refusals import refuse_taken
from unifreeze.backend._settings import refuse_setting
from unifreeze_torch._build._widening import Linear
from unifreeze_torch._internals import (
    has_global_hooks,
    has_hooks,
    own_buffers,
    own_modules,
    own_parameters,
)
from unifreeze_torch._ops import CopyingOps, TorchOps, writes_in_place
from unifreeze_torch._view._view import unwrap
from unifreeze_torch._widened import WIDENS, wide


class Group(nn.Module):
    _writes = False  # its code, or a child's, has the likes of `x += y`

    def __init__(self, wiring: Wiring, children: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._wiring = wiring
        for name, child in children.items():
            refuse_taken(self, name, "A torch module")
            self.add_module(name, child)
        below = (module for module in self.modules() if isinstance(module, Group))
        self._writes = writes_in_place(wiring) or any(group._writes for group in below)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if not self._wiring.sequential or named or len(inputs) != 1:
            ops = _COPYING if self._writes and self._wiring.custom else _OPS
            return self._wiring.forward(ops, _Members(self), *inputs, **named)
        # The wiring's own loop, which hands on further inputs, would show in a small model's step.
        (x,) = inputs
        for child in own_modules(self).values():
            x = child(x if type(x) is Tensor or x is inputs[0] else main_output(x))
        return x

    def __setattr__(self, name: str, value: object) -> None:
        refuse_setting(self, name)
        super().__setattr__(name, value)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(own_modules(self).values())

    def _get_name(self) -> str:
        return self._wiring.label


class _Members(Children):
    def __init__(self, group: Any) -> None:
        self._group, self._children = group, own_modules(group)

    def names(self) -> tuple[str, ...]:
        return tuple(self._children)

    def inputs(self, name: str) -> tuple[str, ...]:
        child = unwrap(self._children[name])
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        return input_names(type(child).forward)

    def native(self, name: str) -> Any:
        return self._children[name]

    def values(self) -> Mapping[str, Any]:
        group = self._group
        names = *own_parameters(group), *own_buffers(group)
        values = {name: getattr(group, name) for name in names} if names else {}
        if values and WIDENS in vars(group) and isinstance(group, Group):
            # `ops.matmul` widens a linear layer's matrix, and keeps no copy.
            return values if group._wiring.kind == "linear" else map_leaves(wide, values)
        return values

    def matrix(self, name: str) -> Any:
        child = self._children[name]
        plain = type(child) in (nn.Linear, Linear) and child.bias is None
        seen = has_hooks(child) or has_hooks(self._group) or has_global_hooks()
        seen = seen or "forward" in vars(child)
        return child.weight if plain and not seen else None

    def inside(self, name: str) -> tuple[Wiring | None, Children]:
        child = unwrap(self._children[name])
        return vars(child).get("_wiring"), _Members(child)

    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        return self._children[name](*inputs, **named)


_OPS = TorchOps()
_COPYING = CopyingOps()
