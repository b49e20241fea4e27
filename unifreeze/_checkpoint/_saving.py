"""`Block.save`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from unifreeze._assembling import spec_of
from unifreeze._checkpoint._atomic import replacing
from unifreeze._checkpoint._format import Manifest, write_manifest
from unifreeze._errors import CheckpointError
from unifreeze._place import Place


def save_block(
    place: Place, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None
) -> None:
    if place.names is not None and place.layer().sequential:
        chain = place.runnable()
        place = Place(place.backend, chain, "", chain)
    scope = place.scope()
    items = scope.items()
    if lazy := [item.path for item in items if item.value.shape is None]:
        raise CheckpointError(f'"{lazy[0]}" has no data yet. Run the model once, then save it.')
    manifest = Manifest(
        spec=spec_of(scope.node) if scope.whole else None,
        records={i.path: entry.record for i, entry in zip(items, scope.entries, strict=True)},
        ties={alias: item.path for item in items for alias in item.aliases},
        new_layers=tuple(scope.relative(n.path) for n in scope.nodes if not n.layer.notes.loaded),
        extra=extra or {},
    )
    arrays = {item.path: np.asarray(item.value.read(), order="C") for item in items}
    with replacing(path) as draft:
        save_file(arrays, str(draft), metadata=write_manifest(manifest))
