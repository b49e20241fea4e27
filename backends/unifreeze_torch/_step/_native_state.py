"""The state of a user's optimizer as flat arrays, which a saved run can hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze_torch._arrays import copy_of, to_tensor

Arrays = dict[str, NDArray[Any]]

# A name ends in one of these where it stands for something other than a tensor.
_NUMBER, _LIST = "=", "[]"


def flatten(state: Mapping[str, object]) -> Arrays:
    arrays: Arrays = {}
    for name, part in state.items():
        if isinstance(part, torch.Tensor):
            arrays[name] = copy_of(part)
        elif isinstance(part, int | float | np.number):
            arrays[name + _NUMBER] = np.array(part)
        elif isinstance(part, list | tuple):
            arrays[name + _LIST] = np.array(len(part))
            arrays |= flatten({f"{name}[{at}]": each for at, each in enumerate(part)})
        elif part is not None:
            raise EngineError(
                f'The optimizer keeps a {type(part).__name__} as "{name}", which a saved run '
                "cannot hold. Save the model alone with block.save, or use another optimizer."
            )
    return arrays


def unflatten(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    names = (name.removesuffix(_NUMBER).partition("[")[0] for name in arrays)
    return {name: _part(arrays, name) for name in dict.fromkeys(names)}


def _part(arrays: Mapping[str, NDArray[Any]], name: str) -> object:
    if name in arrays:
        return to_tensor(arrays[name]).clone()
    if name + _NUMBER in arrays:
        return arrays[name + _NUMBER].item()
    if name + _LIST in arrays:
        length = min(int(arrays[name + _LIST]), 2**16)  # a damaged file must not fill the memory
        return [_part(arrays, f"{name}[{at}]") for at in range(length)]
    return None
