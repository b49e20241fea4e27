"""New layers in a model of another floating-point type."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

from unifreeze._dtypes import is_half
from unifreeze._tree._scan import Entry, Node, Use
from unifreeze.backend import Backend, Builder

_COMPUTED_IN = ("float16", "bfloat16", "float32", "float64")


def type_near(node: Node, root: Node) -> str:
    """The type in which a model computes at a layer.

    Its norms may be wider, and so may the layers that were made from specs.
    """
    own = (use for use in node.all_uses() if use.kind != "norm" and not use.node.layer.notes.spec)
    return main_type(own) or main_type(root.all_uses()) or "float32"


def main_type(uses: Iterable[Use]) -> str | None:
    """The floating-point type in which most of these learnable elements compute."""
    sizes = Counter[str]()
    for use in uses:
        if use.entry.learnable and use.value.dtype in _COMPUTED_IN:
            sizes[computed_type(use)] += math.prod(use.value.shape or ())
    return max(sizes, key=sizes.__getitem__, default=None)


def computed_type(use: Use) -> str:
    widened = use.node.layer.notes.widens and is_half(use.value.dtype)
    return "float32" if widened else use.value.dtype


def make_room(entry: Entry, array: NDArray[np.generic] | None = None) -> None:
    """Stores as float32 a value that has 16 bits only to save memory, before it is updated.

    With `array`, it does so only if 16 bits cannot hold those numbers.
    """
    if not (entry.uses[0].node.layer.notes.widens and is_half(entry.value.dtype)):
        return
    with np.errstate(all="ignore"):
        if array is None or (array.astype(entry.value.dtype).astype(array.dtype) != array).any():
            entry.value.widen()


def fit_types(backend: Backend, new: Node, dtype: str, old: Iterable[Use]) -> None:
    """Lets the layers in `new` work among values of the type `dtype`. No old value is cast."""
    if backend.builder is not None:
        _fit(backend.builder, new, dtype, {use.value.identity for use in old})


def _fit(builder: Builder, node: Node, dtype: str, old: Collection[Hashable]) -> None:
    floats = [use for use in node.all_uses() if use.value.dtype in _COMPUTED_IN]
    odd = [u for u in floats if u.value.identity not in old and computed_type(u) != dtype]
    if all(use.value.nature == "buffer" for use in odd):
        return
    if len(odd) < len(floats) or len({use.value.dtype for use in odd}) > 1:
        for child in node.children.values():
            _fit(builder, child, dtype, old)
        if any(use.node is node for use in odd):
            builder.bridge(node.layer, dtype)
    elif dtype == "float64" and all(map(_is_fresh, odd)):
        builder.cast(node.layer, dtype)
    else:
        builder.bridge(node.layer, dtype)


def _is_fresh(use: Use) -> bool:
    """Whether it was made from a spec, and may change."""
    return use.node.layer.notes.spec is not None and use.entry.state.free
