"""Which model a file of weights holds, and whether the weights fit it."""

import math
from collections.abc import Mapping
from dataclasses import replace

from unifreeze._checkpoint._adapters import has_parts_of_lora
from unifreeze._checkpoint._key_matching import COUNTER
from unifreeze._checkpoint._native import SECTION, Request
from unifreeze._checkpoint._sources import Files
from unifreeze._checkpoint._weights import Weights, adapter_error
from unifreeze._edit._replace import leaves
from unifreeze._errors import CheckpointError, listing
from unifreeze._models._architecture import NotOurs
from unifreeze._models._published import Published
from unifreeze._models._registry import Architecture, recognise
from unifreeze._tree._scan import join
from unifreeze.backend import Backend

_MAX_SHARING = 100  # how many times its file's size a model may be, through ties


def model_in(request: Request, files: Files, weights: Weights) -> Architecture | Backend:
    """The spec of the model in a file, or for a native model the backend that makes it."""
    source = request.source
    if weights.manifest is None:
        _require_plain_model(source, files, weights)
    elif request.task:
        raise CheckpointError(
            f'"{source}" was saved with its layers, so task= cannot choose them. Leave it out, and '
            "give it another head with block.replace."
        )
    elif SECTION in weights.manifest.extra:
        return request.for_transformers()
    elif request.native:
        raise CheckpointError(
            f'"{source}" was not saved from a native model, so native=True cannot open it. '
            "Export it, and load that folder."
        )
    if request.native:
        return request.for_transformers()
    try:
        return _architecture_of(request, files, weights)
    except NotOurs as cause:
        if "model_type" not in files.config():
            raise
        return request.for_transformers(cause)


def _require_plain_model(source: str, files: Files, weights: Weights) -> None:
    if files.is_adapter:
        raise adapter_error(source)
    files.require_whole_model(source)
    if has_parts_of_lora(weights):
        raise CheckpointError(
            f'"{source}" holds the parts of LoRA layers, as save_pretrained writes them. Open '
            "it with transformers and call uf.wrap, or write a plain model with block.export."
        )


def _architecture_of(request: Request, files: Files, weights: Weights) -> Architecture:
    """The spec that `save` stored, or that of the family which the config names."""
    source = request.source
    manifest = weights.manifest
    if manifest is None:
        config = files.config()
        request.require_our_head(config)
        if weights.architecture and not config.keys() & {"model_type", "architecture"}:
            config = {**config, "architecture": weights.architecture}
        file = Published(config, weights.shapes, request.task, request.classes, weights.equal)
        return replace(recognise(source, file), config=config)
    if manifest.spec is None:
        raise CheckpointError(
            f'"{source}" holds layers that only your own code can make, such as a Module or a '
            "wrapped model. Make the model again with uf.build or uf.wrap, then call "
            "load_weights(path) on it."
        )
    paths = {join(path, name) for path, leaf in leaves(manifest.spec) for name in leaf._slots()}
    if odd := sorted(paths ^ {*manifest.records, *manifest.ties}):
        raise CheckpointError(
            f'The spec and the values of "{source}" disagree on {listing(odd)}. Save it again.'
        )
    return Architecture(manifest.spec, manifest.ties, ties=manifest.ties)


def check_fit(source: str, model: Architecture, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Compares the spec's sizes with the file's, before any memory is taken."""
    wanted = [
        (model.stored_as.get(join(path, name), join(path, name)), slot.shape)
        for path, leaf in leaves(model.spec)
        for name, slot in leaf._slots().items()
        if not model.is_new(path)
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
            "pass native=True, or make it with its own library and call uf.wrap."
        )
    stored = sum(math.prod(shape) for shape in shapes.values())
    built = sum(math.prod(shape) for _, shape in wanted)
    if built > max(_MAX_SHARING * stored, 2**24):
        raise CheckpointError(
            f'"{source}" ties its values into a model over {_MAX_SHARING} times its own size, '
            "which is the limit. Build the model yourself and call load_weights."
        )
