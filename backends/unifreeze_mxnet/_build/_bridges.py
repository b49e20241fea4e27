"""A block that keeps its own floating-point type in a model of another."""

from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from unifreeze.backend import map_leaves
from unifreeze_mxnet._family import BRIDGE, parameters_in, retrace


def bridge(block: Any, dtype: str, back: bool) -> None:
    """A symbol's type cannot be read, so the model's is noted, and `cast` keeps the note true."""
    vars(block).update(
        {BRIDGE: dtype if back else None, "forward": partial(_forward, block)},
        cast=partial(_cast, block),
    )
    retrace(block)


def _forward(block: Any, *inputs: Any) -> Any:
    own = next((p.dtype for p in parameters_in(block) if np.dtype(p.dtype).kind == "f"), None)
    output = type(block).forward(block, *map_leaves(partial(_as, own), inputs))
    return map_leaves(partial(_as, vars(block)[BRIDGE]), output)


def _cast(block: Any, dtype: Any) -> None:
    vars(block)[BRIDGE] = None  # it now has the model's type
    type(block).cast(block, dtype)


def _as(dtype: Any, leaf: Any) -> Any:
    array = isinstance(leaf, mx.nd.NDArray | mx.sym.Symbol)
    return leaf.astype(np.dtype(dtype).name) if array and dtype else leaf
