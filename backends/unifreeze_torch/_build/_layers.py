"""torch's own layer for each leaf spec."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from unifreeze_torch._arrays import to_tensor


def make_layer(spec: Any, arrays: Mapping[str, NDArray[Any]]) -> nn.Module:
    """Specs have torch's names and arguments, so each maps straight to its class."""
    arguments: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in spec.to_dict().items()}
    cls = getattr(nn, arguments.pop("type"))
    if cls is nn.Embedding:  # its initialiser, on the meta device, imports the whole compiler
        return cls(**arguments, _weight=to_tensor(arrays["weight"]))
    if not arrays:
        return cls(**arguments)
    layer = cls(**arguments, device=torch.device("meta"))  # draws no random numbers
    layer.load_state_dict({name: to_tensor(array) for name, array in arrays.items()}, assign=True)
    return layer
