"""`load` for native models: transformers' own classes, from published files or a checkpoint."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._checkpoint._deltas import baseline_from, complete
from unifreeze._checkpoint._digests import digests_of
from unifreeze._checkpoint._formats._stored import Stored
from unifreeze._checkpoint._key_matching import COUNTER, match_keys
from unifreeze._checkpoint._loading import Trainable, restore_state, write_values
from unifreeze._checkpoint._native import (
    Request,
    SavedNative,
    head_of,
    outline_in,
    outline_of,
    place_of,
    require_enough,
    transformers_of,
    with_labels,
)
from unifreeze._checkpoint._origins import base_name, read_origins, source_of
from unifreeze._checkpoint._sources import Files, locate
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._create._values import drawn_for_head, tie
from unifreeze._digests import array_digest
from unifreeze._dtypes import is_half, numpy_type
from unifreeze._edit._matching import repeated_blocks
from unifreeze._errors import CheckpointError, listing, warn
from unifreeze._models._published import CONSTANTS
from unifreeze._models._registry import require_loadable
from unifreeze._state import Baseline, Record, mark_loaded
from unifreeze._tree._commit import annotate, commit
from unifreeze._tree._decide import release_beside_new
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, Scope, Use, join
from unifreeze._tree._types import fit_types
from unifreeze.backend import Backend
from unifreeze.nn._spec import Slot
from unifreeze.recipes._lora import lora

Arrays = dict[str, NDArray[np.generic]]

_PRETRAINING_ONLY = "mask_token", "masked_spec_embed"


def load_published(
    request: Request,
    backend: Backend,
    files: Files,
    weights: Weights,
    labels: list[str] | None,
    keeps: bool,
    trainable: Trainable,
) -> Place:
    """transformers' model for published files. With `keeps`, one of 16 bits stays so."""
    config = files.config()
    require_loadable(request.source, config)
    if request.classes:
        config = with_labels(config, labels or [f"LABEL_{at}" for at in range(request.classes)])
    if request.task:
        outline = outline_of(backend, config, request.task)
    else:
        outline = outline_in(backend, config, weights)
    head = head_of(outline, config)
    require_enough(request.source, outline, head, weights)
    dtype = _main_type(weights) if keeps else "float32"
    arrays = _read(weights, dtype)
    names = {array_digest(array): name for name, array in arrays.items()}
    origin = {**source_of(files), "native": True, "head": head[-1] if head else None}
    generation = files.config("generation_config.json")
    native, faults = transformers_of(backend).load(
        outline.root.native, arrays, dtype, base_name(origin), generation
    )
    del arrays
    place = place_of(backend, native)
    scope = place.scope()
    of_head = [use for use in scope.uses if use.node.path in head]
    redrawn = {use.path for use in of_head} if request.classes else set()
    _require_fit(request, scope, of_head, {name: x - redrawn for name, x in faults.items()})
    new = {use.entry for use in scope.uses if _is_new(use, faults["missing"] | redrawn)}
    _widen(place, new, dtype)
    for use in of_head if request.classes else ():
        use.value.write(drawn_for_head(use.path, Slot(use.value.shape or ())))
    baselines = {
        entry: _baseline(use, names, files.source)
        for entry, use in scope.entries.items()
        if entry not in new
    }
    _mark_loaded(scope, baselines, trainable)
    annotate(place.root, origin=json.dumps(origin))
    return place


def load_saved(
    source: str,
    backend: Backend,
    files: Files,
    weights: Weights,
    keeps: bool,
    trainable: Trainable,
) -> Place:
    """The native model that `save` wrote, with the layers and adapters that it had been given."""
    manifest, saved = weights.manifest, SavedNative.of(weights)
    assert manifest is not None and saved is not None
    with faults_of(weights.path):
        origins = read_origins(manifest)
        origin = json.loads(origins[""])
    require_loadable(source, saved.config)
    outline = outline_of(backend, saved.config)
    is_converted = any(not kept.source for kept in manifest.kept.values())
    base = _converted_base(outline, origin["source"]) if is_converted else None
    whole = complete(weights, base)
    require_enough(source, outline, [origin.get("head")], whole)
    dtype = _main_type(whole) if keeps else "float32"
    arrays = {path.replace(".base_layer.", "."): x for path, x in _read(whole, dtype).items()}
    native, _ = transformers_of(backend).load(
        outline.root.native, arrays, dtype, base_name(origin), saved.generation
    )
    del arrays
    place = place_of(backend, native)
    _restore_layers(place, saved, whole, dtype)
    scope = place.scope(stored=True)
    _require_same_types(source, scope, saved)
    whole = Weights(weights.path) if whole is weights else whole
    whole.manifest = replace(manifest, kept={})  # its arrays are complete now
    keys = match_keys(scope, whole)
    keys.require_whole(whole, scope, "Then call uf.wrap(model).load_weights(path).")
    arrivals = write_values(
        whole, keys, lambda _, name, old, new: baseline_from(weights, files.source, name, new)
    )
    if trainable == "saved":
        restore_state(scope, manifest, arrivals)
    else:
        baselines = dict.fromkeys(scope.entries, Baseline())
        _mark_loaded(scope, baselines | {e: x.baseline for e, x in arrivals.items()}, trainable)
    for node in scope.nodes:
        if node.path in origins:
            annotate(node.layer, origin=origins[node.path])
    return place


def _main_type(weights: Weights) -> str:
    """The type of most of a file if that has 16 bits, and otherwise float32."""
    sizes = Counter[str]()
    for stored in weights.arrays.values():
        sizes[stored.dtype.name] += math.prod(stored.shape)
    usual = max(sizes, key=sizes.__getitem__, default="float32")
    return usual if is_half(usual) else "float32"


def _read(weights: Weights, dtype: str) -> Arrays:
    """All arrays. Each is widened as it is read, so that the file is never held in two types."""
    arrays = {}
    for name in weights.arrays:
        array = weights.read(name)
        widens = is_half(array.dtype) and dtype == "float32"
        arrays[name] = array.astype(dtype) if widens else array
    return arrays


def _require_fit(
    request: Request, scope: Scope, head: list[Use], faults: Mapping[str, set[str]]
) -> None:
    """Refuses a file that does not fit its config, and warns if its body has less or more."""
    source = request.source
    if request.task and any(use.path in faults["missing"] for use in head):
        raise CheckpointError(
            f'This file has no head for task="{request.task}". Pass classes= too.'
        )
    blocks = repeated_blocks(scope)
    inside = {use for block in blocks for use in block.all_uses()}
    learnable = [use for use in scope.entries.values() if use.entry.learnable]
    end = max((at for at, use in enumerate(learnable, 1) if use in inside), default=0)
    body = [use.path for use in learnable[:end] if not use.path.endswith(_PRETRAINING_ONLY)]
    lacking = [path for path in body if path in faults["missing"]]
    misshapen = sorted(faults["mismatched"])
    if misshapen or len(lacking) > len(body) / 2:
        raise CheckpointError(
            f'The weights in "{source}" do not fit its config. '
            f"{'Wrong shape' if misshapen else 'Missing'}: {listing(misshapen or lacking)}. "
            "Download or save it again."
        )
    if lacking:
        warn(f'"{source}" lacks {listing(lacking)}, which start at random and train.')
    lists = tuple({block.path.removesuffix(block.name) for block in blocks} - {""})
    spare = (name for name in faults["unexpected"] if not name.endswith(CONSTANTS))
    if left := sorted(name for name in spare if name.startswith(lists)):
        warn(f'The blocks in "{source}" hold {listing(left)}, which transformers leaves out.')


def _is_new(use: Use, unfilled: Collection[str]) -> bool:
    """Whether a value was drawn and not read. Many files leave out constants and counters."""
    path = join(use.node.path, "running_mean") if use.name == COUNTER else use.path
    return path in unfilled and use.value.nature != "buffer"


def _widen(place: Place, entries: Collection[Entry], dtype: str) -> None:
    """Makes some values of a 16-bit model float32, in layers that cast their inputs and outputs."""
    halves = {entry for entry in entries if is_half(entry.value.dtype)}
    if halves:
        for entry in halves:
            entry.value.widen()
        wide = {entry.value.identity for entry in halves}
        scope = place.scope()
        others = [use for use in scope.uses if use.value.identity not in wide]
        fit_types(place.backend, scope.node, dtype, others)


def _baseline(use: Use, names: Mapping[bytes, str], source: str) -> Baseline:
    """What a value holds now, and where. transformers renames values, so its content tells that.

    A value that transformers has joined or split is in no file, so its baseline has no source.
    """
    if not use.value.persistent:
        return Baseline()
    array = use.value.read()
    if name := names.get(array_digest(array)):
        return Baseline(digests_of(array), source, name)
    return Baseline(digests_of(array), name=use.path) if use.entry.learnable else Baseline()


def _mark_loaded(scope: Scope, baselines: Mapping[Entry, Baseline], trainable: Trainable) -> None:
    cause = "load(trainable=True)" if trainable else ""
    changes = {entry: entry.record for entry in scope.entries}
    for entry, baseline in baselines.items():
        record = Record(changes[entry].initial)  # without the choices of adding LoRA again
        changes[entry] = replace(mark_loaded(record, cause), baseline=baseline)
    commit(release_beside_new(scope.node, changes))
    for node in scope.nodes:
        annotate(node.layer, loaded=all(use.entry in baselines for use in node.all_uses()))


def _converted_base(outline: Place, source: str) -> Weights:
    """A delta's base, with the values that transformers makes of its file in place of that's."""
    base = Weights(locate(source).weights)
    backend = outline.backend
    native, _ = transformers_of(backend).load(
        outline.root.native, _read(base, "float32"), "float32", source, {}
    )
    values = {use.path: use.value for use in place_of(backend, native).scope().uses}
    base.arrays = {p: Stored(x.shape or (), numpy_type(x.dtype), x.read) for p, x in values.items()}
    return base


def _restore_layers(place: Place, saved: SavedNative, whole: Weights, dtype: str) -> None:
    """Gives a model the layers, sizes, types and ties that it had when it was saved."""
    assert whole.manifest is not None
    block = Block(place)
    stored = {path.replace(".base_layer.", "."): x for path, x in whole.arrays.items()}
    held = [(use, stored[use.path]) for use in place.scope().uses if use.path in stored]
    own = [(use, x) for use, x in held if use.node.path not in saved.layers]
    _widen(place, [use.entry for use, x in own if x.dtype == np.float32], dtype)
    for use, array in own:
        if use.entry.learnable and use.value.shape != array.shape:  # it has grown
            use.value.resize(np.zeros(array.shape, use.value.dtype))
    with warnings.catch_warnings(action="ignore"):  # the user has had them once
        for path, spec in saved.layers.items():
            block.replace(path, spec)
        for (rank, scale, dropout), paths in saved.adapters.items():
            lora(block, paths, rank=rank, alpha=scale * rank, dropout=dropout)
    known = place.scope().paths  # any that is missing is refused when the values are matched
    tie(place, {a: b for a, b in whole.manifest.ties.items() if a in known and b in known})


def _require_same_types(source: str, scope: Scope, saved: SavedNative) -> None:
    now = {node.path: node.layer.type_name for node in scope.nodes}
    if other := [path for path, name in saved.types.items() if now.get(path) != name]:
        raise CheckpointError(
            f'"{source}" has a {saved.types[other[0]]} at "{other[0]}", which other code put '
            "there. Make that model again, then call uf.wrap(model).load_weights(path)."
        )
