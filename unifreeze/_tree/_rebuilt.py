"""A layer that other code rebuilds from the old values inherits their state."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from unifreeze._state import Record, choose
from unifreeze._tree._commit import annotate, commit, layers_in
from unifreeze._tree._scan import Node, Use, join, scan
from unifreeze.backend import Layer
from unifreeze.backend._view import rebuild_listeners


def inherit_state(before: Mapping[str, Layer], now: Node) -> bool:
    """Gives rebuilt values the records of the old ones. Returns whether there were any.

    `before` has the layer that each path led to at the last scan.
    """
    unknown = {use for use in now.all_uses() if not use.entry.known}
    if not unknown:
        return False
    nodes = list(now.walk())
    present = {node.layer.identity for node in nodes}
    gone = {path: scan(old) for path, old in before.items() if old.identity not in present}
    same = {u.value.identity: u for old in gone.values() for u in old.uses if u.entry.known}
    records = {u: same[u.value.identity].entry.record for u in unknown if u.value.identity in same}
    for node in nodes:
        if node.path in gone and any(u in unknown and u not in records for u in node.uses):
            records = _copied(gone[node.path], node) | records
        if node.layer.notes.records and not unknown.isdisjoint(_near(node)):
            records = _reparametrised(node, unknown) | records
    rebuilt = unknown & records.keys()
    if not rebuilt:
        return False
    for node in nodes:
        notes = gone.get(node.path, node).layer.notes
        if notes.kind and not rebuilt.isdisjoint(node.uses):
            annotate(node.layer, kind=notes.kind)
        new = unknown.intersection(node.all_uses()) if notes.loaded else set()
        if new and new <= rebuilt:
            for below in node.walk():
                annotate(below.layer, loaded=True)
    # Scanned again, since a layer's kind decides which of its values are statistics.
    paths = {use.path: records[use] for use in rebuilt}
    uses = (use for use in scan(now.layer).all_uses() if use.path in paths)
    commit({use.entry: _fitted(paths[use.path], use) for use in uses})
    return True


def _near(node: Node) -> list[Use]:
    """Where the values that stand for one of a layer's own can lie."""
    left = node.layer.notes.records.keys() - {use.name for use in node.uses}
    return node.all_uses() if left else node.uses


def _copied(old: Node, new: Node) -> dict[Use, Record]:
    """The old layer's records for the new one's values, if those are copies.

    All must match, and one must hold differing numbers, since fresh biases and norms are all alike.
    """
    olds = {use.name: use for use in old.uses if use.entry.known}
    pairs = [(olds[use.name], use) for use in new.uses if use.name in olds]
    telling = False
    for pair in pairs:
        shared = _shared_part(*pair)
        if shared is None:
            return {}
        telling |= bool(shared.size and (shared != shared.flat[0]).any())
    return {use: source.entry.record for source, use in pairs} if telling else {}


def _shared_part(old: Use, new: Use) -> NDArray[np.generic] | None:
    """The elements that both values hold, or None if they differ. One may have more rows."""
    try:
        first, second = old.value.read(), new.value.read()
        part = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
    except Exception:  # one is lazy, packed or of another rank, and the caller's code must go on
        return None
    with np.errstate(all="ignore"):
        kept = np.asarray(first[part]).astype(second.dtype)
    return kept if kept.tobytes() == second[part].tobytes() else None


def _reparametrised(node: Node, unknown: set[Use]) -> dict[Use, Record]:
    """Moves the records of values that have left a layer to those that stand for them."""
    stored = node.layer.notes.records
    records = {}
    sources = {join(node.path, path): names for path, names in node.layer.forebears().items()}
    used = set()
    for use in unknown if sources else ():
        if names := [name for name in sources.get(use.path, ()) if name in stored]:
            records[use] = stored[names[0]]
            used.update(names)
    if left := used - {use.name for use in node.uses}:
        annotate(node.layer, records={n: r for n, r in stored.items() if n not in left})
    return records


def _fitted(record: Record, use: Use) -> Record:
    """An inherited record, frozen whole if the new value cannot have its rows."""
    if not (record.rows_on or record.rows_off):
        return record
    shape = use.value.shape or ()
    if len(shape) > record.axis and shape[record.axis] > 1 and use.value.takes_rows(record.axis):
        return record
    return choose(record, False, record.cause)


def _on_rebuild(old: Layer, new: Layer) -> None:
    if any(layer.notes.records for layer in layers_in(old)):
        inherit_state({node.path: node.layer for node in scan(old).walk()}, scan(new))


rebuild_listeners.append(_on_rebuild)
