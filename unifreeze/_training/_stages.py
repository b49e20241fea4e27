"""Following a schedule, for a `Trainer` and for a run in another library's trainer."""

import math

from unifreeze._edit._freeze import changes_for
from unifreeze._errors import PolicyError
from unifreeze._policy._rules import Rule
from unifreeze._policy._schedule import Schedule
from unifreeze._tree._commit import commit
from unifreeze._tree._place import Place


def require_schedule(schedule: object) -> None:
    """Raises unless the user's argument is a schedule or None."""
    if not isinstance(schedule, Schedule | None):
        raise PolicyError("schedule takes a uf.Schedule, as in uf.Schedule({0: policy}).")


def rules_after(schedule: Schedule | None, staged: int) -> tuple[Rule, ...]:
    """The rules of the stages that begin after an epoch or step. With -1, those of all."""
    return schedule._between(staged, math.inf)._rules if schedule else ()


def check_stages(schedule: Schedule | None, place: Place) -> None:
    """Raises for a mistyped selector now, not hours into the run. It changes nothing."""
    if schedule is not None:
        changes_for(rules_after(schedule, -1), place, place.scope())


def apply_due_stages(
    schedule: Schedule | None, place: Place, staged: int, epoch: int, step: int
) -> int:
    """Applies the stages after `staged` that have come due, and gives the new `staged`."""
    if schedule is None:
        return staged
    now = epoch if schedule._unit == "epoch" else step
    if now <= staged:
        return staged
    if rules := schedule._between(staged, now)._rules:
        commit(changes_for(rules, place, place.scope()))
    return now
