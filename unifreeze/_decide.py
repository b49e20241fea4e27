"""From a rule and the values that it picked to their new records. Nothing here touches a model."""

import warnings
from collections.abc import Iterator, Mapping

from unifreeze._commit import Changes
from unifreeze._errors import SelectionError
from unifreeze._policy import Rule
from unifreeze._rows import pick_rows
from unifreeze._state import Resolved, choose
from unifreeze._tree import Entry, Use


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
