"""`audit`: a check on any training code that frozen values stay and trainable ones move."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

from unifreeze._block import Block
from unifreeze._commit import observing
from unifreeze._errors import FreezeViolation, PolicyError, listing
from unifreeze._watching import Watcher

logger = logging.getLogger("unifreeze")

_FINDINGS = {
    "moved": (
        "Changed while frozen: {}. Look for code that writes to them, such as a hand-written "
        "update, a load or a cast, or unfreeze what should change."
    ),
    "stuck": (
        "Trainable, but never changed: {}. Check that the loss uses them and that the optimizer "
        "holds them: uf.optim.AdamW(...).build(block) follows changes of policy."
    ),
}


@dataclass
class AuditReport:
    """What an audit found, filled in when it ends. Paths are relative to the audited block."""

    moved: list[str] = field(default_factory=list)
    """The values, rows and statistics that changed while they were frozen."""

    stuck: list[str] = field(default_factory=list)
    """The trainable values that never changed."""


def audit(
    block: Block, *, fail_on: str | Iterable[str] = ("moved",)
) -> AbstractContextManager[AuditReport]:
    """Watch the training code inside a `with`, and report on `moved` and `stuck` values.

    Values are hashed on entry, on exit and when their state changes, so steps cost nothing extra.
    On exit it raises `FreezeViolation` for the lists that `fail_on` names, and warns if something
    was trainable and nothing at all changed. An exception of the body passes through unchanged.
    """
    if not isinstance(block, Block):
        raise PolicyError(
            f"audit takes a Block, not a {type(block).__name__}. Call uf.audit(uf.wrap(model))."
        )
    several = isinstance(fail_on, Iterable) and not isinstance(fail_on, str)
    names = list(fail_on) if several else [fail_on]
    if unknown := [name for name in names if name not in list(_FINDINGS)]:
        raise PolicyError(
            f'fail_on takes "moved", "stuck" or both, not {unknown[0]!r}. '
            "To only report, pass fail_on=()."
        )
    return _audit(block, [name for name in _FINDINGS if name in names])


@contextmanager
def _audit(block: Block, fail_on: list[str]) -> Iterator[AuditReport]:
    watcher, report = Watcher(block._place), AuditReport()
    try:
        with observing(watcher.before_commit):
            yield report
    except Exception:
        with suppress(Exception):  # the failure may have left the model unreadable
            report.moved, report.stuck = watcher.finish()
        raise
    report.moved, report.stuck = watcher.finish()
    if watcher.unchecked:
        logger.warning(
            "The audit could not check %s, which had no data when it began. "
            "Run a model with lazy layers once before you audit it.",
            listing(watcher.unchecked),
        )
    found = [
        _FINDINGS[name].format(listing(paths))
        for name in fail_on
        if (paths := getattr(report, name))
    ]
    if found:
        raise FreezeViolation("\n".join(found))
    if watcher.idle:
        warnings.warn(
            "Nothing changed during the audit, though some values were trainable. Check that the "
            "loop trains this model and not a copy. After training an immutable JAX model, call "
            "block.set_native(tree) inside the audit.",
            stacklevel=3,
        )
