"""A run in another library's trainer, for the bundled callbacks. It is no part of the API."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from unifreeze._audit import AuditReport, audit
from unifreeze._block import Block, require_block
from unifreeze._cache._store import Cache
from unifreeze._checkpoint._formats._stored import CorruptFile
from unifreeze._checkpoint._manifest import read_record, require_version, typed, write_record
from unifreeze._edit._freeze import warn_of_overrides
from unifreeze._edit._matching import match
from unifreeze._errors import CheckpointError, listing
from unifreeze._policy._schedule import Schedule
from unifreeze._prefix._fast import OpenRun, Run, opened, run_around
from unifreeze._prefix._options import Caching
from unifreeze._state import is_overridden, is_switched_on, is_undone, rewind
from unifreeze._training._stages import (
    apply_due_stages,
    check_stages,
    require_schedule,
    rules_after,
)
from unifreeze._tree._commit import commit, watch
from unifreeze._tree._scan import Use
from unifreeze.backend import Item

__all__ = ["AuditReport", "ExternalRun"]
_VERSION = 1


class ExternalRun:
    """Applies a schedule's stages once each, inside `fast` and `audit`.

    The stage at 0 applies at once, since the trainer makes its optimizer before it calls again.
    """

    # Release 0.2's pickles lack these.
    _frozen_dropout = True
    _frozen_at_start: frozenset[str] = frozenset()
    _skip_padding: bool | None = None

    def __init__(
        self,
        block: Block,
        schedule: Schedule | None,
        cache: str | Cache,
        audit: bool,
        frozen_dropout: bool,
        skip_padding: bool | None,
    ) -> None:
        require_block(block, "FreezeCallback")
        require_schedule(schedule)
        Caching.of(cache, frozen_dropout, skip_padding)  # only to check them
        check_stages(schedule, block._place)
        self.block = block
        self.report: AuditReport | None = None
        self._schedule = schedule
        self._cache = cache
        self._audits = audit
        self._frozen_dropout = frozen_dropout
        self._skip_padding = skip_padding
        self._run: Run | None = None
        self._staged = -1  # the last epoch or step whose stages have been applied
        self._warned: set[str] = set()
        self._stack: ExitStack | None = None
        self._unchanged: Callable[[], bool] | None = None
        # A test that the records are unchanged, and those records as data.
        self._written: tuple[Callable[[], bool], dict[str, object]] | None = None
        self._apply_due_stages(0, 0)

    @property
    def plan(self) -> str:
        return self._run.plan if self._run else "No training has run yet."

    @property
    def has_stages_left(self) -> bool:
        return bool(rules_after(self._schedule, self._staged))

    def releases(self) -> list[Item]:
        """The values that may change now, and those that the schedule has yet to release."""
        place = self.block._place
        scope = place.scope()
        rules = rules_after(self._schedule, self._staged)
        selectors = (rule.selector for rule in rules if rule.free)
        due = {entry for selector in selectors for entry in match(selector, place, scope)}
        pairs = zip(scope.entries, scope.items(), strict=True)
        return [item for entry, item in pairs if item.state.free or entry in due]

    def begin(self) -> None:
        """Enters the audit and the fast paths, once the model is moved and its weights loaded."""
        self.end(failed=True)  # a trainer may not say that its last run has crashed
        entries = self.block._place.scope().entries
        self._frozen_at_start = frozenset(u.path for e, u in entries.items() if not e.state.free)
        with ExitStack() as stack:
            self.report = stack.enter_context(audit(self.block)) if self._audits else None
            caching = Caching.of(self._cache, self._frozen_dropout, self._skip_padding)
            self._run = stack.enter_context(opened(OpenRun(self.block._place, caching)))
            self._stack = stack.pop_all()

    def advance(self, epoch: int, step: int) -> list[Item] | None:
        """Applies the schedule before a step. Gives the values, if their state may have changed."""
        self._apply_due_stages(epoch, step)
        if run := run_around(self.block._place):
            run.finished.epochs.add(epoch)
        if self._unchanged is not None and self._unchanged():
            return None
        scope = self.block._place.scope()
        if self._audits and any(map(self._is_overridden, scope.entries.values())):
            self.end()  # the audit would fail hours from now, after the harm is done
        scope.require_trainable()
        warn_of_overrides(scope, self._warned)
        self._unchanged = watch(self.block._place.root)
        return scope.items()

    def _is_overridden(self, use: Use) -> bool:
        record = use.entry.record
        if use.path in self._frozen_at_start and is_switched_on(record):
            return True
        return is_overridden(record) or is_undone(record)

    def end(self, failed: bool = False) -> None:
        """Ends the run, and raises for the audit's findings unless it failed in another way."""
        stack, self._stack = self._stack, None
        self._unchanged = None
        if stack is None:
            return
        if failed:
            stack.__exit__(RuntimeError, RuntimeError(), None)
        else:
            stack.close()

    def state(self) -> dict[str, object]:
        """The policy and the schedule's position, as JSON data. Cheap enough for each step."""
        unchanged, fields = self._written or (None, {})
        if unchanged is None or not unchanged():
            scope = self.block._place.scope()
            records = {scope.relative(u.path): entry.record for entry, u in scope.entries.items()}
            fields = {"state": {path: write_record(record) for path, record in records.items()}}
            self._written = watch(self.block._place.root), fields
        return {"version": _VERSION, "staged": self._staged, **fields}

    def restore(self, state: Mapping[str, Any]) -> None:
        scope = self.block._place.scope()
        entries = {scope.relative(use.path): entry for entry, use in scope.entries.items()}
        try:
            require_version(state, _VERSION, "policy")
            staged = typed(state["staged"], int)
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
            saved = records[path]
            changes[entry] = replace(rewind(saved, entry.record), trained=saved.trained)
        commit(changes)
        self._staged = staged

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("_stack", "_unchanged", "_written", "_run"))

    def _apply_due_stages(self, epoch: int, step: int) -> None:
        place = self.block._place
        self._staged = apply_due_stages(self._schedule, place, self._staged, epoch, step)
