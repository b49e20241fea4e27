"""From a spec to native layers and back, and swapping one layer of a model."""

import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._edit._matching import find
from unifreeze._engines import builder_of
from unifreeze._errors import EngineError, SelectionError, listing, require_whole
from unifreeze._models._prompt import has_prompt
from unifreeze._parameter import Parameter
from unifreeze._policy._selectors import Selectable
from unifreeze._state import Notes, Record, choose
from unifreeze._tree._commit import annotate, commit, layers_in
from unifreeze._tree._decide import release_beside_new
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, Use, join, scan
from unifreeze._tree._types import fit_types, type_near
from unifreeze.backend import Backend, Builder, Layer, LinearForm, LowRank, Wiring, leaves_in
from unifreeze.backend._build import form_like
from unifreeze.backend._low_rank import SwitchedOff, switched_off_error
from unifreeze.nn._containers import Container
from unifreeze.nn._module import Module, module_of
from unifreeze.nn._spec import Leaf, Slot, Spec
from unifreeze.nn._weight import OwnWeights, Weight
from unifreeze.nn._weighted import Conv2d, Embedding

# Gives the array for a value's path and slot.
Source = Callable[[str, Slot], NDArray[np.generic]]

# The layer and the name under which each `Weight` was first made. Its later uses are tied to that.
_Homes = dict[Weight, tuple[Layer, str]]

# For each LoRA layer that is switched off, how many `with`s hold it so.
_switched_off = Counter[Hashable]()


def seeded(seed: int) -> Source:
    """Initial values that depend on the seed and the path alone, and so on no engine."""
    return lambda path, slot: slot.draw(np.random.default_rng([seed, zlib.crc32(path.encode())]))


def assemble(
    part: object, backend: Backend, source: Source, path: str = "", loaded: bool = False
) -> Layer:
    """The native layers for a spec. Blocks and native layers inside it are shared."""
    described = part._described() if isinstance(part, Spec) else part
    return _assemble(described, backend, source, path, loaded, {})


def _assemble(
    part: object, backend: Backend, source: Source, path: str, loaded: bool, homes: _Homes
) -> Layer:
    if isinstance(part, Container):
        _refuse_native_settings(part._wiring, backend)
        children = {
            name: _assemble(child, backend, source, join(path, name), loaded, homes)
            for name, child in part._parts.items()
        }
        builder = builder_of(backend)
        layer = _view(backend, builder.group(part._wiring, children))
        layer.keep(Notes(loaded=loaded, kind=part._wiring.kind, spec=Container(part._wiring, {})))
        for name, weight in part._weights.items():
            builder.hold(layer, name, source(join(path, name), weight._slot), weight.constant)
            if weight in homes:
                builder.tie(layer, name, *homes[weight])
            else:
                homes[weight] = layer, name
        if part._weights:
            own = scan(layer).uses
            fresh = Record(True, loaded=loaded)
            constant = choose(fresh, False, "Weight(constant=True)")
            commit({u.entry: constant if part._weights[u.name].constant else fresh for u in own})
        return layer
    if isinstance(part, Leaf):
        given = part._pretrained()
        arrays = {
            name: given[name].copy() if name in given else source(join(path, name), slot)
            for name, slot in part._slots().items()
        }
        layer = _view(backend, builder_of(backend).leaf(part, arrays))
        loaded = loaded or bool(given)
        layer.keep(Notes(loaded=loaded, kind=part._kind, spec=replace(part)))
        commit({use.entry: Record(True, loaded=loaded) for use in scan(layer).uses})
        return layer
    if isinstance(part, Selectable) and not isinstance(part, Parameter):
        place: Place = part._place
        if place.backend is not backend:
            raise EngineError(
                f"A {place.backend.name} Block cannot be part of a {backend.name} model. "
                f'Load or build it with engine="{backend.name}".'
            )
        return place.runnable()
    return _view(backend, part)


def leaves(spec: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in a spec that is not a container, by path."""
    spec = spec._described() if isinstance(spec, Spec) else spec
    if isinstance(spec, Container):
        if spec._weights:
            yield path, OwnWeights(spec._weights)
        for name, part in spec._parts.items():
            yield from leaves(part, join(path, name))
    else:
        yield path, spec


def spec_of(node: Node) -> Spec | None:
    """The spec that builds this tree as it is now, or None if a layer was not built from one."""
    spec = node.layer.notes.spec
    if isinstance(spec, Leaf):
        return spec._resized({use.name: use.value.shape or () for use in node.uses})
    parts = {name: spec_of(child) for name, child in node.children.items()}
    known = isinstance(spec, Container) and not spec._wiring.custom
    may_hold = module_of(node.layer) is not Module or has_prompt(node.layer)
    if not known or None in parts.values() or (node.uses and not may_hold):
        return None
    return Container(spec._wiring, parts, {use.name: Weight(use.value.shape) for use in node.uses})


def low_rank_of(node: Node) -> LowRank | None:
    """The wiring of a layer that is one of our LoRA groups, else None."""
    spec = node.layer.notes.spec
    wiring = spec._wiring if isinstance(spec, Container) else None
    return wiring if isinstance(wiring, LowRank) else None


@contextmanager
def switched_off(backend: Backend, node: Node) -> Iterator[None]:
    """Within the `with`, a LoRA layer computes as its base layer."""
    builder = builder_of(backend)
    key = node.layer.identity
    wiring = low_rank_of(node)
    assert wiring is not None
    if key not in _switched_off:
        builder.rewire(node.layer, SwitchedOff(0.0, wiring.flatten_from))
    _switched_off[key] += 1
    try:
        yield
    finally:
        _switched_off[key] -= 1
        if not _switched_off[key]:
            del _switched_off[key]
            builder.rewire(node.layer, wiring)


def require_adapters_on(model: Layer, action: str) -> None:
    """Refuses an action within `adapters_off`. `action` completes "The model cannot ..."."""
    if _switched_off and any(layer.identity in _switched_off for layer in layers_in(model)):
        raise switched_off_error(action)


def require_loaded(uses: Iterable[Use], action: str) -> None:
    """Refuses values on the meta device, since new layers would join them and lose their own."""
    if meta := next((use for use in uses if use.value.hollow), None):
        raise EngineError(
            f'"{meta.path}" is offloaded or on the meta device, so its layer cannot {action}. '
            "Load that layer into memory first, with a device_map that offloads only others."
        )


def linear_form(builder: Builder, layer: Layer) -> LinearForm | None:
    """How a layer multiplies by its matrix, or None if LoRA cannot adapt it."""
    if module_of(layer)._transposed:
        inputs, outputs = layer.values()["weight"].shape or ()
        return LinearForm("weight", inputs, outputs, transposed=True)
    spec = layer.notes.spec
    if isinstance(spec, Conv2d | Embedding):
        return form_like(spec._resized({"weight": layer.values()["weight"].shape or ()}))
    return builder.linear(layer)


def is_table(form: LinearForm) -> bool:
    return isinstance(form.like, Embedding)


def _refuse_native_settings(wiring: Wiring, backend: Backend) -> None:
    for name, setting in getattr(wiring, "settings", {}).items():
        if any(callable(x) and backend.view(x) is not None for x in leaves_in(setting)):
            raise EngineError(
                f"{wiring.label}.{name} holds one of {backend.name}'s own layers, which would not "
                "train as a setting. Use a uf.nn spec, or uf.wrap(layer)."
            )


def _view(backend: Backend, native: object) -> Layer:
    layer = backend.view(native)
    if layer is None:
        raise EngineError(
            f"A {type(native).__name__} cannot be a layer of a {backend.name} model. "
            f"Give a uf.nn spec, a Block or one of {backend.name}'s own layers."
        )
    return layer


def replace_layer(place: Place, path: str, new: object, seed: int) -> None:
    require_whole("seed", seed, 0)
    scope = place.scope()
    if not scope.node.children and any(use.value.operation for use in scope.uses):
        raise EngineError(
            f"{scope.title} is a fixed graph, so it has no layers to replace. Import it up to an "
            "inner output, and put a head after it with uf.nn.Sequential(base=block, head=...)."
        )
    old = find(path, scope) if isinstance(path, str) else None
    if not isinstance(old, Node):
        raise SelectionError(
            f"replace takes the path of a layer, and {path!r} is not one. "
            "To change a value, call block[path].assign(array)."
        )
    require_adapters_on(place.root, "have a layer replaced")
    parent = scope.root
    for name in old.path.split(".")[:-1]:
        parent = parent.children[name]
    layer = assemble(new, place.backend, seeded(seed), old.path)
    incoming = scan(layer).all_uses()
    if not all(use.value.hollow for use in incoming):
        require_loaded(old.all_uses() or parent.all_uses()[:1], "be replaced")
    kept = {use.value.identity for use in incoming}
    leaving = set(old.all_uses())
    untied = [
        other.path
        for use in leaving
        for other in use.entry.uses
        if other not in leaving and use.value.identity not in kept
    ]
    if untied:
        warnings.warn(
            f'"{old.path}" was tied to {listing(sorted(set(untied)))}. The new layer is not.',
            stacklevel=3,
        )
    fit_types(place.backend, scan(layer), type_near(old, scope.root), scope.root.all_uses())
    place.seen.clear()  # the new layer is new, whatever it holds
    parent.layer.replace(old.name, layer)
    annotate(parent.layer, loaded=False)
    # Read back from the model, since an immutable one takes a copy of the layer.
    placed = scan(parent.layer.children()[old.name]).all_uses()
    commit({use.entry: use.entry.record for use in placed}, arrived=True)
    commit(release_beside_new(scan(place.root), {}))
