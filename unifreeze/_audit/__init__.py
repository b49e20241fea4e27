"""`audit`: a check on any training code that frozen values stay and trainable ones move."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

from unifreeze._audit._watcher import Watcher
from unifreeze._block import Block
from unifreeze._errors import FreezeViolation, PolicyError, listing
from unifreeze._tree._commit import observing

logger = logging.getLogger("unifreeze")

_FINDINGS = {
    "moved": (
        "Changed while frozen: {}. Look for code that writes to them, such as a hand-written "
        "update, a load, a cast or a new layer in their place. Unfreeze what should change, and "
        "swap layers with block.replace."
    ),
    "stuck": (
        "Trainable, but never changed: {}. Check that the loss uses them and that the optimizer "
        "holds them: uf.optim.AdamW(...).build(block) follows changes of policy."
    ),
    "overridden": (
        "Frozen by a call and released by other code, or released by a call and frozen by other "
        "code: {}. That code, such as PEFT's, set the engine's own flag. Call freeze or unfreeze "
        "on them after it has run."
    ),
}


@dataclass
class AuditReport:
    """What an audit found, filled in when it ends. Paths are relative to the audited block."""

    moved: list[str] = field(default_factory=list)
    """The values, rows and statistics that changed while they were frozen."""

    stuck: list[str] = field(default_factory=list)
    """The trainable values that never changed."""

    overridden: list[str] = field(default_factory=list)
    """The values whose explicit freeze or release other code has undone."""


def audit(
    block: Block, *, fail_on: str | Iterable[str] = ("moved", "overridden")
) -> AbstractContextManager[AuditReport]:
    """Watch the training code in a `with`, and report `moved`, `stuck` and `overridden` values.

    Values are hashed on entry, on exit and when their state changes, so steps cost nothing extra.
    On exit it warns if something was trainable and nothing at all changed. An exception of the
    body passes through unchanged.

    Args:
        block: The model to watch.
        fail_on: The findings for which it raises `FreezeViolation` on exit.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> with uf.audit(net.freeze(), fail_on=()) as report:
        ...     net["head.bias"].assign(np.ones(2))
        >>> report.moved
        ['head.bias']
    """
    if not isinstance(block, Block):
        raise PolicyError(
            f"audit takes a Block, not a {type(block).__name__}. Call uf.audit(uf.wrap(model))."
        )
    several = isinstance(fail_on, Iterable) and not isinstance(fail_on, str)
    names = list(fail_on) if several else [fail_on]
    if unknown := [name for name in names if name not in list(_FINDINGS)]:
        raise PolicyError(
            f'fail_on takes any of "moved", "stuck" and "overridden", not {unknown[0]!r}. '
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
            report.moved, report.stuck, report.overridden = watcher.finish()
        raise
    report.moved, report.stuck, report.overridden = watcher.finish()
    if watcher.unchecked:
        logger.warning(
            "The audit could not check %s, which had no data or did not exist when it began. "
            "Load its weights, run its lazy layers and change its layers before you audit a model.",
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
