"""Keeping the sizes in the config of transformers' models in step with `Parameter.grow`."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from torch import Tensor, nn

from unifreeze_torch._build._stock import is_stock, plain_layer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def note_growth(root: nn.Module, weight: Tensor, old: int) -> None:
    """Updates `vocab_size` or the labels, if `weight` has grown from that many rows.

    The models' own losses reshape their logits by those sizes.
    """
    models: list[PreTrainedModel] = [module for module in root.modules() if is_stock(module)]
    seen: set[int] = set()
    for model in models:
        config = getattr(model.config, "text_config", None) or model.config
        if id(config) in seen:  # a body, whose sizes follow the head around it
            continue
        seen.add(id(config))
        if getattr(config, "vocab_size", None) == old and _token_table(model) is weight:
            config.vocab_size = len(weight)
            _update_copies(model, "vocab_size", old, len(weight))
        elif model.config.num_labels == old and _classifies_with(model, weight):
            added = {at: f"LABEL_{at}" for at in range(old, len(weight))}
            labels = {**model.config.id2label, **added}
            model.config.id2label = labels  # which `num_labels` counts
            model.config.label2id = {label: at for at, label in labels.items()}
            _update_copies(model, "num_labels", old, len(weight))


def _token_table(model: PreTrainedModel) -> Tensor | None:
    """The weight that gives a model's logits over tokens, or else that of its embedding."""
    with suppress(NotImplementedError, AttributeError):  # it has no tokens
        layer = model.get_output_embeddings() or model.get_input_embeddings()
        return plain_layer(layer).get_parameter("weight")
    return None


def _classifies_with(model: PreTrainedModel, weight: Tensor) -> bool:
    """Whether this is the weight of a layer in a model's head."""
    body = set(model.base_model.modules())
    head = (module for module in model.modules() if module not in body)
    return any(getattr(module, "weight", None) is weight for module in head)


def _update_copies(model: nn.Module, name: str, old: int, new: int) -> None:
    """Many classes copy a size from their config as they are built."""
    for module in model.modules():
        if is_stock(module) and vars(module).get(name) == old:
            setattr(module, name, new)
