"""`wrap`: a Block over the user's own model."""

from collections.abc import Mapping
from typing import Any

from unifreeze._block import Block
from unifreeze._collector import collector_paused
from unifreeze._commit import annotate, commit
from unifreeze._decide import sibling_statistics
from unifreeze._engines import view_of
from unifreeze._errors import EngineError, PolicyError
from unifreeze._matching import match
from unifreeze._place import Place
from unifreeze._selectors import kind, select
from unifreeze._state import mark_loaded
from unifreeze._tree import Entry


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
