"""What the core's wirings do with tensors. `torch.fx` can trace all of it."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from unifreeze.backend import Ops, Wiring


class TorchOps(Ops):
    plain = True

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def add_update(self, x: Any, update: Any) -> Any:
        total = x + update
        return total if total.dtype is x.dtype else total.type_as(x)

    def scale(self, x: Any, factor: float) -> Any:
        return x * factor

    def flatten(self, x: Any, start: int) -> Any:
        return x.flatten(start)

    def first_token(self, x: Any) -> Any:
        return x[:, 0]

    def mean_token(self, x: Any, mask: Any | None) -> Any:
        if mask is None:
            return x.mean(1)
        weights = (mask != 0).unsqueeze(-1).type_as(x)
        return (x * weights).sum(1) / weights.sum(1).clamp(min=1)


class CopyingOps(TorchOps):
    """Gives a `Module`'s code copies of its values, its inputs and its layers' results.

    On other engines `x += y` makes a new array. On torch it writes to `x`, which may be a weight.
    """

    plain = False

    def lift(self, array: Any) -> Any:
        return array.clone() if isinstance(array, Tensor) else array

    def lower(self, array: Any) -> Any:
        return array


def writes_in_place(wiring: Wiring) -> bool:
    """Whether a user's `Module` has a statement such as `x += y`, also in a function that it calls.

    Only then are copies worth their time.
    """
    if not wiring.custom or not hasattr(wiring, "module"):
        return False
    members = [member for cls in wiring.module.__mro__ for member in vars(cls).values()]
    waiting, seen = [*members, *getattr(wiring, "settings", {}).values()], set()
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
