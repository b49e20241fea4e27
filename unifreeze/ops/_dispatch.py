"""From an operation's operands to the engine that computes it. There is no current engine."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from unifreeze._dtypes import numpy_type
from unifreeze._engines import probe, registered
from unifreeze._errors import DataError, EngineError
from unifreeze.backend import Arrays, Backend
from unifreeze.backend._arrays import NumpyArrays, array_owners

_NUMPY = NumpyArrays()
_CONSTANTS = np.ndarray, np.generic, list, tuple


def prepared(name: str, operands: Any) -> tuple[Callable[..., Any], list[Any]]:
    """An engine's form of an operation, and the operands with NumPy's among them converted."""
    found, like, mixed = None, None, False
    for operand in operands:
        if isinstance(operand, _CONSTANTS):
            mixed = True
        elif owner := _owner_of(operand, name):
            if found and owner[0] != found[0]:
                raise DataError(f"uf.ops.{name} got arrays of both {found[0]} and {owner[0]}.")
            found, like = owner, operand
    engine, arrays = found or ("NumPy", _NUMPY)
    if (method := getattr(arrays, name, None)) is None:
        raise EngineError(f"The {engine} backend lacks uf.ops.{name}. Use another engine.")
    if not mixed:
        return method, list(operands)
    return method, [
        arrays.convert(np.asarray(x), like) if isinstance(x, _CONSTANTS) else x for x in operands
    ]


def run(name: str, operands: Any, *options: Any) -> Any:
    method, operands = prepared(name, operands)
    return method(*operands, *options)


def type_name(dtype: Any) -> str:
    """Of a name, or of any engine's type."""
    try:
        return numpy_type(dtype if isinstance(dtype, type) else str(dtype).split(".")[-1]).name
    except TypeError:
        raise DataError(
            f'{dtype!r} is no type. Give a name such as "float32", or x.dtype.'
        ) from None


def _owner_of(operand: Any, name: str) -> tuple[str, Arrays] | None:
    if (cls := type(operand)) in array_owners:
        return array_owners[cls]
    if (own := getattr(cls, "_uf_owner", None)) is not None:  # it stands in for an array
        return own(operand)
    for engine in filter(sys.modules.__contains__, registered()):
        backend = probe(engine)
        if isinstance(backend, Backend) and backend.arrays and backend.arrays.owns(operand):
            return array_owners.setdefault(cls, (engine, backend.arrays))
    raise EngineError(
        f"uf.ops.{name} got a {cls.__name__}, which no backend here computes with. "
        "Pass an engine's array, a NumPy array or a number."
    )
