"""Swapping one layer of a model."""

import warnings
from typing import Any

from unifreeze._assembling import assemble, seeded
from unifreeze._commit import annotate, commit
from unifreeze._errors import EngineError, SelectionError, listing
from unifreeze._matching import find
from unifreeze._place import Place
from unifreeze._tree import Node, scan


def replace_layer(place: Place, path: str, new: Any) -> None:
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
    parent = scope.root
    for name in old.path.split(".")[:-1]:
        parent = parent.children[name]
    layer = assemble(new, place.backend, seeded(0), old.path)
    incoming = scan(layer).all_uses()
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
    parent.layer.replace(old.name, layer)
    annotate(parent.layer, loaded=False)
    # Read back from the model, since an immutable one takes a copy of the layer.
    placed = scan(parent.layer.children()[old.name]).all_uses()
    commit({use.entry: use.entry.record for use in placed})
