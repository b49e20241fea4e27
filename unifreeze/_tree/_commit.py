"""From a rule to the new records of its values, and the one way in which those reach a model."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unifreeze._errors import SelectionError
from unifreeze._policy._rules import Rule, pick_rows
from unifreeze._state import Record, Resolved, choose
from unifreeze._tree._scan import Entry, Use, collector_paused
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
    found, waiting = dict[Hashable, Layer](), [layer]
    while waiting:
        if (each := waiting.pop()).identity not in found:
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


def decide(rule: Rule, picked: Mapping[Entry, Use], cause: str, changes: Changes) -> None:
    """Add the effect of one rule to the changes of those before it."""
    uses = list(_with_sibling_statistics(picked))
    if rule.rows is not None:
        uses = [use for use in uses if use.entry.learnable]
        if not uses:
            raise SelectionError(f"{rule} picks no learnable value, and only those take rows=.")
    for use in uses:
        entry = use.entry
        record = changes.get(entry) or entry.record
        rows = None if rule.rows is None else pick_rows(rule.rows, use.path, use.value.shape)
        if rows and rule.free and entry.resolve(record) == Resolved(True):
            warnings.warn(
                f'"{use.path}" already trains whole, so unfreezing some rows changes nothing. '
                f'To train only those: block.freeze("{use.path}").unfreeze("{use.path}", rows=...)',
                stacklevel=4,
            )
        alias = f' through "{use.path}"' if len(entry.uses) > 1 else ""
        changes[entry] = choose(record, rule.free, cause + alias, rows)


def sibling_statistics(use: Use) -> list[Use]:
    """The statistics that share one state with this one, itself included."""
    operation = use.value.operation
    return [
        other
        for other in use.node.uses
        if other.value.nature == "statistic"
        and (operation and operation.name) == (other.value.operation and other.value.operation.name)
    ]


def _with_sibling_statistics(picked: Mapping[Entry, Use]) -> Iterator[Use]:
    for use in picked.values():
        yield use
        if use.value.nature == "statistic":
            yield from (other for other in sibling_statistics(use) if other.entry not in picked)
