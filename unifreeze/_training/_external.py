"""A run in another library's trainer, for the bundled callbacks. It is no part of the API."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from unifreeze._audit import AuditReport, audit
from unifreeze._block import Block
from unifreeze._checkpoint._formats._stored import CorruptFile
from unifreeze._checkpoint._manifest import read_record, require_version, typed, write_record
from unifreeze._edit._freeze import changes_for, warn_of_overrides
from unifreeze._edit._matching import match
from unifreeze._errors import CheckpointError, PolicyError, UnifreezeError, listing
from unifreeze._policy._rules import Rule
from unifreeze._policy._schedule import Schedule
from unifreeze._prefix._fast import Run, fast
from unifreeze._prefix._options import Caching
from unifreeze._state import Baseline, Record, expose, is_overridden, is_undone, rewind
from unifreeze._tree._commit import commit, watch
from unifreeze.backend import Item

__all__: list[str] = []
_VERSION = 1


class ExternalRun:
    """Applies a schedule's stages once each, inside `fast` and `audit`.

    The stage at 0 applies at once, since the host makes its optimizer before it calls again.
    """

    _frozen_dropout = True  # which release 0.2's pickles lack

    def __init__(
        self, block: Block, schedule: Schedule | None, cache: Any, audit: bool, frozen_dropout: bool
    ) -> None:
        if not isinstance(block, Block):
            raise UnifreezeError(
                f"FreezeCallback takes a Block, not a {type(block).__name__}. "
                "Call uf.wrap on the model."
            )
        if not isinstance(schedule, Schedule | None):
            raise PolicyError("schedule takes a uf.Schedule, as in uf.Schedule({0: policy}).")
        Caching.of(cache, frozen_dropout)
        self._frozen_dropout = frozen_dropout
        self.block, self._schedule, self._cache, self._audits = block, schedule, cache, audit
        self.report: AuditReport | None = None
        self._run: Run | None = None
        self._staged, self._warned = -1, set[str]()
        self._stack: ExitStack | None = None
        self._unchanged: Any = None
        self._written: Any = None  # the records as data, and a test that they are still true
        if schedule is not None:  # a mistyped selector fails now, not hours into the run
            changes_for(schedule._between(-1, math.inf)._rules, block._place, block._place.scope())
        self._apply_due_stages(0, 0)

    @property
    def plan(self) -> str:
        return self._run.plan if self._run else "No training has run yet."

    @property
    def has_stages_left(self) -> bool:
        return bool(self._rules_left())

    def releases(self) -> list[Item]:
        """The values that may change now, and those that the schedule has yet to release."""
        place = self.block._place
        scope = place.scope()
        selectors = (rule.selector for rule in self._rules_left() if rule.free)
        due = {entry for selector in selectors for entry in match(selector, place, scope)}
        pairs = zip(scope.entries, scope.items(), strict=True)
        return [item for entry, item in pairs if item.state.free or entry in due]

    def begin(self) -> None:
        """Comes once the host has moved the model and loaded its weights."""
        self.end(failed=True)  # a host may not say that its last run has crashed
        with ExitStack() as stack:
            self.report = stack.enter_context(audit(self.block)) if self._audits else None
            run = fast(self.block, cache=self._cache, frozen_dropout=self._frozen_dropout)
            self._run = stack.enter_context(run)
            self._stack, self._unchanged = stack.pop_all(), None

    def advance(self, epoch: int, step: int) -> list[Item] | None:
        """Comes before each step. Gives the values, if their state may have changed."""
        self._apply_due_stages(epoch, step)
        if self._unchanged is not None and self._unchanged():
            return None
        scope = self.block._place.scope()
        records = (entry.record for entry in scope.entries)
        if self._audits and any(is_overridden(record) or is_undone(record) for record in records):
            self.end()  # the audit would fail hours from now, after the harm is done
        scope.require_trainable()
        warn_of_overrides(scope, self._warned)
        self._unchanged = watch(self.block._place.root)
        return scope.items()

    def end(self, failed: bool = False) -> None:
        """Raises for what the audit has found, unless the run has failed in another way."""
        stack, self._stack, self._unchanged = self._stack, None, None
        if stack is not None and failed:
            stack.__exit__(RuntimeError, RuntimeError(), None)
        elif stack is not None:
            stack.close()

    def state(self) -> dict[str, Any]:
        """As JSON data. It is cheap enough for every step."""
        if self._written is None or not self._written[0]():
            scope = self.block._place.scope()
            records = {scope.relative(u.path): entry.record for entry, u in scope.entries.items()}
            fields = {
                "state": {path: write_record(record) for path, record in records.items()},
                "exposed": [path for path, record in records.items() if _is_exposed(record)],
            }
            self._written = watch(self.block._place.root), fields
        return {"version": _VERSION, "staged": self._staged, **self._written[1]}

    def restore(self, state: Mapping[str, Any]) -> None:
        scope = self.block._place.scope()
        entries = {scope.relative(use.path): entry for entry, use in scope.entries.items()}
        try:
            require_version(state, _VERSION, "policy")
            staged, exposed = typed(state["staged"], int), set(state["exposed"])
            records = {path: read_record(fields) for path, fields in state["state"].items()}
        except (CorruptFile, LookupError, TypeError) as error:
            fix = getattr(error, "fix", CorruptFile.fix)
            raise CheckpointError(
                f"The checkpoint's policy cannot be read: {error}. {fix}"
            ) from None
        if odd := sorted(entries.keys() ^ records.keys()):
            raise CheckpointError(
                f"The checkpoint's policy and {scope.title} disagree on {listing(odd)}. "
                "Make the model as it was when it was saved."
            )
        changes = {}
        for path, entry in entries.items():
            record = replace(rewind(records[path], entry.record), trained=records[path].trained)
            changes[entry] = expose(record) if path in exposed else record
        commit(changes)
        self._staged = staged

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_stack", "_unchanged", "_written", "_run"))

    def _rules_left(self) -> tuple[Rule, ...]:
        return self._schedule._between(self._staged, math.inf)._rules if self._schedule else ()

    def _apply_due_stages(self, epoch: int, step: int) -> None:
        schedule, place = self._schedule, self.block._place
        if schedule and (now := epoch if schedule._unit == "epoch" else step) > self._staged:
            if rules := schedule._between(self._staged, now)._rules:
                commit(changes_for(rules, place, place.scope()))
            self._staged = now


def _is_exposed(record: Record) -> bool:
    """Whether it may have trained, though it is frozen now. A later delta must then hold it."""
    return record.baseline == Baseline() or bool(record.exposed_rows)
