"""From LoRA's `targets` to the linear layers that it adapts."""

from collections.abc import Hashable, Iterator
from typing import Any

from unifreeze._engines import builder_of
from unifreeze._errors import EngineError, PolicyError, SelectionError
from unifreeze._matching import _Matcher, match
from unifreeze._policy._selectors import Selector, select
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, Scope, Use
from unifreeze.backend import LinearForm
from unifreeze.recipes._base import low_rank_of


def linear_layers(targets: Any, place: Place, scope: Scope) -> list[tuple[Node, LinearForm]]:
    """Each layer once. Every selector must hold one, or a target would be dropped in silence."""
    adapted = {
        below.layer.identity: node
        for node in filter(low_rank_of, scope.root.walk())
        for below in node.walk()
    }
    found: dict[Hashable, tuple[Node, LinearForm]] = {}
    for selector in _parts(select(targets)):
        uses = [use for use in _uses(selector, place, scope) if use.kind == "linear"]
        if not uses:
            raise SelectionError(
                f"{selector!r} holds no linear layer in {scope.title}, and LoRA adapts only those. "
                'List them with block.parameters(uf.kind("linear")).'
            )
        for use in uses:
            node = use.node
            if holder := adapted.get(node.layer.identity):
                raise PolicyError(
                    f'"{holder.path}" has LoRA already. Leave it out of the targets, or call '
                    "uf.recipes.merge(block) first."
                )
            found.setdefault(node.layer.identity, (node, _form(use, place)))
    return list(found.values())


def _parts(selector: Selector) -> Iterator[Selector]:
    if selector._form == "any" and selector._parts:
        for part in selector._parts:
            yield from _parts(part)
    else:
        yield selector


def _uses(selector: Selector, place: Place, scope: Scope) -> list[Use]:
    """Every use of a tied value counts here, because each layer gets an adapter of its own."""
    name = selector._parts[0] if selector._form == "path" else None
    if name and name not in scope.paths and any(p.endswith(f".{name}") for p in scope.paths):
        raise SelectionError(
            f'"{name}" is not a whole path in {scope.title}. '
            f'For every layer of that name, write "*.{name}".'
        )
    match(selector, place, scope)  # raises where nothing matches
    return list(_Matcher(place, scope).uses(selector))


def _form(use: Use, place: Place) -> LinearForm:
    node = use.node
    if use.value.operation is not None:
        raise EngineError(
            f"A {node.layer.type_name} is a fixed graph, so it cannot take new layers such as "
            "LoRA's. Use the model's own code, or a recipe that adds none: bitfit or norm_tuning."
        )
    if any(other.value.shape is None for other in node.uses):
        raise EngineError(f'"{node.path}" has no shape yet. Run the model once, then add LoRA.')
    form = builder_of(place.backend).linear(node.layer)
    if form is None:
        raise EngineError(
            f'"{node.path}" ({node.layer.type_name}) does not multiply its last axes by one plain '
            "matrix, so LoRA cannot adapt it. Leave it out of the targets."
        )
    if not node.path:
        raise SelectionError("The model is one linear layer. Put it in a uf.nn.Sequential first.")
    return form
