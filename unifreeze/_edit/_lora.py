"""Folding a LoRA update into its weight."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._edit._replace import is_table, low_rank_of
from unifreeze._errors import PolicyError
from unifreeze._predict import predict
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node
from unifreeze.backend import LinearForm
from unifreeze.backend._low_rank import update_of

_LEEWAY = 0.02  # for the rounding of 16 bits
_MOST_LOST = 0.05  # the share of an update that rounding may take


def merged_weight(node: Node, form: LinearForm, weight: NDArray[Any]) -> NDArray[Any]:
    """`weight`, with a LoRA layer's update added to it in place."""
    wiring = low_rank_of(node)
    assert wiring is not None
    wide = np.promote_types(weight.dtype, np.float32)
    a, b = (node.children[name].uses[0].value.read().astype(wide) for name in ("lora_A", "lora_B"))
    update = update_of(a, b, wiring.scale, is_table(form))
    if form.layers:
        update = (update.swapaxes(1, 2) if form.transposed else update).reshape(weight.shape)
        weight[...] = (weight.astype(wide) + update).astype(weight.dtype)
        return weight
    if form.transposed and not is_table(form):  # a table's update has its layout already
        update = update.transpose(*range(2, update.ndim), 1, 0)
    rows = weight if form.transposed else weight[form.first : form.first + form.outputs]
    rows[...] = (rows.astype(wide) + update.reshape(rows.shape)).astype(weight.dtype)
    return weight


def rounds_update_away(old: NDArray[Any], exact: NDArray[Any]) -> bool:
    """Whether the type of `old` is too coarse for `exact`, which is `old` with an update."""
    with np.errstate(over="ignore"):
        rounded = exact.astype(old.dtype).astype(exact.dtype)
    update = exact - old.astype(exact.dtype)
    return bool(np.abs(rounded - exact).sum() > _MOST_LOST * np.abs(update).sum())


def require_linear(place: Place, layers: Iterable[tuple[Node, LinearForm]]) -> None:
    """Refuses layers that do more than multiply by their weight, as a subclass may.

    One layer of each class and form is tried, on zeros and on one random input.
    """
    tried = {(node.layer.layer_class, form): node for node, form in layers}
    for (_, form), node in tried.items():
        if node.layer.notes.spec or form.like or form.layers or form.flatten_from < -1:
            continue
        weight = node.layer.values()[form.weight].read().astype("float32")
        matrix = weight.reshape(form.inputs, -1) if form.transposed else weight.T
        x = np.random.default_rng(0).standard_normal((2, form.inputs), "float32") * [[0], [1]]
        outputs = predict(place.at(node.path, node.layer), (x.astype("float32"),), {})
        offset, output = np.asarray(outputs, "float32").reshape(2, -1)
        expected = offset + x[1] @ matrix
        if np.abs(output - expected).sum() > _LEEWAY * np.abs(expected).sum():
            raise PolicyError(
                f'"{node.path}" ({node.layer.type_name}) does more than multiply by its weight, so '
                "LoRA cannot be merged into that. Keep the adapter, and save it with block.save."
            )
