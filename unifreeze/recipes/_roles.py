"""The recipes that train values which the model already has."""

from dataclasses import replace

from unifreeze._block import Block
from unifreeze._edit._matching import warn_of_lookalikes
from unifreeze._errors import SelectionError
from unifreeze._policy._selectors import role
from unifreeze._state import choose
from unifreeze._tree._commit import commit
from unifreeze.recipes._base import base_of, cause_of, fixed, is_held, scope_of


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
    for entry in [entry for entry in own if not is_held(base[entry])] or own:
        released = choose(base[entry], True, cause_of(recipe))
        changes[entry] = replace(released, rows_off=base[entry].rows_off, axis=base[entry].axis)
    commit(changes)
    return block
