"""`load`: a Block over a pretrained model."""

import math
import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._assembling import assemble, leaves
from unifreeze._block import Block
from unifreeze._checkpoint._deltas import baseline_from, complete
from unifreeze._checkpoint._digests import with_baseline
from unifreeze._checkpoint._fitting import COUNTER
from unifreeze._checkpoint._loading import Arrival, check_trainable, restore_state
from unifreeze._checkpoint._reading import Weights
from unifreeze._checkpoint._sources import Files, locate
from unifreeze._commit import commit
from unifreeze._engines import backend_named, builder_of
from unifreeze._errors import CheckpointError, listing
from unifreeze._models._recognising import Architecture, recognise
from unifreeze._place import Place
from unifreeze._state import Baseline, lift
from unifreeze._tree import join
from unifreeze.nn._spec import Slot

_MAX_SHARING = 100  # how many times its file's size a model may be, through ties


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
    model = _architecture(str(source), files, weights)
    weights, manifest = complete(weights), weights.manifest
    _check_fit(str(source), model, weights.shapes)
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


def _architecture(source: str, files: Files, weights: Weights) -> Architecture:
    manifest = weights.manifest
    if manifest is None:
        return recognise(source, files.config(), weights.shapes)
    if manifest.spec is None:
        raise CheckpointError(
            f'"{source}" holds a wrapped model, whose layers only its own code can make. '
            "Make that model, then call uf.wrap(model).load_weights(path)."
        )
    paths = {join(path, name) for path, leaf in leaves(manifest.spec) for name in leaf._slots()}
    if odd := sorted(paths ^ {*manifest.records, *manifest.ties}):
        raise CheckpointError(
            f'The spec and the values of "{source}" disagree on {listing(odd)}. Save it again.'
        )
    return Architecture(manifest.spec, manifest.ties)


def _check_fit(source: str, model: Architecture, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Compares the spec's sizes with the file's, before any memory is taken."""
    wanted = [
        (model.stored_as.get(join(path, name), join(path, name)), slot.shape)
        for path, leaf in leaves(model.spec)
        for name, slot in leaf._slots().items()
    ]
    faults = {
        "Missing": [p for p, _ in wanted if p not in shapes and not p.endswith(COUNTER)],
        "Unexpected": sorted(shapes.keys() - dict(wanted).keys() - model.unused),
        "Wrong shape": [p for p, shape in wanted if shapes.get(p, shape) != shape],
    }
    if any(faults.values()):
        found = " ".join(f"{name}: {listing(paths)}." for name, paths in faults.items() if paths)
        raise CheckpointError(
            f'The weights in "{source}" do not fit its architecture. {found} If it is a variant, '
            "make the model with its own library and call uf.wrap(model, was_loaded=True)."
        )
    stored, built = sum(map(math.prod, shapes.values())), sum(math.prod(s) for _, s in wanted)
    if built > max(_MAX_SHARING * stored, 2**24):
        raise CheckpointError(
            f'"{source}" ties its values into a model over {_MAX_SHARING} times its own size, '
            "which is the limit. Build the model yourself and call load_weights."
        )


def _tie(place: Place, ties: Mapping[str, str]) -> None:
    uses = {use.path: use for use in place.scope().uses}
    for alias, path in ties.items():
        use, source = uses[alias], uses[path]
        builder_of(place.backend).tie(use.node.layer, use.name, source.node.layer, source.name)
