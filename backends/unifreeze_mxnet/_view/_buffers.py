"""Frozen buffers, which a block's own code may write to while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unifreeze_mxnet._family import eager_blocks, is_stock, own_parameters
from unifreeze_mxnet._view._gradients import has_trained

_HELD = "_unifreeze_held"


def hold(parameter: Any, held: bool) -> None:
    vars(parameter)[_HELD] = held


@contextmanager
def copies(block: Any) -> Iterator[None]:
    """Within the `with`, a model holds copies of its frozen buffers, which are then dropped.

    Gluon's way to make a buffer is a parameter that never gets a gradient.
    """
    own = (p for b in eager_blocks(block) if not is_stock(b) for p in own_parameters(b).values())
    held = {p: p._data for p in own if vars(p).get(_HELD) and p._data and not has_trained(p)}
    for parameter, arrays in held.items():
        parameter._data = [array.copy() for array in arrays]
    try:
        yield
    finally:
        for parameter, arrays in held.items():
            parameter._data = arrays
