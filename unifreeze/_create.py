"""`wrap`, `build` and `load`: the three ways to a Block."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._checkpoint._architectures import architecture_of, check_fit
from unifreeze._checkpoint._deltas import baseline_from, complete
from unifreeze._checkpoint._digests import with_baseline
from unifreeze._checkpoint._loading import Arrival, check_trainable, restore_state
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._engines import backend_named, builder_of, view_of
from unifreeze._errors import EngineError, PolicyError, require_whole
from unifreeze._matching import match
from unifreeze._policy._selectors import kind, select
from unifreeze._state import Baseline, lift, mark_loaded
from unifreeze._surgery import assemble, leaves, seeded
from unifreeze._tree._commit import annotate, commit
from unifreeze._tree._decide import sibling_statistics
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, collector_paused, scan
from unifreeze._tree._types import fit_types, main_type
from unifreeze.nn._spec import Slot, Spec


@collector_paused()
def wrap(
    native: Any,
    *,
    was_loaded: bool = False,
    new: Any = (),
    forward: Any = None,
    kinds: Mapping[type, str] | None = None,
) -> Block:
    """View a model of any engine. Alone, this adopts the engine's flags and changes nothing.

    Args:
        native: A torch Module, an NNX or Equinox module, a pytree of JAX arrays or a Gluon Block.
        was_loaded: Mark the values as pretrained, which freezes them.
        new: Selects the values that are not pretrained, such as a fresh head. May be empty.
        forward: What a `Trainer` calls for a pytree: a Linen module or a function
            `(tree, *inputs)`.
        kinds: The kinds of layer classes that are not recognised, such as `{MyNorm: "norm"}`.
    """
    if isinstance(native, Block):
        raise EngineError("This is a Block already. Use it as it is, or wrap block.native.")
    selector = select(new)
    if selector._parts and not was_loaded:
        raise PolicyError("new= names the exceptions to was_loaded=True. Pass that too.")
    backend, layer = view_of(native, forward)
    place = Place(backend, layer, "", layer)
    if kinds:
        _teach(place, kinds)
    scope = place.scope()
    fresh: set[Entry] = set()
    for use in match(selector, place, scope).values() if selector._parts else ():
        together = sibling_statistics(use) if use.value.nature == "statistic" else [use]
        fresh.update(other.entry for other in together)
    changes = {entry: entry.record for entry in scope.entries}
    if was_loaded:
        for entry in changes.keys() - fresh:
            changes[entry] = mark_loaded(changes[entry], changes[entry].lifted)
        for node in scope.nodes:
            annotate(node.layer, loaded=True)
    commit(changes)
    return Block(place)


def _teach(place: Place, kinds: Mapping[type, str]) -> None:
    kind(*kinds.values())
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

    One seed gives the same values on every engine. `engine` may be left out where the spec
    holds a Block, which the result shares.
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
    if given := tuple(f"{path}." for path, part in leaves(spec) if not isinstance(part, Spec)):
        tree = scan(layer)
        old = [use for use in tree.all_uses() if use.path.startswith(given)]
        fit_types(backend, tree, main_type(old) or "float32", old)
    if device is not None:
        builder_of(backend).place(layer, str(device))
    return Block(Place(backend, layer, "", layer))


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
