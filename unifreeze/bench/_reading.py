"""Reading a saved result, checked field by field."""

import json
import math
import os
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from unifreeze._errors import DataError
from unifreeze.bench._result import FORMAT, VERSION, Result


def read_result(path: str | os.PathLike[str]) -> Result:
    if not isinstance(path, str | os.PathLike):
        raise DataError(
            f"A baseline is a path, not a {type(path).__name__}. Call result.save(path) first."
        )
    try:
        data = json.loads(Path(path).expanduser().read_bytes())
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise DataError(
                f'"{path}" is not a benchmark result. Pass a file that result.save wrote.'
            )
        if (version := _typed(int, data.get("version"), "version")) > VERSION:
            raise DataError(
                f'"{path}" has version {version} of the result format, and this unifreeze reads '
                f"up to {VERSION}. Upgrade unifreeze, or save a new baseline."
            )
        return _typed(Result, data, "result")
    except OSError as error:
        raise DataError(f'Cannot read "{path}": {error.strerror}. Check the path.') from None
    except (ValueError, RecursionError) as error:
        raise DataError(f'"{path}" is damaged: {error}. Measure and save it again.') from None


def _typed(kind: Any, data: Any, where: str) -> Any:
    """JSON data as the annotated type, or a ValueError that says where it does not fit."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if data is None and NoneType in parts else _typed(parts[0], data, where)
    if origin is tuple and isinstance(data, list):
        return tuple(_typed(parts[0], item, f"{where}[{i}]") for i, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: _typed(parts[1], item, f"{where}.{key}") for key, item in data.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        hints = get_type_hints(kind)
        names = (f.name for f in fields(kind) if f.name in data or f.default is MISSING)
        return kind(**{n: _typed(hints[n], data.get(n), f"{where}.{n}") for n in names})
    if type(data) is kind is str:
        return data
    if kind in (int, float) and type(data) in (int, kind) and 0 <= data < math.inf:
        return data
    raise ValueError(f"{where} is {'missing' if data is None else f'{data!r:.40}'}")
