"""A whole model's values, with LoRA merged into the copy, in a type that keeps the update."""

from collections.abc import Hashable

import numpy as np

from unifreeze._dtypes import is_half, numpy_type
from unifreeze._edit._lora import merged_weight, require_linear
from unifreeze._edit._replace import linear_form
from unifreeze._engines import builder_of
from unifreeze._errors import CheckpointError
from unifreeze._export._subject import Arrays, Subject
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, join
from unifreeze._tree._types import main_type
from unifreeze.backend import LinearForm


def merged_values(model: Subject, place: Place) -> Arrays:
    """A tied value is one array at each of its paths, unless LoRA there makes it differ."""
    updates = _updates(model, place)
    arrays: Arrays = {}
    read: dict[Hashable, str] = {}
    for path, use in model.values.items():
        adapters = updates.get(path, [])
        key = use.entry, *(node.layer.identity for node, _ in adapters)
        if (first := read.setdefault(key, path)) != path:
            arrays[path] = arrays[first]
            continue
        arrays[path] = model.read(path)
        for node, form in adapters:
            wide = arrays[path].astype(np.promote_types(arrays[path].dtype, "float32"), copy=False)
            arrays[path] = merged_weight(node, form, wide)
    return arrays


def type_to_open_in(model: Subject, arrays: Arrays) -> str:
    """The model's own type, or float32 if that would round a merged or a wider value."""
    dtype = main_type(model.values.values()) or "float32"
    if not is_half(dtype):
        return dtype
    for array in arrays.values():
        if array.dtype.name != dtype and "float" in array.dtype.name:
            with np.errstate(all="ignore"):
                rounded = array.astype(numpy_type(dtype)).astype(array.dtype)
            if not np.array_equal(rounded, array):
                return "float32"
    return dtype


def _updates(model: Subject, place: Place) -> dict[str, list[tuple[Node, LinearForm]]]:
    """By the path of the weight. One that fuses several maps may have an adapter for each."""
    builder = builder_of(place.backend)
    updates: dict[str, list[tuple[Node, LinearForm]]] = {}
    bases = []
    for path, node in model.adapters.items():
        base, (above, _, name) = node.children["base_layer"], path.rpartition(".")
        parent = model.scope.paths.get(above)
        if isinstance(parent, Node) and (form := builder.fused(parent.layer).get(name)):
            weight = join(above, form.weight)
        elif form := linear_form(builder, base.layer):
            weight = join(path, form.weight)
            bases.append((base, form))
        else:
            raise CheckpointError(
                f'The LoRA of "{path}" has no weight to be merged into. Keep it with block.save.'
            )
        updates.setdefault(weight, []).append((node, form))
    require_linear(place, bases)
    return updates
