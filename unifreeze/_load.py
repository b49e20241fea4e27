"""`load`: a Block from published weights, or from a file that `save` wrote."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._checkpoint._architectures import architecture_of, check_fit
from unifreeze._checkpoint._deltas import baseline_from, complete
from unifreeze._checkpoint._loading import Arrival, check_trainable, restore_state
from unifreeze._checkpoint._origins import note_origin, read_origins
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._dtypes import is_half
from unifreeze._edit._replace import assemble, leaves, seeded
from unifreeze._engines import backend_named, builder_of
from unifreeze._errors import CheckpointError, require_whole, warn
from unifreeze._models._architecture import Architecture
from unifreeze._models._published import TASKS
from unifreeze._state import Baseline, Record, lift
from unifreeze._tree._commit import annotate, commit
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope, join
from unifreeze.backend import Backend
from unifreeze.nn._spec import Slot

_HEAD_SPREAD = 0.02  # of a new head's weights, as in transformers


def load(
    source: str | os.PathLike[str],
    *,
    engine: str,
    trainable: bool | Literal["saved"] = False,
    device: str | None = None,
    dtype: Literal["float32", "auto"] = "float32",
    revision: str | None = None,
    task: str | None = None,
    classes: int | Sequence[str] | None = None,
) -> Block:
    """A pretrained model from a Hugging Face id, a local folder or a file that `save` wrote.

    What is loaded starts frozen. A delta is opened over the base that it names.

    Args:
        source: The id or the path.
        engine: The engine to build it on.
        trainable: True lifts the default that loaded values are frozen, and "saved" restores the
            state that the file recorded.
        device: Where to put the model.
        dtype: "auto" keeps the 16-bit values of a file as they are, in half the memory. The
            model computes in float32 either way.
        revision: For an id, a branch, a tag or a commit.
        task: "sequence", "token" or "image": which of transformers' heads the model is to have.
        classes: Their number or their names, for a new head. Without it the head is the file's.

    Example:
        >>> net = uf.load("timm/resnet18.a1_in1k", engine="torch", task="image", classes=3)
        >>> [value.path for value in net.parameters() if value.trainable]
        ['fc.weight', 'fc.bias']
    """
    backend = backend_named(engine)
    count, labels = _read_classes(task, classes)
    if dtype not in ("float32", "auto"):
        raise CheckpointError(f'dtype takes "float32" or "auto", not {dtype!r:.40}.')
    files = locate(source, revision)
    weights = Weights(files.weights)
    check_trainable(trainable, weights)
    model = architecture_of(str(source), files, weights, task, count)
    manifest = weights.manifest
    weights = complete(weights)
    check_fit(str(source), model, weights.shapes)
    keeps = dtype == "auto" and trainable in (False, "saved")
    halves = _half_types(model, weights, backend) if keeps else {}
    with faults_of(files.weights):
        origins = read_origins(manifest) if manifest else {}
    arrivals: dict[str, Arrival] = {}

    def read(path: str, slot: Slot) -> NDArray[np.generic]:
        name = model.stored_as.get(path, path)
        if model.is_new(path) and len(slot.shape) > 1:
            return seeded(0)(path, replace(slot, start="normal", scale=_HEAD_SPREAD))
        if model.is_new(path) or path in model.ties:
            return np.zeros(slot.shape, halves.get(path, slot.dtype))
        if name not in weights.arrays:
            arrivals[path] = Arrival(name, Baseline())
            return np.zeros(slot.shape, slot.dtype)
        array = weights.read(name).astype(halves.get(path, slot.dtype), copy=False)
        arrivals[path] = Arrival(name, baseline_from(weights, files.source, name, array))
        return array

    layer = assemble(model.spec, backend, read, loaded=True)
    place = Place(backend, layer, "", layer)
    _tie(place, model.ties)
    if device is not None:
        builder_of(backend).place(layer, str(device))
    scope = place.scope()
    for node in scope.nodes:
        if any(use.path in halves for use in node.uses):
            builder_of(backend).widen(node.layer)
            annotate(node.layer, widens=True)
    arrived = {use.entry: arrivals[use.path] for use in scope.uses if use.path in arrivals}
    if manifest is not None and trainable == "saved":
        restore_state(scope, manifest, arrived)
    else:
        cause = "load(trainable=True)" if trainable else ""
        commit({e: replace(lift(e.record, cause), baseline=a.baseline) for e, a in arrived.items()})
    _mark_new(scope, model)
    if manifest is None:
        note_origin(scope, model, files, labels)
    for node in (node for node in scope.nodes if node.path in origins):
        annotate(node.layer, origin=origins[node.path])
    return Block(place)


def _read_classes(task: str | None, classes: Any) -> tuple[int | None, list[str] | None]:
    """Checks the arguments for a new head, and gives the number of classes and their names."""
    if task not in (None, *TASKS) or (task is None and classes is not None):
        raise CheckpointError(
            f'Name the head with task="sequence", "token" or "image", not {task!r}.'
        )
    if classes is None:
        return None, None
    if isinstance(classes, str) or not np.ndim(classes):
        require_whole("classes, if it is no list of names,", classes, 1, CheckpointError)
        return int(classes), None
    labels = [str(label) for label in classes]
    if not labels or len(set(labels)) < len(labels):
        raise CheckpointError(f"classes must name each class once, not be {labels!r:.80}.")
    return len(labels), labels


def _half_types(model: Architecture, weights: Weights, backend: Backend) -> dict[str, str]:
    """The 16-bit type of each value that keeps it, by path. Batch norms could not move in one."""
    paths = (
        join(path, name)
        for path, leaf in leaves(model.spec)
        if not (model.is_new(path) or "running_mean" in leaf._slots())
        for name in leaf._slots()
    )
    types = {path: weights.arrays[model.stored_as.get(path, path)].dtype.name for path in paths}
    halves = {path: name for path, name in types.items() if is_half(name)}
    if halves and not builder_of(backend).widens:
        warn(
            f'{backend.name} cannot compute with 16-bit values in float32, so dtype="auto" holds '
            "them as float32 here. The outputs are the same, and no memory is saved."
        )
        return {}
    return halves


def _mark_new(scope: Scope, model: Architecture) -> None:
    """Marks what the file did not fill, such as a new head, as not loaded."""
    commit({entry: Record(True) for entry, use in scope.entries.items() if model.is_new(use.path)})
    for node in scope.nodes if model.new else ():
        if any(model.is_new(use.path) for use in node.all_uses()):
            annotate(node.layer, loaded=False)


def _tie(place: Place, ties: Mapping[str, str]) -> None:
    uses = {use.path: use for use in place.scope().uses}
    for alias, path in ties.items():
        use, source = uses[alias], uses[path]
        builder_of(place.backend).tie(use.node.layer, use.name, source.node.layer, source.name)
