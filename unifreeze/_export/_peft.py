"""A PEFT adapter: LoRA's factors, the layers that changed whole, and the rows of new tokens."""

from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from unifreeze._checkpoint._deltas import keep
from unifreeze._checkpoint._digests import baseline_of, digests_of
from unifreeze._checkpoint._sources import locate, without_commit
from unifreeze._checkpoint._weights import Weights
from unifreeze._errors import CheckpointError, listing
from unifreeze._export._subject import Subject
from unifreeze._models._published import LanguageModel
from unifreeze._models._renames import JOINED, in_memory, modern, other_names
from unifreeze._state import Baseline
from unifreeze._surgery import low_rank_of
from unifreeze.nn._module import module_of

Arrays = dict[str, NDArray[Any]]
PREFIX, TOKENS = "base_model.model.", "token_adapter.trainable_tokens_delta"
_INSTEAD = 'Use format="transformers", or block.save(path, delta=True).'


def as_adapter(model: Subject) -> tuple[dict[str, Any], Arrays]:
    """Its config and its arrays."""
    if not model.adapters:
        raise CheckpointError(f"{model.scope.title} holds no LoRA of uf.recipes. {_INSTEAD}")
    arrays: Arrays = {}
    sizes, dropout = {}, 0.0
    for path, node in model.adapters.items():
        first, last = (node.children[name].uses[0] for name in ("lora_A", "lora_B"))
        if first.kind == "embedding":
            arrays[f"{path}.lora_embedding_A"] = first.value.read().T
            arrays[f"{path}.lora_embedding_B"] = last.value.read()
        else:
            arrays[f"{path}.lora_A.weight"] = first.value.read()
            arrays[f"{path}.lora_B.weight"] = last.value.read()
        rank, wiring = (last.value.shape or ())[1], low_rank_of(node)
        assert wiring is not None
        sizes[_name(model, path)] = rank, wiring.scale * rank
        if dropping := node.children.get("lora_dropout"):
            dropout = max(dropout, getattr(dropping.layer.notes.spec, "p", 0.0))
    layers, tokens = _changes(model)
    if joined := [path for path in (*model.adapters, *layers) if path.endswith(JOINED)]:
        raise CheckpointError(f"transformers holds {listing(joined)} as two layers. {_INSTEAD}")
    for path in model.values:
        if (layer := path.rpartition(".")[0]) in layers:
            arrays[path] = model.read(path)
        elif layer in tokens:
            arrays[f"{layer}.{TOKENS}"] = model.read(path)[tokens[layer]]
    (rank, alpha), (base, commit) = next(iter(sizes.values())), without_commit(model.source)
    root = model.scope.node.layer
    causal = root.causal or module_of(root) is LanguageModel
    bases = (node.children["base_layer"].layer for node in model.adapters.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if causal else None,
        "auto_mapping": {"base_model_class": model.name, "parent_library": "transformers"},
        "base_model_name_or_path": base,
        "revision": commit,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "rank_pattern": {path: r for path, (r, _) in sizes.items() if r != rank},
        "alpha_pattern": {path: a for path, (_, a) in sizes.items() if a != alpha},
        "target_modules": list(sizes),
        "fan_in_fan_out": any(module_of(x)._transposed or x.type_name == "Conv1D" for x in bases),
        "modules_to_save": [_name(model, path) for path in layers] or None,
        "trainable_token_indices": {_name(model, p): rows for p, rows in tokens.items()} or None,
        "inference_mode": True,
    }
    return config, {PREFIX + _name(model, path): array for path, array in arrays.items()}


def _changes(model: Subject) -> tuple[list[str], dict[str, list[int]]]:
    """The layers to store whole, and for embeddings the rows to store."""
    layers, tokens = dict[str, None](), dict[str, list[int]]()
    paths = {use: path for path, use in model.values.items()}
    base = cache(lambda: Weights(locate(model.source).weights))
    for entry, item in zip(model.scope.entries, model.scope.items(), strict=True):
        if not (holders := [paths[use].rpartition(".")[0] for use in entry.uses if use in paths]):
            continue
        array = entry.value.read()
        baseline = baseline_of(entry.record, array, entry.value.nature)
        if baseline.source and model.source not in (
            baseline.source,
            str(Path(baseline.source).parent),
        ):
            # It was loaded from a tuned file, and PEFT will start from the base.
            baseline = _in_base(base(), paths[next(u for u in entry.uses if u in paths)], array)
        kept = keep(array, baseline, item.state)
        if kept and kept.rows and entry.uses[0].kind == "embedding":
            tokens[holders[0]] = list(kept.rows)
        elif not kept or kept.rows:
            layers |= dict.fromkeys(holders)
    # PEFT takes these names as endings, so that "classifier" means "pre_classifier" too.
    owners = {path.rpartition(".")[0]: use.node for path, use in model.values.items()}
    layers |= {path: None for path in owners if path.endswith(tuple(layers))}
    beyond = [
        path for path in layers if path in model.adapters or not path or owners[path].children
    ]
    if beyond := beyond + [path for path in tokens if path in layers or path in model.adapters]:
        raise CheckpointError(
            f"The own values of {listing(beyond)} train or have changed. An adapter cannot hold "
            f"those of a layer that has LoRA or other layers in it. {_INSTEAD}"
        )
    return list(layers), tokens


def _in_base(base: Weights, path: str, array: NDArray[Any]) -> Baseline:
    """A base with a head and one without differ in a prefix."""
    names = {modern(name): name for name in base.arrays}
    names = {name.partition(".")[2]: stored for name, stored in names.items()} | names
    spellings = (x for name in (path, *other_names(path)) for x in (name, name.partition(".")[2]))
    if (found := next((names[x] for x in spellings if "." in x and x in names), None)) is None:
        return Baseline()
    return Baseline(digests_of(base.read(found).astype(array.dtype)))


def _name(model: Subject, path: str) -> str:
    """As transformers holds it. A bare model lacks the prefix that its file may have."""
    children = model.scope.node.children
    if len(children) == 1 and not model.scope.node.uses:
        path = path.removeprefix(f"{next(iter(children))}.")
    return in_memory(f"{path}.", model.config.get("model_type", ""))[:-1]
