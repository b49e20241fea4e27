"""Reading an adapter that PEFT saved."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._checkpoint._origins import origin_of
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import ADAPTER_CONFIG, Weights, faults_of
from unifreeze._edit._replace import is_table
from unifreeze._errors import CheckpointError
from unifreeze._export._peft import PREFIX, TOKENS
from unifreeze._models._renames import JOINED, in_memory, other_names
from unifreeze._parameter import Parameter
from unifreeze._tree._commit import annotate
from unifreeze._tree._scan import Node, Scope, Use
from unifreeze.recipes._base import scope_of
from unifreeze.recipes._lora import factors_of, lora
from unifreeze.recipes._peft_config import AdapterConfig
from unifreeze.recipes._targets import linear_maps

_FILES = "adapter_model.safetensors", "adapter_model.bin"
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)")
_INCOMPLETE = "Save the adapter again with PEFT, or load the base that it was made for."


class _Tokens(NamedTuple):
    """The rows of a table that an adapter has trained."""

    indices: list[int]
    array: NDArray[np.generic]


@dataclass
class _Contents:
    """What an adapter's file holds, by the block's paths."""

    groups: dict[tuple[int, float], list[str]] = field(default_factory=dict)  # by rank and alpha
    factors: dict[str, NDArray[np.generic]] = field(default_factory=dict)
    values: dict[str, NDArray[np.generic]] = field(default_factory=dict)
    rows: dict[str, _Tokens] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # what the file calls each adapted layer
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
    scope = scope_of(block)
    files = locate(source, names=_FILES)
    options = files.config(ADAPTER_CONFIG)
    if not options:
        raise CheckpointError(f'"{source}" has no {ADAPTER_CONFIG}. Name a folder that PEFT saved.')
    weights = Weights(files.weights)
    with faults_of(files.weights.with_name(ADAPTER_CONFIG)):
        config = AdapterConfig(options, source)
        found = _read(weights, config, scope)
        _require_whole(found, config, scope)
        head = _head_notes(config, found, scope)
    _require_fit(found, block, scope)
    if head:
        annotate(scope.uses[-1].node.layer, origin=json.dumps(head))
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


def _grow(value: Parameter, size: int) -> bool:
    """Gives a value at least `size` rows. Returns whether it had fewer."""
    extra = size - (value.shape or ())[0]
    if extra > 0:
        value.grow(extra)
    return extra > 0


def _read(weights: Weights, config: AdapterConfig, scope: Scope) -> _Contents:
    found = _Contents(dropout=config.dropout)
    lacks_pooler = scope.node.layer.notes.origin and not any("pooler." in p for p in scope.paths)
    for stored in weights.arrays:
        if ".original_module." in stored:  # the base's own, beside a saved layer
            continue
        name = stored.removeprefix(PREFIX)
        array = weights.read(stored)
        if "pooler.dense." in name and lacks_pooler:
            continue  # `load` has left it out, since the output does not pass through it
        if parts := re.fullmatch(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))", name):
            stored_layer, of_linear, of_table = parts.groups()
            layer = _path(f"{stored_layer}.weight", scope).removesuffix(".weight")
            if found.names.setdefault(layer, stored_layer) != stored_layer:
                raise _lacking_in_base(name, scope)
            factor = of_linear or of_table
            found.factors[f"{layer}.lora_{factor}.weight"] = array.T if of_table == "A" else array
        elif name.endswith(f".{TOKENS}"):
            layer = name.removesuffix(f".{TOKENS}")
            found.rows[_path(f"{layer}.weight", scope)] = _Tokens(config.rows(layer), array)
        else:
            path = _path(_WRAPPERS.sub("", name), scope)
            if not np.array_equal(found.values.setdefault(path, array), array, equal_nan=True):
                raise _lacking_in_base(name, scope)
    for layer, name in found.names.items():
        found.groups.setdefault((config.rank(name), config.alpha(name)), []).append(layer)
    return found


def _require_whole(found: _Contents, config: AdapterConfig, scope: Scope) -> None:
    """Refuses a file that lacks what its config names, or has LoRA that PEFT would leave out."""
    if not found.names:
        raise CheckpointError(f"The adapter holds no LoRA for {scope.title}. {_INCOMPLETE}")
    names = _layer_names(found, config, scope)
    held = {_use(scope, path).entry for path in found.values}
    for node, name in names.items():
        adapted = scope.relative(node.path) in found.names
        takes_lora = node.kind in ("linear", "conv", "embedding") and not config.saves(name)
        if takes_lora and not adapted and config.names_targets and _is_target(node, names, config):
            raise _lacking_in_file(f'the LoRA of "{name}"', "target_modules")
        saves_bias = config.bias == "all" or (config.bias == "lora_only" and adapted)
        for use in node.uses:
            if use.entry in held or not use.entry.learnable:
                continue
            if config.saves(name):
                raise _lacking_in_file(f'"{name}.{use.name}"', "modules_to_save or task_type")
            if saves_bias and use.name == "bias":
                raise _lacking_in_file(f'"{name}.bias"', f'bias="{config.bias}"')
    _require_tokens(found, config, scope, names)


def _layer_names(found: _Contents, config: AdapterConfig, scope: Scope) -> dict[Node, str]:
    """What the config calls each layer that the adapter's own base had too."""
    family = origin_of(scope.node).get("config", {}).get("model_type", "")
    path, stored = next(iter(found.names.items()))
    added, dropped = _prefixes(f"{path}.", f"{stored}.")
    paths = {node: scope.relative(node.path) for node in scope.nodes}
    inside = {node: path for node, path in paths.items() if path.startswith(dropped)}
    renamings: list[Callable[[str], str]] = [
        lambda path: in_memory(path, family),
        lambda path: path,
        lambda path: next(iter(other_names(path)), path),
    ]
    strays = []
    for rename in renamings:
        names = {
            node: added + rename(f"{path}.").removeprefix(dropped)[:-1]
            for node, path in inside.items()
        }
        adapted = (node for node in names if paths[node] in found.names)
        strays = [n for n in adapted if config.names_targets and not _is_target(n, names, config)]
        if not strays:
            return names
    raise CheckpointError(
        f'The adapter holds LoRA for "{found.names[paths[strays[0]]]}", which the target_modules '
        f"of its config leave out, so PEFT would not use it. {_INCOMPLETE}"
    )


def _prefixes(path: str, stored: str) -> tuple[str, str]:
    """What the file has before the block's paths, and what the block has before the file's."""
    first, rest = stored.split(".", 1)
    if rest and path in (rest, *other_names(rest)):
        return f"{first}.", ""
    first, rest = path.split(".", 1)
    return "", f"{first}." if rest in (stored, *other_names(stored)) else ""


def _is_target(node: Node, names: Mapping[Node, str], config: AdapterConfig) -> bool:
    layers = [node]
    if config.ties_adapters:
        layers += [other.node for use in node.uses for other in use.entry.uses]
    return any(config.adapts(names[layer]) for layer in layers if layer in names)


def _require_tokens(
    found: _Contents, config: AdapterConfig, scope: Scope, names: Mapping[Node, str]
) -> None:
    """Refuses trained tokens that are missing, or that differ between tied layers.

    They are written into their table, and so reach every layer that is tied to it.
    """
    trained = {_use(scope, path): rows for path, rows in found.rows.items() if rows.indices}
    tables = {use.entry: rows for use, rows in trained.items()}
    for path, (rows, array) in found.rows.items():
        entry = _use(scope, path).entry
        if entry not in tables:
            raise CheckpointError(
                f'The adapter holds tokens for "{path}", which its config lacks. {_INCOMPLETE}'
            )
        tokens = tables[entry]
        same = rows in ([], tokens.indices) and np.array_equal(array, tokens.array)
        tied = [use for use in entry.uses if use.kind == "embedding" and len(entry.uses) > 1]
        if not same or (tied and not trained.keys() & tied):
            raise CheckpointError(
                f'"{path}" is tied in the model, but has tokens of its own under the adapter. '
                "Load a base in which it is not tied."
            )
    found.rows = {path: rows for path, rows in found.rows.items() if rows.indices}
    if isinstance(config.tokens, dict):
        for node, name in names.items():
            if config.rows(name) and not any(use.entry in tables for use in node.uses):
                raise _lacking_in_file(f'the tokens of "{name}"', "trainable_token_indices")
    if config.tokens and not tables:
        raise _lacking_in_file("its tokens", "trainable_token_indices")


def _head_notes(config: AdapterConfig, found: _Contents, scope: Scope) -> dict[str, object]:
    """The names of the classes, which an export has put beside the head that it stored."""
    head = scope.uses[-1]
    labels = config.described.get("id2label")
    if not labels or scope.relative(head.path) not in found.values or not origin_of(scope.node):
        return {}
    listed = [str(labels[str(at)]) for at in range(len(labels))]
    return {"labels": listed, "problem_type": config.described.get("problem_type")}


def _lacking_in_file(what: str, option: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter's file lacks {what}, which its config promises with {option}. {_INCOMPLETE}"
    )


def _lacking_in_base(name: str, scope: Scope) -> CheckpointError:
    return CheckpointError(
        f'The adapter holds "{name}", which {scope.title} lacks. Load the base that it was made '
        "for, with no LoRA on it, and for a head with task= and classes=."
    )


def _path(name: str, scope: Scope) -> str:
    """The block's path for a name in the file. A base with a head has one prefix more."""
    first = next(iter(scope.node.children), "")
    for spelling in (name, *other_names(name)):
        for path in (spelling, f"{first}.{spelling}", spelling.partition(".")[2]):
            if isinstance(scope.paths.get(path), Use):
                return path
    is_half = name.endswith(("gate_proj.weight", "up_proj.weight"))
    if is_half and any(JOINED in path for path in scope.paths):
        raise CheckpointError(
            f'The adapter holds "{name}", which is half of a layer in {scope.title}. '
            "Merge it with PEFT's merge_and_unload, and load the merged model."
        )
    raise _lacking_in_base(name, scope)


def _require_fit(found: _Contents, block: Block, scope: Scope) -> None:
    """Refuses arrays whose shapes do not fit the model, and tied values that differ."""
    wanted: dict[str, tuple[int, ...]] = {}
    for (rank, alpha), paths in found.groups.items():
        if rank < 1 or not 0 < alpha < math.inf:
            raise CheckpointError(
                f"The adapter has r={rank} and lora_alpha={alpha}. Both must be above 0."
            )
        for target in linear_maps(paths, block._place, scope, bool(found.dropout)):
            layer = scope.relative(target.node.path)
            form = target.form
            paths_of = (scope.relative(u.path) for u in _use(scope, f"{layer}.weight").entry.uses)
            tokens = max(found.sizes().get(path, 0) for path in paths_of)
            if is_table(form):
                table = replace(form.like, num_embeddings=max(tokens, form.inputs))
                form = replace(form, like=table)
            elif layer == "lm_head":
                form = replace(form, outputs=max(tokens, form.outputs))
            for name, spec in factors_of(form, rank).items():
                wanted[f"{layer}.{name}.weight"] = spec._slots()["weight"].shape
    given = {path: array.shape for path, array in (found.factors | found.values).items()}
    for path, array in found.values.items():
        use = _use(scope, path)
        shape = use.value.shape or ()
        is_embedding = any(other.kind == "embedding" for other in use.entry.uses)
        grows = is_embedding or path.startswith("lm_head.")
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
    for path in wanted | given:
        if wanted.get(path) != given.get(path):
            raise CheckpointError(
                f'"{path}" has the shape {given.get(path)} in the adapter, and needs '
                f"{wanted.get(path)}. Load the base that it was made for, with as many classes, "
                "and check the ranks in its config."
            )


def _use(scope: Scope, path: str) -> Use:
    use = scope.paths[path]
    assert isinstance(use, Use)
    return use


def _parameter(block: Block, path: str) -> Parameter:
    """The value that had this path before LoRA moved its layer to `base_layer`."""
    layer, _, name = path.rpartition(".")
    moved = f"{layer}.base_layer.{name}"
    return block[moved if moved in block._place.scope().paths else path]
