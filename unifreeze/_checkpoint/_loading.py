"""`Block.load_weights`: putting a file's arrays into a model that exists."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._deltas import baseline_from, fill_in
from unifreeze._checkpoint._key_matching import KeyMatch, LoadReport, match_keys
from unifreeze._checkpoint._manifest import Manifest
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._dtypes import numpy_type
from unifreeze._errors import CheckpointError, PolicyError, listing, warn
from unifreeze._state import Baseline, Record, mark_loaded
from unifreeze._tree._commit import annotate, commit
from unifreeze._tree._decide import release_beside_new
from unifreeze._tree._scan import Entry, Scope
from unifreeze._tree._types import make_room

Trainable = bool | Literal["saved"]
# Gives a value's baseline from its entry, its name in the file, and its old and new array.
Tracker = Callable[[Entry, str, NDArray[np.generic] | None, NDArray[np.generic]], Baseline]


@dataclass(frozen=True)
class Arrival:
    """A value that was just read from a file: its name there, and its baseline."""

    name: str
    baseline: Baseline


def load_weights(
    scope: Scope,
    source: str | os.PathLike[str],
    strict: bool,
    rename: Mapping[str, str] | None,
    trainable: Trainable,
) -> LoadReport:
    files = locate(source)
    weights = Weights(files.weights)
    if weights.manifest is None:
        files.require_whole_model(str(source))
    check_trainable(trainable, weights)
    keys = match_keys(scope, weights, rename)
    if strict:
        keys.require_whole(weights, scope, "Or pass strict=False to load what fits.")
    elif weights.manifest and weights.manifest.kept.keys() - keys.names.values():
        keys.require_whole(weights, scope)  # a delta means nothing without all of its base
    if not keys.names:
        warnings.warn(f'Nothing in "{source}" fits {scope.title}.{keys.hint}', stacklevel=3)
    arrivals = write_values(
        weights, keys, lambda _, name, old, new: baseline_from(weights, files.source, name, new)
    )
    if trainable == "saved" and weights.manifest:
        restore_state(scope, weights.manifest, arrivals, keys.renamed)
    else:
        lifted = "load_weights(trainable=True)" if trainable else ""
        changes = {e: mark_loaded(e.record, lifted) for e in (*arrivals, *keys.implied)}
        for entry, arrival in arrivals.items():
            changes[entry] = replace(changes[entry], baseline=arrival.baseline)
        commit(release_beside_new(scope.node, changes))
        _note_loaded_layers(scope)
    return keys.report


def check_trainable(trainable: object, weights: Weights) -> None:
    if trainable not in (True, False, "saved"):
        raise PolicyError(f'trainable takes True, False or "saved", not {trainable!r}.')
    if trainable == "saved" and weights.manifest is None:
        raise CheckpointError(
            f'"{weights.path}" records no state: only block.save writes one. Leave trainable= out.'
        )


def write_values(weights: Weights, keys: KeyMatch, track: Tracker) -> dict[Entry, Arrival]:
    """Writes every value that fits, or on any fault none. It holds one copy of the old values."""
    kept = weights.manifest.kept if weights.manifest else {}
    if keys.absent:
        warn(
            f'"{weights.path}" has format version 1, which could not hold {listing(keys.absent)}. '
            "They stay as the model has them."
        )
    arrivals: dict[Entry, Arrival] = {}
    replaced: dict[Entry, NDArray[np.generic] | None] = {}
    # A lazy value cannot be given back, so those are read first and written last.
    lazy = {e: _read(weights, keys, e) for e in keys.names if e.value.shape is None}
    try:
        for entry, name in sorted(keys.names.items(), key=lambda pair: pair[0] in lazy):
            old = None if entry in lazy else entry.value.read()
            if name in kept and old is not None:
                new = fill_in(weights, name, kept[name], old.copy())
                make_room(entry, new)
                new = new.astype(entry.value.dtype, copy=False)
            else:
                new = lazy[entry] if old is None else _read(weights, keys, entry)
            arrivals[entry] = Arrival(name, track(entry, name, old, new))
            if old is None or not _same_bits(old, new):
                replaced[entry] = old
                entry.value.write(new)
    except BaseException:
        for entry, old in replaced.items():
            if old is not None:
                entry.value.write(old)
        raise
    return arrivals


def restore_state(
    scope: Scope,
    manifest: Manifest,
    arrivals: Mapping[Entry, Arrival],
    renamed: bool = False,
) -> None:
    """Gives the values that arrived the state that their file recorded."""
    changes: dict[Entry, Record] = {}
    for entry, arrival in arrivals.items():
        record = replace(manifest.records[arrival.name], paused=False)
        changes[entry] = replace(record, baseline=arrival.baseline)
    commit(changes)
    if renamed or len(arrivals) < len(scope.entries):
        _note_loaded_layers(scope)
        return
    for node in scope.nodes:
        annotate(node.layer, loaded=scope.relative(node.path) not in manifest.new_layers)


def _read(weights: Weights, keys: KeyMatch, entry: Entry) -> NDArray[np.generic]:
    """A value's array from the file, in the model's type. Copies of a tied value must agree."""
    name, *others = dict.fromkeys([keys.names[entry], *keys.copies.get(entry, ())])
    array = weights.read(name)
    for other in others:
        if not _same_bits(array, weights.read(other)):
            raise CheckpointError(
                f'"{name}" and "{other}" are tied in the model, but differ in "{weights.path}". '
                "Untie them in the model, or rename one away and pass strict=False."
            )
    make_room(entry, array)
    dtype = numpy_type(entry.value.dtype)
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        raise CheckpointError(
            f'"{name}" in "{weights.path}" holds numbers too large for the model\'s {dtype}. '
            "Load it into a model of a wider type."
        ) from None


def _same_bits(a: NDArray[np.generic], b: NDArray[np.generic]) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    word = f"u{min(a.itemsize, 8)}"
    first, second = (np.ascontiguousarray(x).reshape(-1).view(word) for x in (a, b))
    return np.array_equal(first, second)


def _note_loaded_layers(scope: Scope) -> None:
    """Marks the layers as loaded whose values all are."""
    for node in scope.nodes:
        uses = node.all_uses()
        if uses and all(use.entry.record.loaded for use in uses):
            for below in node.walk():
                if not below.layer.notes.loaded:
                    annotate(below.layer, loaded=True)
    if scope.entries and all(entry.record.loaded for entry in scope.entries):
        for node in scope.nodes:  # a slice has no node of its own above its layers
            annotate(node.layer, loaded=True)
