"""`load`: a Block over a pretrained model."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._assembling import assemble
from unifreeze._block import Block
from unifreeze._checkpoint._architectures import architecture_of, check_fit
from unifreeze._checkpoint._deltas import baseline_from, complete
from unifreeze._checkpoint._digests import with_baseline
from unifreeze._checkpoint._loading import Arrival, check_trainable, restore_state
from unifreeze._checkpoint._reading import Weights
from unifreeze._checkpoint._sources import locate
from unifreeze._commit import commit
from unifreeze._engines import backend_named, builder_of
from unifreeze._place import Place
from unifreeze._state import Baseline, lift
from unifreeze.nn._spec import Slot


def load(
    source: str | os.PathLike[str],
    *,
    engine: str,
    trainable: bool | Literal["saved"] = False,
    device: str | None = None,
) -> Block:
    """A pretrained model from a Hugging Face id, a local folder or a file that `save` wrote.

    It starts frozen. `trainable=True` lifts that default, and `trainable="saved"` restores the
    state that the file recorded. A delta is opened over the base that it names.
    """
    backend = backend_named(engine)
    files = locate(source)
    weights = Weights(files.weights)
    check_trainable(trainable, weights)
    model = architecture_of(str(source), files, weights)
    weights, manifest = complete(weights), weights.manifest
    check_fit(str(source), model, weights.shapes)
    arrivals: dict[str, Arrival] = {}

    def read(path: str, slot: Slot) -> NDArray[Any]:
        name = model.stored_as.get(path, path)
        if name not in weights.arrays:
            arrivals[path] = Arrival(name, Baseline())
            return np.zeros(slot.shape, slot.dtype)
        array = weights.read(name).astype(slot.dtype, copy=False)
        arrivals[path] = Arrival(name, baseline_from(weights, files.source, name, array))
        return array

    layer = assemble(model.spec, backend, read, loaded=True)
    place = Place(backend, layer, "", layer)
    if manifest is not None:
        _tie(place, manifest.ties)
    if device is not None:
        builder_of(backend).place(layer, str(device))
    scope = place.scope()
    arrived = {entry: arrivals[use.path] for entry, use in scope.entries.items()}
    if manifest is not None and trainable == "saved":
        restore_state(scope, manifest, arrived)
    else:
        cause = "load(trainable=True)" if trainable else ""
        commit({e: with_baseline(lift(e.record, cause), a.baseline) for e, a in arrived.items()})
    return Block(place)


def _tie(place: Place, ties: Mapping[str, str]) -> None:
    uses = {use.path: use for use in place.scope().uses}
    for alias, path in ties.items():
        use, source = uses[alias], uses[path]
        builder_of(place.backend).tie(use.node.layer, use.name, source.node.layer, source.name)
