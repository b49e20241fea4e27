"""Undoing what a block's own code writes to its frozen buffers while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import numpy as np
from mxnet import gluon

from unifreeze import FreezeViolation
from unifreeze_mxnet._family import eager_blocks, is_stock, own_parameters
from unifreeze_mxnet._view._gradients import has_trained

_HELD = "_unifreeze_held"
_LARGE = 2**20  # bytes. Whole numbers beyond that are quantised weights, which no layer writes to.
written_in_vain: WeakSet[gluon.Parameter] = WeakSet()  # frozen, and seen to be written to


def hold(parameter: gluon.Parameter, held: bool) -> None:
    """Marks a parameter as frozen for `copies`, or takes the mark off."""
    if held:
        vars(parameter)[_HELD] = True
    else:
        vars(parameter).pop(_HELD, None)
        written_in_vain.discard(parameter)


@contextmanager
def copies(block: gluon.Block) -> Iterator[None]:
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
            parameter._data = arrays
            parameter._shape = arrays[0].shape
    for parameter, new in written.items():
        old = held[parameter][0]
        if new.shape != old.shape:
            raise FreezeViolation(
                f'The model has changed the shape of "{parameter.name}", which is a frozen buffer. '
                "That was undone. To let it change, release it with block.unfreeze."
            )
        if parameter not in written_in_vain and new.asnumpy().tobytes() != old.asnumpy().tobytes():
            written_in_vain.add(parameter)


def _is_copied(parameter: gluon.Parameter) -> bool:
    if not vars(parameter).get(_HELD) or not parameter._data or has_trained(parameter):
        return False
    array = parameter._data[0]
    dtype = np.dtype(array.dtype)
    return dtype.kind == "f" or array.size * dtype.itemsize <= _LARGE
