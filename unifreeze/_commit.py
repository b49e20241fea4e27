"""The one way in which state reaches a model."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unifreeze._collector import collector_paused
from unifreeze._state import Record
from unifreeze._tree import Entry
from unifreeze.backend import Layer

Changes = dict[Entry, Record]
Observer = Callable[[Mapping[Entry, Record]], None]

# Counts commits, so that a training step can tell in one comparison that no policy has changed.
_revision = 0
_observers: list[Observer] = []


@collector_paused()
def commit(changes: Mapping[Entry, Record]) -> None:
    """Store records on every layer that uses their values, and put them into effect."""
    global _revision
    for observer in tuple(_observers):
        observer(changes)
    _revision += 1
    layers: dict[Hashable, tuple[Layer, dict[str, Record]]] = {}
    for entry, record in changes.items():
        state = entry.resolve(record)
        for use in entry.uses:
            use.value.apply(state)
            layer = use.node.layer
            layers.setdefault(layer.identity, (layer, {}))[1][use.name] = record
    for layer, records in layers.values():
        annotate(layer, records={**layer.notes.records, **records})


def annotate(layer: Layer, **fields: Any) -> None:
    """Change some of the notes on a layer."""
    layer.keep(replace(layer.notes, **fields))


def watch(layer: Layer) -> Callable[[], bool]:
    """A quick test that neither this library nor other code has changed the model's state."""
    seen, native_unchanged = _revision, layer.watch()
    return lambda: seen == _revision and native_unchanged()


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows the observer each commit, to any model, just before it applies."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
