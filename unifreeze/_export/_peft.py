"""A PEFT adapter: LoRA's factors, the layers that changed whole, and the rows of new tokens."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from unifreeze._checkpoint._sources import without_commit
from unifreeze._edit._replace import low_rank_of
from unifreeze._errors import CheckpointError, listing
from unifreeze._export._changes import INSTEAD, changes_of
from unifreeze._export._subject import Arrays, Subject
from unifreeze._models._published import LanguageModel
from unifreeze._models._renames import JOINED, in_memory
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node
from unifreeze.nn._module import module_of

PREFIX = "base_model.model."
TOKENS = "token_adapter.trainable_tokens_delta"


def as_adapter(model: Subject, place: Place) -> tuple[dict[str, Any], Arrays]:
    """The config and the arrays of a model's adapter, as PEFT stores them."""
    _require_adaptable(model)
    # Servers read no patterns of ranks and scales, so all layers get the same.
    rank = max(map(_rank_of, model.adapters.values()))
    scale = _scale_of(next(iter(model.adapters.values())))
    arrays: Arrays = {}
    for path, node in model.adapters.items():
        arrays |= {f"{path}.{name}": x for name, x in _factors(node, rank, scale).items()}
    layers, tokens = changes_of(model, place)
    if joined := [path for path in (*model.adapters, *layers) if path.endswith(JOINED)]:
        raise CheckpointError(f"transformers holds {listing(joined)} as two layers. {INSTEAD}")
    for path in model.values:
        layer = path.rpartition(".")[0]
        if layer in layers:
            arrays[path] = model.read(path)
        elif layer in tokens:
            arrays[f"{layer}.{TOKENS}"] = model.read(path)[tokens[layer]]
    root = model.scope.node.layer
    causal = root.causal or module_of(root) is LanguageModel
    bases = (node.children["base_layer"].layer for node in model.adapters.values())
    alpha = scale * rank
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if causal else None,
        "auto_mapping": _class_of(model),
        "base_model_name_or_path": model.base_name or None,
        "revision": without_commit(model.source)[1],
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": max(map(_dropout_of, model.adapters.values())),
        "target_modules": [_name(model, path) for path in model.adapters],
        "fan_in_fan_out": any(module_of(x)._transposed or x.type_name == "Conv1D" for x in bases),
        "modules_to_save": [_name(model, path) for path in layers] or None,
        "trainable_token_indices": {_name(model, p): rows for p, rows in tokens.items()} or None,
        "inference_mode": True,
    }
    return config, {PREFIX + _name(model, path): array for path, array in arrays.items()}


def _require_adaptable(model: Subject) -> None:
    if not model.adapters:
        raise CheckpointError(f"{model.scope.title} holds no LoRA of uf.recipes. {INSTEAD}")
    places = Counter(node.layer.identity for node in model.adapters.values())
    if shared := [p for p, node in model.adapters.items() if places[node.layer.identity] > 1]:
        raise CheckpointError(
            f"{listing(shared)} share their layers, which PEFT would adapt in one place only. "
            f"{INSTEAD}"
        )
    if model.stock and (read := [p for p in model.adapters if not model.stock.is_called(p)]):
        raise CheckpointError(
            f"The model computes with the weights of {listing(read)} and never calls those "
            f"layers, so PEFT would ignore their LoRA. {INSTEAD}"
        )


def _factors(node: Node, rank: int, scale: float) -> Arrays:
    """The same update under this rank and scale: padded with zeros, and with `lora_B` rescaled."""
    first, last = (node.children[name].uses[0] for name in ("lora_A", "lora_B"))
    down = first.value.read()
    up = last.value.read()
    if first.kind == "embedding":
        down = down.T
    ratio = _scale_of(node) / scale
    if ratio != 1:
        up = up.astype(np.promote_types(up.dtype, "float32")) * ratio
    extra = rank - len(down)
    down = np.concatenate([down, np.zeros((extra, *down.shape[1:]), down.dtype)])
    up = np.concatenate([up, np.zeros((len(up), extra, *up.shape[2:]), up.dtype)], axis=1)
    if first.kind == "embedding":
        return {"lora_embedding_A": down, "lora_embedding_B": up}
    return {"lora_A.weight": down, "lora_B.weight": up}


def _rank_of(node: Node) -> int:
    return (node.children["lora_B"].uses[0].value.shape or ())[1]


def _scale_of(node: Node) -> float:
    wiring = low_rank_of(node)
    assert wiring is not None
    return float(wiring.scale)


def _dropout_of(node: Node) -> float:
    dropout = node.children.get("lora_dropout")
    return getattr(dropout.layer.notes.spec, "p", 0.0) if dropout else 0.0


def _class_of(model: Subject) -> Mapping[str, object]:
    """PEFT's `auto_mapping`: the model's class, and its labels, which have no other place."""
    described = {"base_model_class": model.name, "parent_library": "transformers"}
    if not model.name.endswith(("Classification", "Detection", "Segmentation")):
        return described
    keys = (key for key in ("id2label", "problem_type") if model.config.get(key))
    return described | {key: model.config[key] for key in keys}


def _name(model: Subject, path: str) -> str:
    """A path as transformers names it in memory. A bare model lacks the prefix of its file."""
    if model.stock:
        return path
    children = model.scope.node.children
    if len(children) == 1 and not model.scope.node.uses:
        path = path.removeprefix(f"{next(iter(children))}.")
    return in_memory(f"{path}.", model.config.get("model_type", ""))[:-1]
