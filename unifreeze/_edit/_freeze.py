"""Applying rules and flags to a block: all of them, or on an error none."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from unifreeze._edit._matching import (
    match,
    require_unquantised,
    require_whole_values,
    warn_of_lookalikes,
    warn_of_unplaced,
)
from unifreeze._errors import PolicyError, listing, warn
from unifreeze._policy._policy import Policy, rules_of
from unifreeze._policy._rules import Rule
from unifreeze._state import Record, Resolved, choose, is_overridden, rewind
from unifreeze._tree._axes import axis_of
from unifreeze._tree._commit import Changes, commit
from unifreeze._tree._decide import decide, with_rows
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope, Use


def changes_for(rules: tuple[Rule, ...], place: Place, scope: Scope, origin: str = "") -> Changes:
    """The new records that rules ask for, not yet applied. `origin` says where they came from."""
    changes: Changes = {}
    where = f' on "{place.path}"' if place.path else ""
    if place.names:
        where = f' on the slice from "{place.names[0]}" to "{place.names[-1]}"'
    for rule in rules:
        came_from = rule.origin or origin
        source = f" in {came_from}" if came_from else ""
        if rule.free:
            require_unquantised(rule.selector, place, scope)
        picked = match(rule.selector, place, scope)
        if rule.rows is not None:
            require_whole_values(picked.values(), "rows=")
        decide(rule, picked, f"{rule}{where}{source}", changes)
        if rule.selector is not None:
            warn_of_lookalikes(rule.selector, picked, scope)
    for selector in filter(None, (rule.selector for rule in rules)):
        warn_of_unplaced(selector, scope, changes)
    return changes


@contextmanager
def temporarily(policy: Policy, place: Place) -> Iterator[None]:
    scope = place.scope()
    changes = changes_for(rules_of(policy), place, scope, "a temporary policy")
    before = {entry: entry.record for entry in scope.entries}
    put_back = [entry.value.stash() for entry in changes]
    for entry, record in changes.items():
        paused = before[entry].paused or entry.resolve(before[entry]).free
        changes[entry] = replace(record, paused=paused)
    commit(changes)
    try:
        yield
    finally:
        commit({e: rewind(record, e.record) for e, record in before.items()})
        for restore in put_back:
            restore()


def warn_of_overrides(scope: Scope, warned: set[str]) -> None:
    """Warns once each time that other code lifts an explicit freeze. Updates `warned`."""
    records = ((scope.relative(use.path), entry.record) for entry, use in scope.entries.items())
    lifted = {path: record for path, record in records if is_overridden(record)}
    fresh = [path for path in lifted if path not in warned]
    warned.intersection_update(lifted)
    if fresh:
        warn(
            f"Other code has set the engine's own flag on {listing(fresh)}, and so lifted "
            f"{lifted[fresh[0]].overridden}. They now train. Freeze them again after that code "
            "has run, or call unfreeze to say that they should."
        )
        warned.update(fresh)


def get_flags(scope: Scope) -> dict[str, object]:
    return {
        item.path: _flag(item.state) for item in scope.items() if item.value.nature == "learnable"
    }


def _flag(state: Resolved) -> object:
    if state.rows is None:
        return state.free
    return {"rows": list(state.rows), "axis": state.axis} if state.axis else list(state.rows)


def set_flags(flags: Mapping[str, object], scope: Scope) -> None:
    if not isinstance(flags, Mapping):
        raise PolicyError(
            "set_trainable takes the dict that get_trainable() gives. "
            "To set everything at once, call freeze() or unfreeze()."
        )
    entries = {scope.relative(u.path): e for e, u in scope.entries.items() if e.learnable}
    faults = {
        "Missing": [path for path in entries if path not in flags],
        "Unknown": [str(path) for path in flags if path not in entries],
    }
    if any(faults.values()):
        found = " ".join(f"{name}: {listing(paths)}." for name, paths in faults.items() if paths)
        raise PolicyError(
            f"The flags must name exactly the learnable values of {scope.title}. {found} "
            "Start from block.get_trainable()."
        )
    changes: Changes = {}
    cause = "set_trainable()"
    for path, entry in entries.items():
        flag = flags[path]
        record = entry.record
        if isinstance(flag, bool | np.bool_):
            wanted = choose(record, bool(flag), cause)
        elif isinstance(flag, str | int | float | None):
            raise PolicyError(f'"{path}" takes True, False or a list of rows, not {flag!r}.')
        else:
            wanted = _only_rows(scope.entries[entry], flag, choose(record, False, cause))
        if entry.resolve(wanted) != entry.resolve(record):
            changes[entry] = wanted
    commit(changes)


def _only_rows(use: Use, flag: object, frozen: Record) -> Record:
    """A frozen record with the rows released that a flag of `get_trainable` lists."""
    rows = flag
    given = 0
    if isinstance(flag, Mapping) and flag.keys() == {"rows", "axis"}:
        rows = flag["rows"]
        given = flag["axis"]
    if isinstance(rows, Sized) and not len(rows):
        return frozen
    rule = Rule.of(True, (), rows, given)
    axis = axis_of(use, rule.axis)
    if axis is None or not use.value.takes_rows(axis):
        raise PolicyError(f'"{use.path}" cannot train in rows along the axis {given!r}.')
    return with_rows(use, frozen, rule, axis, frozen.cause)
