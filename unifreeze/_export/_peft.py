"""A PEFT adapter: LoRA's factors or a prompt, the layers that changed whole, and new tokens."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._deltas import keep
from unifreeze._checkpoint._digests import digests_of
from unifreeze._checkpoint._origins import origin_of
from unifreeze._checkpoint._sources import locate, without_commit
from unifreeze._checkpoint._weights import Weights
from unifreeze._edit._replace import linear_form, low_rank_of
from unifreeze._engines import builder_of
from unifreeze._errors import CheckpointError, listing
from unifreeze._export._subject import Arrays, Subject
from unifreeze._models._architecture import Config
from unifreeze._models._published import TASKS, LanguageModel
from unifreeze._models._renames import JOINED, in_memory, modern, other_names
from unifreeze._state import Baseline
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node
from unifreeze.nn._module import module_of

PREFIX = "base_model.model."
TOKENS = "token_adapter.trainable_tokens_delta"
# PEFT refuses LoRA on some layers of these types of model, whose fused kernels would pass it by.
_MAMBAS = "mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"
_INSTEAD = 'Use format="transformers", or block.save(path, delta=True).'
_PROMPT_TASKS = {TASKS["sequence"]: "SEQ_CLS", TASKS["token"]: "TOKEN_CLS"}
_HEADS = "classifier", "score"  # how the layers end that PEFT wants with a prompt for those tasks
# transformers draws these anew where a file lacks them. They serve only to mask inputs in training.
_MASKS = "masked_spec_embed", "mask_token"
_PARTS = "config", "encoder", "decoder"  # how the options end that hold the config of a part
# Options that serve only in training or generation, or that an adapter's user sets on its base.
_MAY_DIFFER = re.compile(
    r"^_|drop|label|loss|jitter|augment|^mask_(time|feature)|^output_(att|hidden_st|router)|suppress"
    r"|_ids?$|vocab_size|^tie_|dtype|cache|checkpointing|^initializer|^pretraining_tp$|^max_length$"
    r"|^(architectures|problem_type|return_dict|transformers_version|finetuning_task)$"
)

Baselines = Callable[[str, NDArray[np.generic]], Baseline]  # of the array at a path


def as_adapter(model: Subject, place: Place) -> tuple[dict[str, Any], Arrays]:
    """The config and the arrays of a model's adapter, as PEFT stores them."""
    _require_adaptable(model)
    # Servers read no patterns of ranks and scales, so all layers get the same.
    rank = max(map(_rank_of, model.adapters.values()))
    scale = _scale_of(next(iter(model.adapters.values())))
    arrays: Arrays = {}
    for path, node in model.adapters.items():
        arrays |= {f"{path}.{name}": x for name, x in _factors(node, rank, scale).items()}
    layers, tokens = _changes_of(model, place)
    if joined := [path for path in (*model.adapters, *layers) if path.endswith(JOINED)]:
        raise CheckpointError(f"transformers holds {listing(joined)} as two layers. {_INSTEAD}")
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
        **_base_options(model),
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


def as_prompt(model: Subject, place: Place) -> tuple[dict[str, Any], Arrays]:
    """The config and the arrays of a prompt-tuned model, as PEFT stores them."""
    assert model.prompt is not None
    layers, tokens = _changes_of(model, place)
    table = next(iter(model.values)).rpartition(".")[0]
    if beside := [*model.adapters, *tokens, *(path for path in layers if path == table)]:
        raise CheckpointError(
            f"Beside a prompt, PEFT holds neither LoRA nor a changed token embedding, as in "
            f"{listing(beside)}. Use block.save(path, delta=True)."
        )
    task = "CAUSAL_LM" if module_of(model.scope.node.layer) is LanguageModel else None
    task = next((name for end, name in _PROMPT_TASKS.items() if model.name.endswith(end)), task)
    # PEFT saves the head by itself, and as a whole, so it must not be listed.
    in_head = {path for path in model.values if path.partition(".")[0].endswith(_HEADS)}
    layers = [path for path in layers if not path.partition(".")[0].endswith(_HEADS)]
    saved = (path for path in model.values if path in in_head or path.rpartition(".")[0] in layers)
    arrays = {f"base_model.{_name(model, path)}": model.read(path) for path in saved}
    prompt = model.prompt.value.read()
    config = {
        "peft_type": "PROMPT_TUNING",
        "task_type": task or "FEATURE_EXTRACTION",
        **_base_options(model),
        "num_virtual_tokens": len(prompt),
        "token_dim": prompt.shape[1],
        "num_transformer_submodules": 1,
        # PEFT wants these two, and finds them by itself under any name but DistilBERT's.
        "num_attention_heads": model.config.get("n_heads"),
        "num_layers": model.config.get("n_layers"),
        "modules_to_save": [_name(model, path) for path in layers] or None,
        "inference_mode": True,
    }
    return config, arrays | {"prompt_embeddings": prompt}


def _base_options(model: Subject) -> dict[str, object]:
    """The part of an adapter's config that says which model it is for."""
    return {
        "auto_mapping": _class_of(model),
        "base_model_name_or_path": model.base_name or None,
        "revision": without_commit(model.source)[1],
    }


def _require_adaptable(model: Subject) -> None:
    if not model.adapters:
        raise CheckpointError(
            f'This {model.name} holds no LoRA of uf.recipes, and no prompt, so format="peft" has '
            f"no adapter to write. {_INSTEAD}"
        )
    places = Counter(node.layer.identity for node in model.adapters.values())
    if shared := [p for p, node in model.adapters.items() if places[node.layer.identity] > 1]:
        raise CheckpointError(
            f"{listing(shared)} share their layers, which PEFT would adapt in one place only. "
            f"{_INSTEAD}"
        )
    fused = [path for path in model.adapters if path.endswith((".out_proj", ".conv1d"))]
    if fused and model.config.get("model_type") in _MAMBAS:
        raise CheckpointError(f"PEFT refuses LoRA on {listing(fused)} of a Mamba. {_INSTEAD}")
    if model.stock and (read := [p for p in model.adapters if not model.stock.is_called(p)]):
        raise CheckpointError(
            f"The model computes with the weights of {listing(read)} and never calls those "
            f"layers, so PEFT would ignore their LoRA. {_INSTEAD}"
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


def _changes_of(model: Subject, place: Place) -> tuple[list[str], dict[str, list[int]]]:
    """What trains or differs from the base, beside LoRA: whole layers, and rows of embeddings."""
    config, baselines = _base_of(model)
    states = dict(zip(model.scope.entries, model.scope.items(), strict=True))
    layers: dict[str, None] = {}  # a set that keeps its order
    tokens: dict[str, list[int]] = {}
    with_rows = set()
    for path, use in model.values.items():
        state = states[use.entry].state
        layer = path.rpartition(".")[0]
        if use.entry in with_rows or (path.endswith(_MASKS) and not state.free):
            continue
        array = use.value.read()
        kept = keep(array, baselines(path, array), state)
        if kept and kept.rows and _takes_rows(model, place, path, config):
            tokens[layer] = list(kept.rows)
            with_rows.add(use.entry)
        elif not kept or kept.rows:
            layers[layer] = None
    # PEFT takes these names as endings, so that "classifier" means "pre_classifier" too.
    owners = {path.rpartition(".")[0]: use.node for path, use in model.values.items()}
    layers |= {path: None for path in owners if path.endswith(tuple(filter(None, layers)))}
    beyond = [p for p in layers if p in model.adapters or not p or owners[p].children]
    beyond += [path for path in tokens if path in layers]
    if beyond:
        raise CheckpointError(
            f"The own values of {listing([path or model.name for path in beyond])} train, or "
            "differ from the base's. An adapter cannot hold those of a layer that has LoRA or "
            f"other layers in it. {_INSTEAD} If none trains or was set, the base has changed."
        )
    return list(layers), tokens


def _takes_rows(model: Subject, place: Place, path: str, config: Config) -> bool:
    """Whether PEFT's trainable tokens would compute what this table does.

    They look rows up as a plain embedding does, and tie the output layer if the base's config says.
    """
    use = model.values[path]
    if use.kind != "embedding":
        return False
    if model.stock and not linear_form(builder_of(place.backend), use.node.layer):
        return False
    alike = {p: x for p, x in model.values.items() if x.value.shape == use.value.shape}
    holders = [p.rpartition(".")[0] for p, other in alike.items() if other.entry is use.entry]
    if any(holder in model.adapters for holder in holders):
        return False
    if config.get("tie_word_embeddings", len(holders) > 1):
        return len(holders) == len(alike) <= 2
    return len(holders) == 1


def _base_of(model: Subject) -> tuple[Config, Baselines]:
    """The config of the base that PEFT will start from, and what that holds at each path."""
    if model.stock and model.source:
        return _stock_base(model)
    weights = cache(lambda: Weights(locate(model.source).weights))

    def baselines(path: str, array: NDArray[np.generic]) -> Baseline:
        entry = model.values[path].entry
        baseline = entry.record.baseline or Baseline()
        homes = baseline.source, str(Path(baseline.source).parent)
        if model.source and baseline.source and model.source not in homes:  # a tuned file
            first = next(p for p, use in model.values.items() if use.entry is entry)
            return _in_file(weights(), first, array)
        return baseline

    return origin_of(model.scope.node).get("config", model.config), baselines


def _stock_base(model: Subject) -> tuple[Config, Baselines]:
    """Reads the base of a wrapped model, which other code may have changed before we saw it."""
    assert model.stock is not None
    config, read = model.stock.base(*without_commit(model.source))
    if options := list(_other_options(model.config, config)):
        raise CheckpointError(
            f'The config differs from that of the base "{model.base_name}" in {listing(options)}, '
            f"which an adapter cannot hold. {_INSTEAD}"
        )

    def baselines(path: str, array: NDArray[np.generic]) -> Baseline:
        theirs = read(path)
        if theirs is None or theirs.shape != array.shape:
            return Baseline()
        return Baseline(digests_of(theirs.astype(array.dtype, copy=False)))

    return config, baselines


def _other_options(ours: Config, base: Config) -> Iterator[str]:
    """The names of the options by which a model computes otherwise than its base."""
    for name, theirs in base.items():
        own = ours.get(name, theirs)
        if own == theirs or _MAY_DIFFER.search(str(name)):
            continue
        if isinstance(own, dict) and isinstance(theirs, dict) and name.endswith(_PARTS):
            yield from (f"{name}.{inner}" for inner in _other_options(own, theirs))
        else:
            yield name


def _in_file(base: Weights, path: str, array: NDArray[np.generic]) -> Baseline:
    """The baseline of the base's array for a path. Its name may differ by a head's prefix."""
    names = {modern(name): name for name in base.arrays}
    names = {name.partition(".")[2]: stored for name, stored in names.items()} | names
    spellings = (x for name in (path, *other_names(path)) for x in (name, name.partition(".")[2]))
    found = next((names[x] for x in spellings if "." in x and x in names), None)
    if found is None:
        return Baseline()
    return Baseline(digests_of(base.read(found).astype(array.dtype)))
