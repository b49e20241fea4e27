"""Frozen buffers, which a block's own code may write to while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np

from unifreeze import FreezeViolation
from unifreeze_mxnet._family import eager_blocks, is_stock, own_parameters
from unifreeze_mxnet._view._gradients import has_trained

_HELD = "_unifreeze_held"
_LARGE = 2**20  # bytes. Whole numbers beyond that are quantised weights, which no layer writes to.
undone_writes: WeakSet[Any] = WeakSet()  # the frozen parameters that were seen to be written to


def hold(parameter: Any, held: bool) -> None:
    if held:
        vars(parameter)[_HELD] = True
    else:
        vars(parameter).pop(_HELD, None)
        undone_writes.discard(parameter)


@contextmanager
def copies(block: Any) -> Iterator[None]:
    """Within the `with`, a model holds copies of its frozen buffers, which are then dropped.

    Gluon's way to make a buffer is a parameter that never gets a gradient.
    """
    own = (p for b in eager_blocks(block) if not is_stock(b) for p in own_parameters(b).values())
    held = {p: p._data for p in own if _is_copied(p)}
    for parameter, arrays in held.items():
        parameter._data = [array.copy() for array in arrays]
    try:
        yield
    finally:
        written = {parameter: parameter._data[0] for parameter in held}
        for parameter, arrays in held.items():
            parameter._data, parameter._shape = arrays, arrays[0].shape
    for parameter, new in written.items():
        old = held[parameter][0]
        if new.shape != old.shape:
            raise FreezeViolation(
                f'The model has changed the shape of "{parameter.name}", which is a frozen buffer. '
                "That was undone. To let it change, release it with block.unfreeze."
            )
        if parameter not in undone_writes and new.asnumpy().tobytes() != old.asnumpy().tobytes():
            undone_writes.add(parameter)


def _is_copied(parameter: Any) -> bool:
    if not vars(parameter).get(_HELD) or not parameter._data or has_trained(parameter):
        return False
    array = parameter._data[0]
    dtype = np.dtype(array.dtype)
    return dtype.kind == "f" or array.size * dtype.itemsize <= _LARGE
