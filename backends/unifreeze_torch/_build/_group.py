"""A module that runs one of the core's wirings over its children."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from unifreeze.backend import Children, Wiring, has_kwargs, input_names, main_output, map_leaves
from unifreeze.backend._refusals import refuse_setting, refuse_taken
from unifreeze_torch._build._widening import Linear
from unifreeze_torch._internals import (
    has_global_hooks,
    has_hooks,
    own_buffers,
    own_modules,
    own_parameters,
)
from unifreeze_torch._ops import CopyingOps, TorchOps
from unifreeze_torch._view._view import unwrap
from unifreeze_torch._widened import WIDENS, wide

_OPS = TorchOps()
_COPYING = CopyingOps()


class Group(nn.Module):
    _writes = False  # its code, or a child's, has the likes of `x += y`

    def __init__(self, wiring: Wiring, children: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._wiring = wiring
        for name, child in children.items():
            refuse_taken(self, name, "A torch module")
            self.add_module(name, child)
        below = (module for module in self.modules() if isinstance(module, Group))
        self._writes = _writes_in_place(wiring) or any(group._writes for group in below)
        if wiring.sequential and wiring.takes_any(_Members(self)):
            # A parent in transformers reads settings off its layers, such as `attention_type`.
            for name, setting in vars(self[0]).items():
                if isinstance(setting, str | int) and name[0] != "_" and not hasattr(self, name):
                    vars(self)[name] = setting

    def forward(self, *inputs: object, **named: object) -> Any:
        if not self._wiring.sequential or named or len(inputs) != 1:
            ops = _COPYING if self._writes and self._wiring.custom else _OPS
            return self._wiring.forward(ops, _Members(self), *inputs, **named)
        # The wiring's own loop, which hands on further inputs, would show in a small model's step.
        (x,) = inputs
        for child in own_modules(self).values():
            x = child(x if type(x) is Tensor or x is inputs[0] else main_output(x))
        return x

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_setting(self, name)
        super().__setattr__(name, value)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(own_modules(self).values())

    def _get_name(self) -> str:
        return self._wiring.label


class _Members(Children):
    def __init__(self, group: nn.Module) -> None:
        self._group = group
        self._children = own_modules(group)

    def names(self) -> tuple[str, ...]:
        return tuple(self._children)

    def inputs(self, name: str) -> tuple[str, ...]:
        child = unwrap(self._children[name])
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        return input_names(type(child).forward)

    def takes_any(self, name: str) -> bool:
        child = unwrap(self._children[name])
        if isinstance(child, Group):
            return child._wiring.takes_any(_Members(child))
        # A whole model of transformers gets the user's inputs, and would ignore a mistyped one.
        return has_kwargs(type(child).forward) and not hasattr(type(child), "save_pretrained")

    def native(self, name: str) -> nn.Module:
        return self._children[name]

    def training(self) -> bool:
        return self._group.training

    def values(self) -> Mapping[str, Tensor]:
        group = self._group
        names = *own_parameters(group), *own_buffers(group)
        values = {name: getattr(group, name) for name in names} if names else {}
        if values and WIDENS in vars(group) and isinstance(group, Group):
            # `ops.matmul` widens a linear layer's matrix, and keeps no copy.
            return values if group._wiring.kind == "linear" else map_leaves(wide, values)
        return values

    def matrix(self, name: str) -> object | None:
        child = self._children[name]
        if type(child) not in (nn.Linear, Linear) or child.bias is not None:
            return None
        if has_hooks(child) or has_hooks(self._group) or has_global_hooks():
            return None
        return None if "forward" in vars(child) else child.weight

    def inside(self, name: str) -> tuple[Wiring | None, Children]:
        child = unwrap(self._children[name])
        return vars(child).get("_wiring"), _Members(child)

    def call(self, name: str, /, *inputs: object, **named: object) -> object:
        return self._children[name](*inputs, **named)


def _writes_in_place(wiring: Wiring) -> bool:
    """Whether a user's `Module` has a statement such as `x += y`, also in a function that it calls.

    Only then are copies worth their time.
    """
    if not wiring.custom or not hasattr(wiring, "module"):
        return False
    members = [member for cls in wiring.module.__mro__ for member in vars(cls).values()]
    waiting = [*members, *getattr(wiring, "settings", {}).values()]
    seen = set()
    while waiting:
        function = waiting.pop()
        for wrapper in ("__func__", "fget", "func"):  # a static method, a property, a partial
            function = getattr(function, wrapper, function)
        if not isinstance(function, FunctionType) or function in seen or _is_library(function):
            continue
        seen.add(function)
        if any(map(_assigns_in_place, _codes_in(function.__code__))):
            return True
        waiting += _named_by(function)
    return False


def _is_library(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in ("unifreeze", "torch", "numpy", "abc")


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


@cache
def _assigns_in_place(code: CodeType) -> bool:
    return any(
        step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        for step in dis.get_instructions(code)
    )


def _named_by(function: FunctionType) -> list[object]:
    """What a function may call: its globals, their members by the same names, and its closure."""
    names = {name for code in _codes_in(function.__code__) for name in code.co_names}
    found = [function.__globals__.get(name) for name in names]
    homes = [each for each in found if inspect.ismodule(each) or inspect.isclass(each)]
    found += [vars(home).get(name) for home in homes for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # its variable has no value yet
            found.append(cell.cell_contents)
    return found
