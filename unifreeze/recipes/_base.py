"""The base of a model: the part that a recipe holds fixed."""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from unifreeze._block import Block
from unifreeze._edit._replace import low_rank_of
from unifreeze._errors import UnifreezeError
from unifreeze._state import Record, choose
from unifreeze._tree._commit import Changes, annotate
from unifreeze._tree._scan import Entry, Node, Scope
from unifreeze.backend import Layer

_CAUSE = "uf.recipes."


def scope_of(block: Any) -> Scope:
    if not isinstance(block, Block):
        raise UnifreezeError(
            f"A recipe takes a Block, not a {type(block).__name__}. "
            "Call uf.wrap(model, was_loaded=True) first."
        )
    return block._place.scope()


def cause_of(recipe: str) -> str:
    return f"{_CAUSE}{recipe}()"


def base_of(scope: Scope) -> Changes:
    """The loaded values with their records. Where none was loaded, all values but LoRA's."""
    records = {entry: entry.record for entry in scope.entries}
    if loaded := {entry: record for entry, record in records.items() if record.loaded}:
        return loaded
    factors = factors_in(scope)
    return {entry: record for entry, record in records.items() if entry not in factors}


def factors_in(scope: Scope) -> set[Entry]:
    """LoRA's own values."""
    return {
        use.entry
        for node in filter(low_rank_of, scope.nodes)
        for name in ("lora_A", "lora_B")
        for use in node.children[name].all_uses()
    }


def fixed(base: Changes, recipe: str) -> dict[Entry, Record]:
    """The changes that freeze a base. Rows that were chosen to train, as for new tokens, go on."""
    changes = {e: choose(r, False, cause_of(recipe)) for e, r in base.items() if not is_held(r)}
    for entry in (entry for entry in changes if entry.learnable):
        changes[entry] = replace(changes[entry], rows_on=base[entry].rows_on, axis=base[entry].axis)
    return changes


def is_held(record: Record) -> bool:
    """Whether the user or the model froze a value, rather than a default or another recipe."""
    if record.choice is None:
        return not record.initial
    return not record.choice and not record.cause.startswith(_CAUSE)


def swap(root: Node, layers: Mapping[Hashable, Layer], undo: ExitStack) -> None:
    """Replaces layers wherever the model holds them, since one may sit at several paths."""
    for parent in root.walk():
        for name, child in parent.children.items():
            if (new := layers.get(child.layer.identity)) is not None:
                parent.layer.replace(name, new)
                undo.callback(parent.layer.replace, name, child.layer)
                undo.callback(parent.layer.keep, parent.layer.notes)
                annotate(parent.layer, loaded=False)
