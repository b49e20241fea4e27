"""The base of a model, which a recipe holds fixed, and the recipes that release a few roles."""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from unifreeze._block import Block, require_block
from unifreeze._edit._matching import warn_of_lookalikes
from unifreeze._edit._replace import low_rank_of
from unifreeze._errors import SelectionError
from unifreeze._policy._selectors import role
from unifreeze._state import Record, choose
from unifreeze._tree._commit import Changes, annotate, commit
from unifreeze._tree._scan import Entry, Node, Scope
from unifreeze.backend import Layer

_CAUSE = "uf.recipes."


def scope_of(block: object) -> Scope:
    return require_block(block, "A recipe")._place.scope()


def cause_of(recipe: str) -> str:
    return f"{_CAUSE}{recipe}()"


def base_of(scope: Scope) -> Changes:
    """The loaded values with their records. Where none was loaded, all values but LoRA's."""
    records = {entry: entry.record for entry in scope.entries}
    loaded = {entry: record for entry, record in records.items() if record.loaded}
    if loaded:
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
    changes = {}
    for entry, record in base.items():
        if is_held(record):
            continue
        frozen = choose(record, False, cause_of(recipe))
        if entry.learnable:
            frozen = replace(frozen, rows_on=record.rows_on, axis=record.axis)
        changes[entry] = frozen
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
            new = layers.get(child.layer.identity)
            if new is not None:
                parent.layer.replace(name, new)
                undo.callback(parent.layer.replace, name, child.layer)
                undo.callback(parent.layer.keep, parent.layer.notes)
                annotate(parent.layer, loaded=False)


def bitfit(block: Block) -> Block:
    """Train the biases, those of norms included, and what is new. Returns the block.

    Biases that an earlier call froze stay frozen, unless that leaves none to train.
    """
    return _train_only(block, "bitfit", ("bias", "norm_bias"))


def norm_tuning(block: Block) -> Block:
    """Train the scales and shifts of norms, and what is new. Returns the block.

    Statistics stay pinned. Norms that an earlier call froze stay frozen, unless that leaves none
    to train.
    """
    return _train_only(block, "norm_tuning", ("norm_weight", "norm_bias"))


def _train_only(block: Block, recipe: str, roles: tuple[str, ...]) -> Block:
    scope = scope_of(block)
    base = base_of(scope)
    own = [use.entry for use in scope.uses if use.role in roles and use.entry in base]
    if not own:
        raise SelectionError(
            f"{recipe} trains the roles {' and '.join(roles)}, and the base of {scope.title} has "
            "no such value. Use another recipe, or teach its layers with uf.wrap(kinds=...)."
        )
    warn_of_lookalikes(role(*roles), {*own, *(scope.entries.keys() - base.keys())}, scope)
    changes = fixed(base, recipe)
    not_held = [entry for entry in own if not is_held(base[entry])]
    for entry in not_held or own:
        released = choose(base[entry], True, cause_of(recipe))
        changes[entry] = replace(released, rows_off=base[entry].rows_off, axis=base[entry].axis)
    commit(changes)
    return block
