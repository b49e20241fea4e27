"""A model of transformers, as `Block.export` needs it."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from unifreeze import CheckpointError
from unifreeze_torch._arrays import to_tensor
from unifreeze_torch._internals import own_modules


def published(model: Any) -> tuple[dict[str, Any], str] | None:
    """Its config, and where it was loaded from."""
    if not any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return None
    _require_stock(model, _twin(model, {}))
    source, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
    if source and Path(source).is_dir():
        source, commit = str(Path(source).resolve()), None
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    return config, f"{source}@{commit}" if commit else source


def publish(
    model: Any, folder: Path, config: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]
) -> None:
    twin = _twin(model, config)
    twin.load_state_dict({p: to_tensor(x) for p, x in arrays.items()}, strict=False, assign=True)
    twin.tie_weights()
    if empty := [path for path, tensor in twin.state_dict().items() if tensor.is_meta]:
        raise CheckpointError(f'The model lacks the "{empty[0]}" that its config describes.')
    if hasattr(model, "generation_config"):
        twin.generation_config = model.generation_config
    twin.save_pretrained(folder)


def _twin(model: Any, changed: Mapping[str, Any]) -> Any:
    """What `from_pretrained` would make of the config, without any memory."""
    config = copy.deepcopy(model.config)
    if "tie_word_embeddings" in changed:
        config.tie_word_embeddings = changed["tie_word_embeddings"]
    if getattr(config, "vocab_size", None):
        config.vocab_size = len(model.get_input_embeddings().weight)
    with torch.device("meta"):
        return type(model)(config)


def _require_stock(model: Any, stock: Any, path: str = "") -> None:
    model = own_modules(model).get("base_layer", model)
    shapes = ({n: p.shape for n, p in x.named_parameters(recurse=False)} for x in (model, stock))
    same = isinstance(model, type(stock)) and next(shapes) == next(shapes)
    if not same or own_modules(model).keys() != own_modules(stock).keys():
        raise CheckpointError(
            f'"{path}" is not the layer that its config describes, so the export would not '
            "open as this model. Change the config to match, or keep the model with block.save."
        )
    for name, child in stock.named_children():
        _require_stock(own_modules(model)[name], child, f"{path}.{name}".lstrip("."))
