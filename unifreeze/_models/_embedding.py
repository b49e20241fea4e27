"""A text model's main input, which is token ids or the vectors that stand for them."""

from typing import Any

from unifreeze import ops
from unifreeze._errors import DataError
from unifreeze.backend._arrays import Tensor


def embed(
    table: Any, input_ids: Tensor | None, inputs_embeds: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tokens' vectors and their ids. For `inputs_embeds` the ids are zeros."""
    if inputs_embeds is None and input_ids is not None:
        return table(input_ids), input_ids
    if inputs_embeds is None or input_ids is not None:
        raise DataError("The model takes input_ids or inputs_embeds. Pass exactly one of them.")
    shape = tuple(inputs_embeds.shape)
    width = table_shape(table)[1]
    if shape[2:] != (width,):
        raise DataError(
            f"The model takes inputs_embeds of shape (batch, tokens, {width}), not {shape}. "
            "Give one vector for each token, as its table of embeddings does."
        )
    return inputs_embeds, ops.astype(ops.zeros_like(inputs_embeds[:, :, 0]), "int32")


def call_with(layer: Any, input_ids: Tensor | None, **named: Tensor | None) -> Tensor:
    """Calls a layer with those inputs that are given. The ids go by position, as hooks see them."""
    given = {name: array for name, array in named.items() if array is not None}
    return layer(**given) if input_ids is None else layer(input_ids, **given)


def table_shape(table: Any) -> tuple[int, ...]:
    """In a `forward`, the rows and the width of an embedding, which may have LoRA."""
    return tuple(getattr(table, "base_layer", table).weight.shape)


def require_positions(inputs_embeds: Tensor | None, table: Any, reserved: int = 0) -> None:
    """Refuses more vectors than a table has positions, beside its first `reserved` rows."""
    if inputs_embeds is None:
        return
    most = table_shape(table)[0] - reserved
    count = inputs_embeds.shape[1]
    if count > most:
        raise DataError(
            f"The model has {most} positions, but the sequences have {count} vectors, with those "
            f"of any prompt. Cut {count - most} from the longest."
        )
