"""From LoRA's `targets` to the layers that it adapts."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from unifreeze._edit._matching import Matcher, match
from unifreeze._edit._replace import linear_form, low_rank_of, require_adapters_on, require_loaded
from unifreeze._engines import builder_of
from unifreeze._errors import EngineError, PolicyError, SelectionError, listing, warn
from unifreeze._policy._selectors import Selector, select
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, Scope, Use
from unifreeze._tree._stacks import united
from unifreeze.backend import Builder, LinearForm


@dataclass(frozen=True)
class Target:
    """A linear layer, or with `name` one of the maps that a layer has fused.

    Of a stack, `rows` has the layers whose adapters train, unless all do.
    """

    node: Node
    form: LinearForm
    name: str = ""
    rows: frozenset[int] | None = None

    @property
    def weight(self) -> Use:
        return next(use for use in self.node.uses if use.name == self.form.weight)


def linear_maps(targets: object, place: Place, scope: Scope, drops: bool = False) -> list[Target]:
    """The linear maps that LoRA's `targets` pick, each once. `drops` says that LoRA has dropout.

    Every selector must pick one, and a matrix that gets no adapter is warned of.
    """
    require_adapters_on(place.root, "take more adapters")
    adapted = {
        below.layer.identity: node
        for node in filter(low_rank_of, scope.root.walk())
        for below in node.walk()
    }
    found: dict[Hashable, Target] = {}
    covered: list[Use] = []
    for selector in _parts(select(targets)):
        uses = _uses(selector, place, scope)
        fused = list(_fused(selector, uses, place, scope))
        layers = [use for use in uses if use.kind == "linear"]
        if not (layers or fused):
            layers = [use for use in uses if use.kind in ("conv", "embedding")]
        if not (layers or fused):
            raise SelectionError(
                f"{selector!r} holds no linear layer, convolution or embedding in {scope.title}, "
                'and LoRA adapts only those. List them with block.parameters(uf.kind("linear")).'
            )
        holders = [adapted.get(use.node.layer.identity) for use in layers]
        holders += [target.node.children.get(target.name) for target in fused]
        if holder := next(filter(None, holders), None):
            raise PolicyError(
                f'"{holder.path}" has LoRA already. Leave it out of the targets, or call '
                "uf.recipes.merge(block) first."
            )
        for target in (*fused, *(Target(use.node, _form(use, place)) for use in layers)):
            found.setdefault((target.node.layer.identity, target.name), target)
        covered += uses
    require_loaded((target.weight for target in found.values()), "take LoRA")
    if drops:
        _require_called(found.values(), place, scope)
        _require_unstacked(found.values())
    _warn_of_the_rest(covered, found.values(), scope)
    return [_in_picked_rows(t, covered) if t.form.layers else t for t in found.values()]


def _in_picked_rows(target: Target, covered: list[Use]) -> Target:
    """A stacked target, with the layers in which the selectors have picked it."""
    picked = reduce(united, (use for use in covered if use.node is target.node))
    return replace(target, rows=picked.rows.picked if picked.rows else None)


def _require_unstacked(targets: Iterable[Target]) -> None:
    if stacked := next((target for target in targets if target.form.layers), None):
        raise PolicyError(
            f'"{stacked.node.path}" is a stack of layers, and LoRA has no random stream for each '
            "of them. Adapt it in another call, without dropout=."
        )


def _fused(selector: Selector, uses: list[Use], place: Place, scope: Scope) -> Iterator[Target]:
    # Their layer is of another kind, but kind("linear") is to mean the same on every engine.
    widened = _widened(selector)
    fused = builder_of(place.backend).fused
    for use in uses if widened == selector else Matcher(place, scope).uses(widened):
        forms = fused(use.node.layer).items()
        yield from (Target(use.node, form, name) for name, form in forms if form.weight == use.name)


def fusing_layers(builder: Builder, root: Node) -> dict[Hashable, Node]:
    """Maps each layer to the one around it that fuses its maps, and so reads its weights."""
    fusing = (node for node in root.walk() if builder.fused(node.layer))
    return {below.layer.identity: node for node in fusing for below in node.walk()}


def _require_called(targets: Iterable[Target], place: Place, scope: Scope) -> None:
    """Refuses dropout in a layer that fuses its maps, since that only reads their weights."""
    inside = fusing_layers(builder_of(place.backend), scope.root)
    for target in targets:
        if node := inside.get(target.node.layer.identity):
            raise PolicyError(
                f'"{node.path}" ({node.layer.type_name}) calls no layer for its projections, so '
                "their LoRA can have no dropout. Adapt it in another call, without dropout=."
            )


def _widened(selector: Selector) -> Selector:
    """The selector, with `kind("linear")` extended to attention layers."""
    if selector._form == "kind" and "linear" in selector._parts:
        return Selector("kind", (*selector._parts, "attention"))
    if selector._form in ("any", "all"):
        return Selector(selector._form, tuple(map(_widened, selector._parts)))
    return selector


def _warn_of_the_rest(covered: list[Use], found: Iterable[Target], scope: Scope) -> None:
    done = {(target.node.layer.identity, target.form.weight) for target in found}
    left = [
        scope.relative(use.path)
        for use in covered
        if use.entry.learnable and use.role not in ("bias", "norm_weight", "norm_bias")
        if sum(size > 1 for size in use.value.shape or ()) > 1
        if (use.node.layer.identity, use.name) not in done
    ]
    if left:
        warn(
            f"These matrices among LoRA's targets get no adapter: "
            f"{listing(list(dict.fromkeys(left)))}. Name a convolution or an embedding in a target "
            'of its own, narrow the targets with & uf.kind("linear"), or unfreeze them.'
        )


def _parts(selector: Selector) -> Iterator[Selector]:
    if selector._form == "any" and selector._parts:
        for part in selector._parts:
            yield from _parts(part)
    else:
        yield selector


def _uses(selector: Selector, place: Place, scope: Scope) -> list[Use]:
    """All that a selector picks. Each use of a tied value counts, since each gets an adapter."""
    name = selector._parts[0] if selector._form == "path" else None
    if name and name not in scope.paths and any(p.endswith(f".{name}") for p in scope.paths):
        raise SelectionError(
            f'"{name}" is not a whole path in {scope.title}. '
            f'For every layer of that name, write "*.{name}".'
        )
    match(selector, place, scope)  # raises where nothing matches
    return list(Matcher(place, scope).uses(selector))


def _form(use: Use, place: Place) -> LinearForm:
    node = use.node
    if use.value.operation is not None:
        raise EngineError(
            f"A {node.layer.type_name} is a fixed graph, so it cannot take new layers such as "
            "LoRA's. Use the model's own code, or a recipe that adds none: bitfit or norm_tuning."
        )
    if any(other.value.shape is None for other in node.uses):
        raise EngineError(f'"{node.path}" has no shape yet. Run the model once, then add LoRA.')
    form = linear_form(builder_of(place.backend), node.layer)
    if form is None and use.kind != "linear":
        on_jax = ", but none of Equinox's" if place.backend.name == "jax" else ""
        raise EngineError(
            f'LoRA cannot adapt "{node.path}" ({node.layer.type_name}). It takes plain embeddings, '
            f"and plain convolutions in two dimensions with even zero padding and no groups{on_jax}"
            ". Leave it out of the targets."
        )
    if form is None:
        raise EngineError(
            f'"{node.path}" ({node.layer.type_name}) does not multiply its last axes by one plain '
            "matrix, so LoRA cannot adapt it. Leave it out of the targets."
        )
    if not node.path:
        raise SelectionError("The model is one linear layer. Put it in a uf.nn.Sequential first.")
    return form
