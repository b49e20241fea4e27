"""Applying rules and flags to a block: all of them, or on an error none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from unifreeze._errors import PolicyError, listing
from unifreeze._matching import match
from unifreeze._policy._policy import Policy, rules_of
from unifreeze._policy._rules import Rule, parse_rows, pick_rows
from unifreeze._state import choose, rewind
from unifreeze._tree._commit import Changes, commit, decide
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope

Flags = dict[str, bool | list[int]]


def changes_for(rules: tuple[Rule, ...], place: Place, scope: Scope, origin: str = "") -> Changes:
    changes: Changes = {}
    where = f' on "{place.path}"' if place.path else ""
    if place.names:
        where = f' on the slice from "{place.names[0]}" to "{place.names[-1]}"'
    for rule in rules:
        source = f" in {rule.origin or origin}" if rule.origin or origin else ""
        decide(rule, match(rule.selector, place, scope), f"{rule}{where}{source}", changes)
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


def get_flags(scope: Scope) -> Flags:
    return {
        item.path: item.state.free if item.state.rows is None else list(item.state.rows)
        for item in scope.items()
        if item.value.nature == "learnable"
    }


def set_flags(flags: Mapping[str, Any], scope: Scope) -> None:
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
    for path, entry in entries.items():
        flag, record, cause = flags[path], entry.record, "set_trainable()"
        if isinstance(flag, bool | np.bool_):
            wanted = choose(record, bool(flag), cause)
        elif isinstance(flag, str | int | float | None):
            raise PolicyError(f'"{path}" takes True, False or a list of rows, not {flag!r}.')
        else:
            wanted = choose(record, False, cause)
            if isinstance(flag, slice) or len(flag):
                rows = pick_rows(parse_rows(flag), path, entry.value.shape)
                wanted = choose(wanted, True, cause, rows)
        if entry.resolve(wanted) != entry.resolve(record):
            changes[entry] = wanted
    commit(changes)
