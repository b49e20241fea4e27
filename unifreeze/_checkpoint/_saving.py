"""`Block.save`: reading all of a model, then writing it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unifreeze._atomic import replacing
from unifreeze._checkpoint._adapters import adapters_in
from unifreeze._checkpoint._checksums import with_checksums
from unifreeze._checkpoint._deltas import keep
from unifreeze._checkpoint._formats._safetensors import DTYPES, write_safetensors
from unifreeze._checkpoint._formats._stored import MAX_ARRAYS, MAX_HEADER
from unifreeze._checkpoint._key_matching import require_memory
from unifreeze._checkpoint._manifest import Kept, Manifest, write_manifest
from unifreeze._checkpoint._native import write_native
from unifreeze._checkpoint._origins import placed_origins, write_origins
from unifreeze._edit._replace import spec_of
from unifreeze._engines import is_main_process
from unifreeze._errors import CheckpointError
from unifreeze._state import Baseline
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint in memory."""

    arrays: dict[str, NDArray[np.generic]]
    manifest: Manifest
    writes: bool = True  # of several processes, all read the model and the first writes it


def save_block(
    place: Place,
    path: str | os.PathLike[str],
    extra: Mapping[str, object] | None = None,
    delta: bool = False,
) -> None:
    write_snapshot(take_snapshot(place, extra, delta), path)


def stored_scope(place: Place) -> Scope:
    """What a file of this block covers. A slice that can run is a model of its own."""
    if place.names is not None and place.layer().sequential and place.backend.builder:
        chain = place.runnable()
        place = Place(place.backend, chain, "", chain)
    return place.scope(stored=True)


def take_snapshot(
    place: Place, extra: Mapping[str, object] | None = None, delta: bool = False
) -> Snapshot:
    """Reads all that a checkpoint holds. `extra` has further sections for its manifest."""
    scope = stored_scope(place)
    items = scope.items()
    for item in items:
        require_memory(item.path, item.value)
        if item.value.shape is None:
            raise CheckpointError(f'"{item.path}" has no data yet. Run the model, then save it.')
        if item.value.dtype not in DTYPES.values():
            raise CheckpointError(
                f'"{item.path}" is {item.value.dtype}, which safetensors cannot hold. Convert it.'
            )
    records = {item.path: entry.record for item, entry in zip(items, scope.entries, strict=True)}
    if delta and not any(record.loaded for record in records.values()):
        raise CheckpointError(
            f"Nothing in {scope.title} was loaded, so a delta has no base. Leave delta=True out."
        )
    arrays: dict[str, NDArray[np.generic]] = {}
    kept: dict[str, Kept] = {}
    for item in items:
        array = item.value.read()
        baseline = records[item.path].baseline or Baseline()
        part = keep(array, baseline, item.state) if delta else None
        if part is None:
            arrays[item.path] = array
            continue
        kept[item.path] = part
        if part.rows:
            arrays[item.path] = array[list(part.rows)]
    manifest = Manifest(
        spec=spec_of(scope.node) if scope.whole else None,
        records=records,
        ties={alias: item.path for item in items for alias in item.aliases},
        new_layers=tuple(scope.relative(n.path) for n in scope.nodes if not n.layer.notes.loaded),
        extra={**write_origins(scope), **write_native(scope, place.backend), **(extra or {})},
        kept=kept,
        adapters=adapters_in(scope),
    )
    return Snapshot(arrays, manifest, writes=is_main_process(place.backend))


def write_snapshot(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    target = Path(path).expanduser()
    if target.is_dir():
        example = target / "model.safetensors"
        raise CheckpointError(f'"{target}" is a folder. Name a file, such as "{example}".')
    if str(target.resolve()) in {kept.source for kept in snapshot.manifest.kept.values()}:
        raise CheckpointError(f'"{target}" is the base of this delta. Save it under another name.')
    if not snapshot.writes:
        return
    manifest = replace(snapshot.manifest, extra=placed_origins(snapshot.manifest.extra, target))
    metadata = with_checksums(snapshot.arrays, write_manifest(manifest, target))
    with replacing(target) as draft:
        write_safetensors(draft, snapshot.arrays, metadata)
        with draft.open("rb") as file:
            header = int.from_bytes(file.read(8), "little")
        if header > MAX_HEADER or len(snapshot.arrays) > MAX_ARRAYS:
            raise CheckpointError(
                f'"{target}" would list too many arrays or rows to be opened again. '
                "Save the model's children one by one."
            )
