"""The one way in which new records reach a model, and who hears of it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unifreeze._state import Record, frees_loaded_rows
from unifreeze._tree._scan import Entry, collector_paused
from unifreeze._tree._types import make_room
from unifreeze.backend import Layer

Changes = dict[Entry, Record]
Observer = Callable[[Mapping[Entry, Record], bool], None]

# Counts commits, so that a training step can tell in one comparison that no policy has changed.
_revision = 0
_observers: list[Observer] = []


@collector_paused()
def commit(changes: Mapping[Entry, Record], arrived: bool = False) -> None:
    """Store records on every layer that uses their values, and put them into effect.

    `arrived` says that the user has just had these values put in the place of others.
    """
    global _revision
    for observer in tuple(_observers):
        observer(changes, arrived)
    _revision += 1
    layers: dict[Hashable, tuple[Layer, dict[str, Record]]] = {}
    for entry, record in changes.items():
        state = entry.resolve(record)
        if state.free and state.rows is None:
            make_room(entry)
        newly_free = state.free and record.loaded and not record.released
        if newly_free and frees_loaded_rows(record, state, entry.value.shape or ()):
            record = replace(record, released=True)
        for use in entry.uses:
            use.value.apply(state)
            layer = use.node.layer
            _, records = layers.setdefault(layer.identity, (layer, {}))
            records[use.name] = record
    for layer, records in layers.values():
        annotate(layer, records={**layer.notes.records, **records})


def annotate(layer: Layer, **fields: Any) -> None:
    """Change some of the notes on a layer."""
    layer.keep(replace(layer.notes, **fields))


def watch(layer: Layer) -> Callable[[], bool]:
    """A quick test that neither this library nor other code has changed the model's state."""
    seen = _revision
    native_unchanged = layer.watch()
    notes = [(each, each.notes) for each in layers_in(layer)]

    def unchanged() -> bool:
        nonlocal seen
        # A commit gives each layer that it touches new notes. It may have been to another model.
        if seen != _revision and all(each.notes is held for each, held in notes):
            seen = _revision
        return seen == _revision and native_unchanged()

    return unchanged


def layers_in(layer: Layer) -> list[Layer]:
    """A layer and all below it, each once."""
    found: dict[Hashable, Layer] = {}
    waiting = [layer]
    while waiting:
        each = waiting.pop()
        if each.identity not in found:
            found[each.identity] = each
            waiting += each.children().values()
    return list(found.values())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows the observer each commit, to any model, just before it applies."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
