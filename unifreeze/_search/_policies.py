"""The policies of a search: the default ones, and what each would train."""

from collections.abc import Collection, Iterator, Mapping

from unifreeze._block import Block
from unifreeze._edit._freeze import changes_for
from unifreeze._edit._matching import count_blocks
from unifreeze._errors import NothingToTrainError, PolicyError, SelectionError
from unifreeze._policy._policy import Policy, rules_of
from unifreeze._policy._schedule import Schedule
from unifreeze._policy._selectors import last_blocks
from unifreeze._training._stages import rules_after
from unifreeze._training._train_state import carve_out
from unifreeze._tree._scan import Entry, Node, Scope

_DEPTHS = {"last block": 1, "last 2 blocks": 2}


def read_policies(policies: object) -> dict[str, Policy]:
    """Checks the user's argument. It gives no policy for None."""
    if policies is None:
        return {}
    if isinstance(policies, Mapping) and policies:
        pairs = policies.items()
        if all(isinstance(name, str) and isinstance(each, Policy) for name, each in pairs):
            return dict(policies)
    raise PolicyError(
        'policies takes one or more by name, as in {"head": uf.Policy().freeze().unfreeze("fc")}, '
        f"not {policies!r:.60}."
    )


def default_policies(
    scope: Scope, option: str = "policies="
) -> tuple[dict[str, Policy], list[str]]:
    """The policies to try by default, with notes on those that this model lacks.

    Each sets every value, whatever its state was. `option` is how the user names other policies.
    """
    learnable = {entry for entry in scope.entries if entry.learnable}
    free = {entry for entry in scope.entries if entry.state.free}
    new = {entry for entry in free if not entry.record.loaded or entry.state.rows}
    policies, notes = {}, []
    base = Policy().freeze()
    if learnable and learnable <= new:
        policies["new values"] = _only(new, scope)
        notes.append(
            'Nothing in this model is marked as loaded, so "new values" trains all of it. '
            "If it is pretrained, say so with uf.wrap(model, was_loaded=True, new=...)."
        )
    elif new & learnable:
        policies["new values"] = base = _only(new, scope)
    elif free & learnable and not learnable <= free:
        policies["as given"] = base = _only(free, scope)
    else:
        notes.append("This model has no new values to train alone.")
    blocks = count_blocks(scope)
    policies |= {name: base.unfreeze(last_blocks(n)) for name, n in _DEPTHS.items() if n <= blocks}
    if blocks < len(_DEPTHS):
        found = "one repeated block" if blocks else "no repeated blocks in a known order"
        notes.append(f"This model has {found}. To try other layers, pass {option}.")
    if not policies:
        raise PolicyError(
            f"{scope.title} has neither new values nor repeated blocks, so there is nothing to try "
            'by default. Pass policies={"name": uf.Policy().unfreeze("...")}.'
        )
    return policies, notes


def trained_under(name: str, policy: Policy, block: Block, schedule: Schedule | None) -> set[str]:
    """The paths of the values that a trial may change. The block stays as it is."""
    place = block._place
    scope = place.scope()
    rules = rules_of(policy)
    try:
        changes = changes_for(rules, place, scope)
        if schedule is not None:  # whatever any stage releases
            stages = rules_after(schedule, -1)
            changes = changes_for((*rules, *(rule for rule in stages if rule.free)), place, scope)
    except SelectionError as error:
        raise SelectionError(f'The policy "{name}" does not fit the model. {error}') from None
    records = {entry: changes.get(entry) or entry.record for entry in scope.entries}
    free = {entry for entry, record in records.items() if entry.resolve(record).free}
    if not any(entry.learnable for entry in free):
        lifted = carve_out(scope).items()
        free |= {e for e, record in lifted if e not in changes and e.resolve(record).free}
    if not any(entry.learnable for entry in free):
        raise NothingToTrainError(
            f'Under the policy "{name}" nothing in {scope.title} would train. '
            'End it with .unfreeze("...").'
        )
    return {scope.entries[entry].path for entry in free}


def _only(free: Collection[Entry], scope: Scope) -> Policy:
    """A policy that leaves just these values, or their rows, as free as they are now."""
    whole = {entry for entry in free if entry.state.rows is None}

    def paths(node: Node) -> Iterator[str]:
        inside = [use.entry in whole for use in node.all_uses()]
        if inside and all(inside) and node is not scope.node:
            yield node.path
        elif any(inside):
            yield from (use.path for use in node.uses if use.entry in whole)
            yield from (path for child in node.children.values() for path in paths(child))

    named = [path for path in map(scope.relative, paths(scope.node)) if path in scope.paths]
    policy = Policy().freeze().unfreeze(*named) if named else Policy().freeze()
    for entry, use in scope.entries.items():
        if entry in free and (state := entry.state).rows:
            policy = policy.unfreeze(scope.relative(use.path), rows=state.rows, axis=state.axis)
    return policy
