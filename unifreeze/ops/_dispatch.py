"""From an operation's operands to the engine that computes it. There is no current engine."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from unifreeze._dtypes import numpy_type
from unifreeze._engines import probe, registered
from unifreeze._errors import DataError, EngineError
from unifreeze.backend import Array, Arrays, Backend
from unifreeze.backend._arrays import NumpyArrays, array_owners

A = TypeVar("A", bound=Array)  # the array of one engine, or NumPy's
Operand = Array | float  # NumPy's arrays and plain numbers mix with any engine's arrays

_NUMPY = "NumPy", NumpyArrays()
_CONSTANTS = np.ndarray, np.generic, list, tuple


def prepared(name: str, operands: Sequence[object]) -> tuple[Callable[..., Any], list[Any]]:
    """An engine's form of an operation, and the operands with NumPy's among them converted."""
    found = like = None
    has_constants = False
    for operand in operands:
        if isinstance(operand, _CONSTANTS):
            has_constants = True
        elif owner := _owner_of(operand, name):
            if found and owner[0] != found[0]:
                raise DataError(f"uf.ops.{name} got arrays of both {found[0]} and {owner[0]}.")
            found = owner
            like = operand
    engine, arrays = found or _NUMPY
    method = getattr(arrays, name, None)
    if method is None:
        raise EngineError(f"The {engine} backend lacks uf.ops.{name}. Use another engine.")
    if not has_constants:
        return method, list(operands)
    return method, [
        arrays.convert(np.asarray(x), like) if isinstance(x, _CONSTANTS) else x for x in operands
    ]


def run(name: str, operands: Sequence[object], *options: object) -> Any:
    """Compute an operation on the engine of its operands."""
    method, operands = prepared(name, operands)
    return method(*operands, *options)


def offers(operand: object, name: str) -> bool:
    """Whether an operand's engine has its own form of an operation that the core can also make."""
    owner = None if isinstance(operand, _CONSTANTS) else _owner_of(operand, name)
    _, arrays = owner or _NUMPY
    return hasattr(arrays, name)


def groups_heads(array: Array) -> bool:
    """Whether the attention of this array's engine takes keys of fewer heads than the query."""
    owner = array_owners.get(type(array))
    return owner is not None and owner[1].groups_heads


def type_name(dtype: object) -> str:
    """NumPy's name for a type that is given by name, or as any engine's own."""
    try:
        return numpy_type(dtype if isinstance(dtype, type) else str(dtype).split(".")[-1]).name
    except TypeError:
        raise DataError(
            f'{dtype!r} is no type. Give a name such as "float32", or x.dtype.'
        ) from None


def _owner_of(operand: object, name: str) -> tuple[str, Arrays] | None:
    cls = type(operand)
    if cls in array_owners:
        return array_owners[cls]
    for engine in filter(sys.modules.__contains__, registered()):
        backend = probe(engine)
        if isinstance(backend, Backend) and backend.arrays and backend.arrays.owns(operand):
            return array_owners.setdefault(cls, (engine, backend.arrays))
    raise EngineError(
        f"uf.ops.{name} got a {cls.__name__}, which no backend here computes with. "
        "Pass an engine's array, a NumPy array or a number."
    )
