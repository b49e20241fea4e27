"""The new records of the values that a rule picks, and of the buffers beside new values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from unifreeze._errors import SelectionError, warn
from unifreeze._policy._rules import Rule, pick_rows
from unifreeze._state import Record, Resolved, along, choose
from unifreeze._tree._axes import axis_of
from unifreeze._tree._commit import Changes
from unifreeze._tree._scan import Entry, Node, StackRows, Use

_BESIDE_NEW = "the new values in its layer, which this buffer may serve"


def decide(rule: Rule, picked: Mapping[Entry, Use], cause: str, changes: Changes) -> None:
    """Add the effect of one rule to the changes of those before it."""
    uses = list(_with_sibling_statistics(picked))
    if rule.rows is None:
        for use in uses:
            if use.rows:
                _choose_layers(rule, use, use.rows, cause, changes)
            else:
                record = _record(use, changes)
                changes[use.entry] = choose(record, rule.free, _through(cause, use))
        return
    learnable = [use for use in uses if use.entry.learnable]
    norms = {use.entry: use for use in uses if _has_rows_of_statistics(use)}
    reached = [_choose_rows(rule, use, cause, changes) for use in (*learnable, *norms.values())]
    if not any(reached):
        what = f'with an "{rule.axis}" axis' if reached else "that is learnable or a statistic"
        raise SelectionError(f"{rule} picks no value {what}, and only those take such rows.")
    for use in uses:
        if use.entry.learnable or use.entry in norms:
            continue
        vectors = [other for other in sibling_statistics(use) if other.entry in norms]
        if use.value.nature == "statistic" and not use.value.shape and vectors:
            free = vectors[0].entry.resolve(changes[vectors[0].entry]).free
            # A count of batches follows the statistics that it counts for.
            changes[use.entry] = choose(_record(use, changes), free, cause)
        elif _would_be_ignored(rule, use, changes):
            raise _takes_no_rows(use)


def with_rows(use: Use, record: Record, rule: Rule, axis: int, cause: str) -> Record:
    """The record after a choice for some rows. A value's rows lie along one axis at a time."""
    assert rule.rows is not None and use.value.shape
    rows = pick_rows(rule.rows, use.path, use.value.shape[axis])
    return choose(turned(use, record, axis), rule.free, cause, rows, axis)


def turned(use: Use, record: Record, axis: int) -> Record:
    """The record, ready to take rows along `axis`. Raises if rows along another still differ."""
    if axis == record.axis or not (record.rows_on or record.rows_off):
        return record
    state = use.entry.resolve(record)
    if state.rows is not None:
        raise SelectionError(
            f'"{use.path}" trains in some rows along axis {record.axis}, and cannot also have '
            f"rows along axis {axis}. Freeze or unfreeze it whole first."
        )
    return choose(record, state.free, record.cause)


def sibling_statistics(use: Use) -> list[Use]:
    """The statistics that share one state with this one, itself included."""
    return [
        other
        for other in use.node.uses
        if other.value.nature == "statistic" and other.operation_name == use.operation_name
    ]


def _choose_layers(rule: Rule, use: Use, rows: StackRows, cause: str, changes: Changes) -> None:
    """Adds to the changes a rule that has picked some layers of a stack."""
    if not use.value.takes_rows(rows.axis):
        if _would_be_ignored(rule, use, changes):
            raise _takes_no_rows(use)
        return
    record = turned(use, _record(use, changes), rows.axis)
    changes[use.entry] = choose(record, rule.free, _through(cause, use), rows.picked, rows.axis)


def _choose_rows(rule: Rule, use: Use, cause: str, changes: Changes) -> bool:
    """Adds a rule's rows to the changes. Returns False for a value that lacks the axis."""
    axis = axis_of(use, rule.axis, rule.strict)
    if axis is None:  # a bias has no input units
        return False
    entry = use.entry
    before = _record(use, changes)
    record = with_rows(use, before, rule, axis, _through(cause, use))
    if entry.learnable and rule.free and entry.resolve(before) == Resolved(True):
        warn(
            f'"{use.path}" already trains whole, so unfreezing some rows changes nothing. '
            f'To train only those: block.freeze("{use.path}").unfreeze("{use.path}", rows=...)'
        )
    if entry.resolve(record).rows is not None and not use.value.takes_rows(axis):
        if entry.learnable:
            raise SelectionError(
                f'This engine cannot train some rows{along(axis)} of "{use.path}". '
                "Freeze or unfreeze it whole."
            )
        raise _takes_no_rows(use)
    changes[entry] = record
    return True


def _has_rows_of_statistics(use: Use) -> bool:
    """Whether it is a norm's statistic with a row for each channel, or for each stacked layer."""
    if use.role != "statistic" or use.kind != "norm":
        return False
    ndim = len(use.value.shape or ())
    return ndim == 1 or (ndim == 2 and use.value.takes_rows(0))


def _would_be_ignored(rule: Rule, use: Use, changes: Changes) -> bool:
    """Whether a rule for rows asks for a change of a value that takes none."""
    free = use.entry.resolve(_record(use, changes)).free
    if free == rule.free or not use.value.persistent:
        return False
    # Released rows leave a buffer frozen, since it has no part in their training.
    return not rule.free or (use.value.nature == "statistic" and use.kind == "norm")


def _takes_no_rows(use: Use) -> SelectionError:
    role = use.value.nature
    return SelectionError(
        f'"{use.path}" is a {role} that cannot change in some rows only. Leave it out of this '
        f'call, as in uf.select(...) & ~uf.role("{role}"), and freeze or unfreeze it whole.'
    )


def _record(use: Use, changes: Changes) -> Record:
    return changes.get(use.entry) or use.entry.record


def _through(cause: str, use: Use) -> str:
    return f'{cause} through "{use.path}"' if len(use.entry.uses) > 1 else cause


def _with_sibling_statistics(picked: Mapping[Entry, Use]) -> Iterator[Use]:
    for use in picked.values():
        yield use
        if use.value.nature == "statistic":
            others = (other for other in sibling_statistics(use) if other.entry not in picked)
            yield from (replace(other, rows=use.rows) for other in others)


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
                changes[entry] = replace(record, lifted=_BESIDE_NEW)
    return changes


def _holds_new(node: Node, changes: Changes) -> bool:
    learnable = (use.entry for use in node.all_uses() if use.entry.learnable)
    return any(not changes.get(entry, entry.record).loaded for entry in learnable)
