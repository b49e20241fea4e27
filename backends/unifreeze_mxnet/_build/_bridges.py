"""Casts around a block that keeps its own floating-point type in a model of another."""

from functools import partial

import mxnet as mx
import numpy as np
from mxnet import gluon
from numpy.typing import DTypeLike

from unifreeze.backend import map_leaves
from unifreeze_mxnet._family import BRIDGE, parameters_in, retrace


def bridge(block: gluon.Block, dtype: str, back: bool) -> None:
    """Makes a block cast its inputs to its own type, and with `back` its results to `dtype`."""
    # A symbol's type cannot be read, so the model's is noted, and `cast` keeps the note true.
    vars(block)[BRIDGE] = dtype if back else None
    vars(block)["forward"] = partial(_forward, block)
    vars(block)["cast"] = partial(_cast, block)
    retrace(block)


def _forward(block: gluon.Block, *inputs: object) -> object:
    own = next((p.dtype for p in parameters_in(block) if np.dtype(p.dtype).kind == "f"), None)
    output = type(block).forward(block, *map_leaves(partial(_as, own), inputs))
    return map_leaves(partial(_as, vars(block)[BRIDGE]), output)


def _cast(block: gluon.Block, dtype: DTypeLike) -> None:
    vars(block)[BRIDGE] = None  # it now has the model's type
    type(block).cast(block, dtype)


def _as(dtype: DTypeLike, leaf: object) -> object:
    if dtype and isinstance(leaf, mx.nd.NDArray | mx.sym.Symbol):
        return leaf.astype(np.dtype(dtype).name)
    return leaf
