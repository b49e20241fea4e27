"""Buffers that serve new values, which the default for loaded values leaves free."""

from dataclasses import replace

from unifreeze._tree._commit import Changes
from unifreeze._tree._scan import Node

_CAUSE = "the new values in its layer, which this buffer may serve"


def release_beside_new(root: Node, changes: Changes) -> Changes:
    """The changes, with the default lifted for the buffers of each layer that holds new values.

    A running centre on the top module belongs to the new head as much as to the loaded body.
    An explicit freeze of such a buffer still holds.
    """
    changes = dict(changes)
    for node in root.walk():
        buffers = [u.entry for u in node.uses if u.value.nature == "buffer" and u.value.persistent]
        if not buffers or not _holds_new(node, changes):
            continue
        for entry in buffers:
            record = changes.get(entry, entry.record)
            if record.loaded and not record.lifted:
                changes[entry] = replace(record, lifted=_CAUSE)
    return changes


def _holds_new(node: Node, changes: Changes) -> bool:
    learnable = (use.entry for use in node.all_uses() if use.entry.learnable)
    return any(not changes.get(entry, entry.record).loaded for entry in learnable)
