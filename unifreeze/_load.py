"""`load`: a Block over a pretrained model."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._assembling import assemble, leaves
from unifreeze._block import Block
from unifreeze._checkpoint._format import Manifest
from unifreeze._checkpoint._reading import Weights
from unifreeze._checkpoint._sources import locate
from unifreeze._commit import annotate, commit
from unifreeze._engines import backend_named, builder_of
from unifreeze._errors import CheckpointError, PolicyError, listing
from unifreeze._models._recognising import Architecture, recognise
from unifreeze._place import Place
from unifreeze._state import lift
from unifreeze._tree import join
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
    state that the file recorded.
    """
    if trainable not in (True, False, "saved"):
        raise PolicyError(f'trainable takes True, False or "saved", not {trainable!r}.')
    backend = backend_named(engine)
    files = locate(source)
    weights = Weights(files.weights)
    manifest = weights.manifest
    if manifest is None:
        if trainable == "saved":
            raise CheckpointError(
                f'"{source}" records no state: only block.save writes one. Leave trainable= out.'
            )
        model = recognise(str(source), files.config(), weights.shapes)
    elif manifest.spec is None:
        raise CheckpointError(
            f'"{source}" holds a wrapped model, whose layers only its own code can make. '
            "Make that model, then call uf.wrap(model).load_weights(path)."
        )
    else:
        model = Architecture(manifest.spec, manifest.ties)
    _check_fit(str(source), model, weights.shapes)

    def read(path: str, slot: Slot) -> NDArray[Any]:
        name = model.stored_as.get(path, path)
        if name not in weights.shapes:
            return np.zeros(slot.shape, slot.dtype)
        return weights.read(name).astype(slot.dtype, copy=False)

    layer = assemble(model.spec, backend, read, loaded=True)
    place = Place(backend, layer, "", layer)
    if manifest is not None:
        _tie(place, manifest.ties)
    if device is not None:
        builder_of(backend).place(layer, str(device))
    if manifest is not None and trainable == "saved":
        _restore(place, manifest)
    elif trainable:
        commit({e: lift(e.record, "load(trainable=True)") for e in place.scope().entries})
    return Block(place)


def _check_fit(source: str, model: Architecture, shapes: Mapping[str, tuple[int, ...]]) -> None:
    wanted = {
        model.stored_as.get(join(path, name), join(path, name)): slot.shape
        for path, leaf in leaves(model.spec)
        for name, slot in leaf._slots().items()
    }
    faults = {
        # Files from before PyTorch counted batches lack the counters.
        "Missing": [p for p in wanted if p not in shapes and not p.endswith("num_batches_tracked")],
        "Unexpected": [p for p in shapes if p not in wanted and p not in model.unused],
        "Wrong shape": [p for p in wanted if shapes.get(p, wanted[p]) != wanted[p]],
    }
    if any(faults.values()):
        found = " ".join(f"{name}: {listing(paths)}." for name, paths in faults.items() if paths)
        raise CheckpointError(
            f'The weights in "{source}" do not fit its architecture. {found} If it is a variant, '
            "make the model with its own library and call uf.wrap(model, was_loaded=True)."
        )


def _tie(place: Place, ties: Mapping[str, str]) -> None:
    uses = {use.path: use for use in place.scope().uses}
    for alias, path in ties.items():
        use, source = uses[alias], uses[path]
        builder_of(place.backend).tie(use.node.layer, use.name, source.node.layer, source.name)


def _restore(place: Place, manifest: Manifest) -> None:
    scope = place.scope()
    for node in scope.nodes:
        annotate(node.layer, loaded=node.path not in manifest.new_layers)
    commit({entry: manifest.records[use.path] for entry, use in scope.entries.items()})
