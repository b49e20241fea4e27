"""Reading an adapter that PEFT saved."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import ADAPTER_CONFIG, Weights, faults_of
from unifreeze._errors import CheckpointError
from unifreeze._export._peft import PREFIX, TOKENS
from unifreeze._models._renames import JOINED, other_names
from unifreeze._surgery import is_table
from unifreeze._tree._scan import Scope, Use
from unifreeze.recipes._base import scope_of
from unifreeze.recipes._lora import factors_of, lora
from unifreeze.recipes._targets import linear_maps

_FILES = "adapter_model.safetensors", "adapter_model.bin"
# The options that are followed, that the arrays show, or that do not bear on the outputs.
_KNOWN = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "lora_dropout", "ensure_weight_tying", "task_type"),
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# The other ways to start an adapter change the base's weights too.
_STARTS = True, False, "gaussian", "eva", "orthogonal"


@dataclass
class _Contents:
    """By the block's paths."""

    groups: dict[tuple[int, float], list[str]] = field(default_factory=dict)  # by rank and alpha
    factors: dict[str, NDArray[Any]] = field(default_factory=dict)
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    rows: dict[str, tuple[list[int], NDArray[Any]]] = field(default_factory=dict)
    dropout: float = 0.0

    def sizes(self) -> dict[str, int]:
        """How many rows values need, which new tokens make more than they have."""
        needed = {path: max(rows) + 1 for path, (rows, _) in self.rows.items()}
        return needed | {path: len(array) for path, array in self.values.items() if array.ndim}


def load_adapter(block: Block, source: str | os.PathLike[str]) -> Block:
    """Add the LoRA that PEFT saved in a folder or on Hugging Face. Returns the block.

    The adapter's new heads and tokens come along. All of it is trainable, as after `lora`.

    Args:
        block: The base that the adapter was made for, without LoRA.
        source: The adapter's folder, or its Hugging Face id.
    """
    scope, files = scope_of(block), locate(source, names=_FILES)
    if not (config := files.config(ADAPTER_CONFIG)):
        raise CheckpointError(f'"{source}" has no {ADAPTER_CONFIG}. Name a folder that PEFT saved.')
    weights = Weights(files.weights)
    with faults_of(files.weights.with_name(ADAPTER_CONFIG)):
        _require_plain(config, source)
        found = _read(weights, config, scope)
    _require_fit(found, block, scope)
    grown = {path for path, size in found.sizes().items() if _grow(block[path], size)}
    for (rank, alpha), paths in found.groups.items():
        lora(block, paths, rank=rank, alpha=alpha, dropout=found.dropout)
    for path, array in found.factors.items():
        _parameter(block, path).assign(array)
    for path, array in found.values.items():
        value = _parameter(block, path)
        if not (path in grown or value.role == "statistic" or np.array_equal(value.numpy(), array)):
            value.unfreeze()
        value.assign(array)
    for path, (rows, array) in found.rows.items():
        value = _parameter(block, path)
        table = value.numpy()
        table[rows] = array
        value.assign(table)
        value.unfreeze(rows=rows)
    return block


def _grow(value: Any, size: int) -> bool:
    if (extra := size - value.shape[0]) > 0:
        value.grow(extra)
    return bool(extra > 0)


def _require_plain(config: Mapping[str, Any], source: Any) -> None:
    allowed = {"peft_type": ("LORA",), "init_lora_weights": _STARTS}
    for name, value in config.items():
        if value not in allowed[name] if name in allowed else value and name not in _KNOWN:
            raise CheckpointError(
                f'The adapter "{source}" has {name}={value!r:.40}, which load_adapter does not '
                "implement. Merge it with PEFT's merge_and_unload, and load the merged model."
            )


def _read(weights: Weights, config: Mapping[str, Any], scope: Scope) -> _Contents:
    found = _Contents(dropout=float(config.get("lora_dropout") or 0))
    loaded = bool(scope.node.layer.notes.origin)
    if not 0 <= found.dropout < 1:
        raise ValueError(f"lora_dropout is {found.dropout}")
    for stored in weights.arrays:
        if ".original_module." in stored:  # the base's own, beside a saved layer
            continue
        name, array = stored.removeprefix(PREFIX), weights.read(stored)
        if "pooler.dense." in name and loaded and not any("pooler." in p for p in scope.paths):
            continue  # `load` has left it out, since the output does not pass through it
        if parts := re.fullmatch(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))", name):
            layer = _path(f"{parts[1]}.weight", scope).removesuffix(".weight")
            factor = parts[2] or parts[3]
            found.factors[f"{layer}.lora_{factor}.weight"] = array.T if parts[3] == "A" else array
            if factor == "A":
                rank, alpha = len(array), float(_alpha(config, parts[1]))
                alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
                found.groups.setdefault((rank, alpha), []).append(layer)
        elif (layer := name.removesuffix(f".{TOKENS}")) != name:
            rows = config["trainable_token_indices"]
            if isinstance(rows, dict):  # a tied output layer has no entry of its own
                rows = next((x for end, x in rows.items() if layer.endswith(end)), None)
            if rows:
                found.rows[_path(f"{layer}.weight", scope)] = [int(row) for row in rows], array
        else:
            found.values[
                _path(
                    re.sub(
                        r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)", "", name
                    ),
                    scope,
                )
            ] = array
    return found


def _alpha(config: Mapping[str, Any], layer: str) -> Any:
    patterns = (config.get("alpha_pattern") or {}).items()
    fitting = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return next(fitting, config.get("lora_alpha", 8))


def _path(name: str, scope: Scope) -> str:
    """A base with a head and one without differ in a prefix."""
    first = next(iter(scope.node.children), "")
    for spelling in (name, *other_names(name)):
        for path in (spelling, f"{first}.{spelling}", spelling.partition(".")[2]):
            if isinstance(scope.paths.get(path), Use):
                return path
    if name.endswith(("gate_proj.weight", "up_proj.weight")) and any(
        JOINED in p for p in scope.paths
    ):
        raise CheckpointError(
            f'The adapter holds "{name}", which is half of a layer in {scope.title}. '
            "Merge it with PEFT's merge_and_unload, and load the merged model."
        )
    raise CheckpointError(
        f'The adapter holds "{name}", which {scope.title} lacks. Load the base that it was made '
        "for, with no LoRA on it, and for a head with task= and classes=."
    )


def _require_fit(found: _Contents, block: Block, scope: Scope) -> None:
    wanted: dict[str, tuple[int, ...]] = {}
    for (rank, alpha), paths in found.groups.items():
        if not 0 < alpha < math.inf:
            raise CheckpointError(f"The adapter has lora_alpha={alpha}. It must be above 0.")
        for target in linear_maps(paths, block._place, scope, bool(found.dropout)):
            layer, form = scope.relative(target.node.path), target.form
            paths_of = (scope.relative(u.path) for u in _use(scope, f"{layer}.weight").entry.uses)
            tokens = max(found.sizes().get(path, 0) for path in paths_of)
            if is_table(form):
                form = replace(
                    form, like=replace(form.like, num_embeddings=max(tokens, form.inputs))
                )
            elif layer == "lm_head":
                form = replace(form, outputs=max(tokens, form.outputs))
            for name, spec in factors_of(form, rank).items():
                wanted[f"{layer}.{name}.weight"] = spec._slots()["weight"].shape
    given = {path: array.shape for path, array in (found.factors | found.values).items()}
    for path, array in found.values.items():
        use = _use(scope, path)
        shape = use.value.shape or ()
        grows = any(other.kind == "embedding" for other in use.entry.uses) or path.startswith(
            "lm_head."
        )
        wanted[path] = (max(shape[0], len(array)), *shape[1:]) if grows else shape
        for other in (scope.relative(other.path) for other in use.entry.uses):
            theirs = found.values[other] if other in found.values else use.value.read()
            if not np.array_equal(theirs, array[: len(theirs)] if array.ndim else array):
                raise CheckpointError(
                    f'"{path}" and "{other}" are tied in the model, but differ under the adapter. '
                    "Load a base in which they are not tied."
                )
    for path, (rows, array) in found.rows.items():
        given[f"{path} rows"] = array.shape
        wanted[f"{path} rows"] = len(rows), *(_use(scope, path).value.shape or ())[1:]
    for path in wanted.keys() | given.keys():
        if wanted.get(path) != given.get(path):
            raise CheckpointError(
                f'"{path}" has the shape {given.get(path)} in the adapter, and needs '
                f"{wanted.get(path)}. Load the base that it was made for, with as many classes."
            )


def _use(scope: Scope, path: str) -> Use:
    use = scope.paths[path]
    assert isinstance(use, Use)
    return use


def _parameter(block: Block, path: str) -> Any:
    """LoRA has moved the values of the layers that it adapts."""
    layer, _, name = path.rpartition(".")
    moved = f"{layer}.base_layer.{name}"
    return block[moved if moved in block._place.scope().paths else path]
