"""A whole model's values, with LoRA merged into the copy, in a type that keeps the update."""

import re
from collections.abc import Hashable

import numpy as np

from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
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

# The families whose bare models hold a pooler.
_POOLED = "bert", "roberta", "xlm-roberta", "camembert", "data2vec-text", "vit"


def merged_values(model: Subject, place: Place) -> Arrays:
    """Every value by its path, with LoRA merged in. Tied ones that stay equal are one array."""
    updates = _updates(model, place)
    arrays: Arrays = {}
    read: dict[Hashable, str] = {}
    for path, use in model.values.items():
        adapters = updates.get(path, [])
        key = use.entry, *(node.layer.identity for node, _ in adapters)
        first = read.setdefault(key, path)
        if first != path:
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
    """The adapters to merge into each weight, by its path. A fused weight may have several."""
    builder = builder_of(place.backend)
    updates: dict[str, list[tuple[Node, LinearForm]]] = {}
    bases = []
    for path, node in model.adapters.items():
        base = node.children["base_layer"]
        above, _, name = path.rpartition(".")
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


def left_out(model: Subject) -> Arrays:
    """The base's values that transformers' class holds, though its output does not use them."""
    pooled = model.name.endswith("Model") and model.config.get("model_type") in _POOLED
    if not (model.source and (pooled or model.name.startswith("Dinov2"))):
        return {}
    try:
        weights = Weights(locate(model.source).weights)
    except CheckpointError as error:
        if not pooled:  # a mask token starts at zero, and serves only in pretraining
            return {}
        raise CheckpointError(f"The export needs the pooler of its base. {error}") from None
    pattern = r"pooler\.dense\.\w+$" if pooled else r"embeddings\.mask_token$"
    prefix = next(iter(model.values)).partition("embeddings.")[0]
    ends = ((name, re.search(pattern, name)) for name in weights.arrays)
    return {prefix + end[0]: weights.read(name) for name, end in ends if end}
