"""`wrap`, `build` and `load`: a Block from a model, a spec or a file. `unwrap` is the way back."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block, require_block
from unifreeze._checkpoint._architectures import check_fit, model_in
from unifreeze._checkpoint._deltas import baseline_from, complete
from unifreeze._checkpoint._digests import baselined
from unifreeze._checkpoint._loading import Arrival, Trainable, check_trainable, restore_state
from unifreeze._checkpoint._native import Request
from unifreeze._checkpoint._origins import note_base_folders, note_origin, read_origins
from unifreeze._checkpoint._sources import Files, locate
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._create._native import load_published, load_saved
from unifreeze._create._pooling import refuse_pooled_logits
from unifreeze._create._values import drawn_for_head, tie
from unifreeze._dtypes import is_half
from unifreeze._edit._matching import match, require_whole_values
from unifreeze._edit._replace import assemble, leaves, low_rank_of, seeded
from unifreeze._engines import backend_named, builder_of, view_of
from unifreeze._errors import CheckpointError, EngineError, PolicyError, require_whole, warn
from unifreeze._models._architecture import Architecture
from unifreeze._models._published import TASKS
from unifreeze._policy._selectors import kind, select
from unifreeze._state import Baseline, Record, lift, mark_loaded
from unifreeze._tree._commit import annotate, commit
from unifreeze._tree._decide import release_beside_new, sibling_statistics
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, Node, Scope, Use, collector_paused, join, scan
from unifreeze._tree._types import fit_types, main_type
from unifreeze.backend import Backend
from unifreeze.nn._spec import Slot, Spec

_UNLISTED_ADAPTERS = "prompt_encoder", "adaption_prompt", "adaption_gate"
_WRAPPERS = re.compile(r"\b(base_layer|original_module|token_adapter)\.")  # around a base's layer
_BASE_PATHS = "", "base_model.model.", "base_model."  # PEFT's, with adapters and with prompts


@collector_paused()
def wrap(
    native: object,
    *,
    was_loaded: bool = False,
    new: object = (),
    forward: object = None,
    kinds: Mapping[type, str] | None = None,
) -> Block:
    """View a model of any engine. Alone, this adopts the engine's flags and changes nothing.

    Args:
        native: A torch Module, an NNX or Equinox module, a pytree of JAX arrays or a Gluon Block.
        was_loaded: Mark the values as pretrained, which freezes them. Each is read once for a
            digest, so that a delta can tell what has changed since.
        new: Selects the values that are not pretrained, such as a fresh head. May be empty. It
            also takes the whole `loading_info` of `from_pretrained`. PEFT's adapters count as new.
        forward: What a `Trainer` calls for a pytree: a Linen module or a function
            `(tree, *inputs)`.
        kinds: The kinds of layer classes that are not recognised, such as `{MyNorm: "norm"}`.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> block = uf.wrap(model, was_loaded=True, new="1")
        >>> model[0].weight.requires_grad, model[1].weight.requires_grad
        (False, True)
    """
    if isinstance(native, Block):
        raise EngineError("This is a Block already. Use it as it is, or wrap block.native.")
    keys = _fresh_keys(new) if isinstance(new, Mapping) else []
    selector = select(keys if isinstance(new, Mapping) else new)
    if (selector._parts or isinstance(new, Mapping)) and not was_loaded:
        raise PolicyError("new= names the exceptions to was_loaded=True. Pass that too.")
    backend, layer = view_of(native, forward)
    place = Place(backend, layer, "", layer)
    if kinds:
        _teach(place, kinds)
    scope = place.scope()
    if keys:
        selector = select(_paths_of_keys(keys, scope))
    fresh: set[Entry] = set()
    picked = match(selector, place, scope) if selector._parts else {}
    require_whole_values(picked.values(), "new=")
    for use in picked.values():
        together = sibling_statistics(use) if use.value.nature == "statistic" else [use]
        fresh.update(other.entry for other in together)
    changes = {entry: entry.record for entry in scope.entries}
    if was_loaded:
        fresh.update(use.entry for node in scope.nodes for use in _added_by_peft(node))
        for entry in changes.keys() - fresh:
            record = mark_loaded(entry.record, entry.record.lifted)
            # One that was loaded before may have trained since, so it gets no new digests.
            changes[entry] = record if entry.record.loaded else baselined(record, entry.value)
        changes = release_beside_new(scope.node, changes)
        for node in scope.nodes:
            annotate(node.layer, loaded=True)
    commit(changes)
    note_base_folders(scope)
    return Block(place)


def _fresh_keys(loading_info: Mapping[str, Any]) -> list[str]:
    """The keys that `from_pretrained` filled at random: missing ones, and those of other shapes."""
    if "missing_keys" not in loading_info:
        raise PolicyError(
            "new= takes selectors, or the dict that from_pretrained(..., output_loading_info=True) "
            'gives. This dict has no "missing_keys".'
        )
    mismatched = loading_info.get("mismatched_keys", ())
    resized = (entry if isinstance(entry, str) else entry[0] for entry in mismatched)
    return sorted({*loading_info["missing_keys"], *resized})


def _paths_of_keys(keys: Sequence[str], scope: Scope) -> list[str]:
    """Where the values of a loaded model lie now, since PEFT may have wrapped it."""
    paths = {_WRAPPERS.sub("", path): path for path in scope.paths}
    return [
        next((paths[base + key] for base in _BASE_PATHS if base + key in paths), key)
        for key in keys
    ]


def _added_by_peft(node: Node) -> list[Use]:
    """The values of a layer's adapters. PEFT's layers list the attributes that hold them."""
    if not any(cls.__module__.startswith("peft.") for cls in node.layer.layer_class.__mro__):
        return []
    layer = node.layer.inner
    names = (*getattr(layer, "adapter_layer_names", ()), *_UNLISTED_ADAPTERS)
    starts = tuple(f"{join(node.path, name)}." for name in names)
    return [use for use in node.all_uses() if f"{use.path}.".startswith(starts)]


def _teach(place: Place, kinds: Mapping[type, str]) -> None:
    kind(*kinds.values())  # raises for a kind that does not exist
    if not all(isinstance(cls, type) for cls in kinds):
        raise PolicyError('kinds maps classes to kinds, as in kinds={MyNorm: "norm"}.')
    for node in place.scope().nodes:
        for cls, name in kinds.items():
            if issubclass(node.layer.layer_class, cls):
                annotate(node.layer, kind=name)


def build(
    spec: Spec, *, engine: str | None = None, seed: int = 0, device: str | None = None
) -> Block:
    """Make an engine's own layers from a `uf.nn` spec.

    Args:
        spec: The layers. A Block among them is shared, not copied.
        engine: "torch", "jax" or "mxnet". It may be left out where the spec holds a Block.
        seed: Decides the initial values, which are the same on every engine.
        device: Where to put the model, such as "cuda:0".

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> net["head.weight"].shape
        (2, 8)
    """
    if not isinstance(spec, Spec):
        raise EngineError(
            f"build takes a uf.nn spec, not a {type(spec).__name__}. "
            "For a model of your own, call uf.wrap."
        )
    require_whole("seed", seed, 0)
    held = (part.engine for _, part in leaves(spec) if isinstance(part, Block))
    engine = engine or next(held, None)
    if engine is None:
        raise EngineError('Name the engine, as in uf.build(spec, engine="torch").')
    backend = backend_named(engine)
    layer = assemble(spec, backend, seeded(seed))
    given = tuple(f"{path}." for path, part in leaves(spec) if not isinstance(part, Spec))
    if given:
        tree = scan(layer)
        refuse_pooled_logits(tree)
        old = [use for use in tree.all_uses() if use.path.startswith(given)]
        fit_types(backend, tree, main_type(old) or "float32", old)
    if device is not None:
        builder_of(backend).place(layer, str(device))
    return Block(Place(backend, layer, "", layer))


def unwrap(block: Block) -> Any:
    """Take the library's notes, pins and guards off a model, and return the native model.

    Its pickle then opens without unifreeze. The engine's own flags stay as they are, but nothing
    holds frozen rows, statistics or buffers any more. A model with unmerged adapters, or with
    other layers that need the library to run, is refused and stays as it is.

    Example:
        >>> import pickle, torch
        >>> model = uf.unwrap(uf.wrap(torch.nn.BatchNorm1d(2)).freeze())
        >>> model.weight.requires_grad, b"unifreeze" in pickle.dumps(model)
        (False, False)
    """
    require_block(block, "unwrap", EngineError)
    scope = block._place.scope()
    if not scope.whole:
        raise EngineError("A slice is no model of its own. Unwrap the block that it was cut from.")
    _refuse_adapters(scope)
    for node in scope.nodes:
        _refuse_our_code(node, scope)
    native = block.native  # an immutable model gets the flags of its pins as it is read
    for node in scope.nodes:
        node.layer.unwrap()
    commit({})  # so that trainers and optimizers look at the model again
    return native


def _refuse_adapters(scope: Scope) -> None:
    if adapted := next((node for node in scope.nodes if low_rank_of(node)), None):
        raise EngineError(
            f'"{adapted.path}" has an adapter, which needs unifreeze to run. '
            "Call uf.recipes.merge(block) first."
        )


def _refuse_our_code(node: Node, scope: Scope) -> None:
    name = f'"{node.path}"' if node.path else node.layer.type_name
    if node.layer.layer_class.__module__.startswith(("unifreeze.", "unifreeze_")):
        raise EngineError(
            f"{name} is one of unifreeze's own layers, and cannot run without it. Replace it with "
            "a layer of the engine, or hand the model on with block.save or block.export."
        )
    if node.layer.needs_casts(scope.node.layer):
        raise EngineError(
            f"{name} has another floating-point type than its model, and runs only through "
            "unifreeze's casts. Cast the whole model to one type first."
        )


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
    native: bool = False,
) -> Block:
    """A pretrained model from a Hugging Face id, a local folder or a file that `save` wrote.

    What is loaded starts frozen. A delta is opened over the base that it names. On torch, a model
    that none of our families computes is transformers' own class.

    Args:
        source: The id or the path.
        engine: The engine to build it on.
        trainable: True lifts the default that loaded values are frozen, and "saved" restores the
            state that the file recorded.
        device: Where to put the model.
        dtype: "auto" keeps the 16-bit values of a file as they are, in half the memory. Our
            families compute in float32 either way, and transformers' classes in 16 bits.
        revision: For an id, a branch, a tag or a commit.
        task: "sequence", "token" or "image": which of transformers' heads the model is to have.
        classes: Their number or their names, for a new head. Without it the head is the file's.
        native: Take transformers' own class also for one of our families. It needs torch.

    Example:
        >>> net = uf.load("timm/resnet18.a1_in1k", engine="torch", task="image", classes=3)
        >>> [value.path for value in net.parameters() if value.trainable]
        ['fc.weight', 'fc.bias']
    """
    backend = backend_named(engine)
    count, labels = _read_classes(task, classes)
    if dtype not in ("float32", "auto"):
        raise CheckpointError(f'dtype takes "float32" or "auto", not {dtype!r:.40}.')
    request = Request(str(source), backend, native, task, count)
    files = locate(source, revision, judge=request.judge)
    weights = Weights(files.weights)
    check_trainable(trainable, weights)
    model = model_in(request, files, weights)
    keeps = dtype == "auto" and trainable in (False, "saved")
    if isinstance(model, Architecture):
        place = _load_ours(str(source), backend, model, files, weights, labels, keeps, trainable)
    elif weights.manifest:
        place = load_saved(str(source), backend, files, weights, keeps, trainable)
    else:
        place = load_published(request, backend, files, weights, labels, keeps, trainable)
    if device is not None:
        builder_of(backend).place(place.root, str(device))
    return Block(place)


def _load_ours(
    source: str,
    backend: Backend,
    model: Architecture,
    files: Files,
    weights: Weights,
    labels: list[str] | None,
    keeps: bool,
    trainable: Trainable,
) -> Place:
    """Builds a spec with a file's values. With `keeps`, those of 16 bits are stored so."""
    manifest = weights.manifest
    weights = complete(weights)
    check_fit(source, model, weights.shapes)
    halves = _half_types(model, weights, backend) if keeps else {}
    with faults_of(files.weights):
        origins = read_origins(manifest) if manifest else {}
    arrivals: dict[str, Arrival] = {}

    def read(path: str, slot: Slot) -> NDArray[np.generic]:
        name = model.stored_as.get(path, path)
        if model.is_new(path):
            return drawn_for_head(path, slot)
        if path in model.ties:
            return np.zeros(slot.shape, halves.get(path, slot.dtype))
        if name not in weights.arrays:
            arrivals[path] = Arrival(name, Baseline())
            return np.zeros(slot.shape, slot.dtype)
        array = weights.read(name).astype(halves.get(path, slot.dtype), copy=False)
        arrivals[path] = Arrival(name, baseline_from(weights, files.source, name, array))
        return array

    layer = assemble(model.spec, backend, read, loaded=True)
    place = Place(backend, layer, "", layer)
    tie(place, model.ties)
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
    return place


def _read_classes(task: str | None, classes: Any) -> tuple[int | None, list[str] | None]:
    """Checks the arguments for a new head, and gives the number of classes and their names."""
    if task is None and classes is not None:
        raise CheckpointError(
            'classes= needs a task. Name the head with task="sequence", "token" or "image".'
        )
    if task not in (None, *TASKS):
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
