"""Checks of an engine that need to pass only once for each of its builds."""

from collections.abc import Callable
from contextlib import suppress

from unifreeze._machine import home
from unifreeze.backend._kernels import machine_digest


def remembered_check(name: str, check: Callable[[], str]) -> str:
    """Runs a check unless it has passed on this machine before, with this release of ours.

    A failure is not remembered, since its cause may pass.

    Args:
        name: What is checked, with the engine's build.
        check: Gives "" if it passes, and else what went wrong.
    """
    passed = home() / "checks" / machine_digest(name)
    with suppress(OSError):
        if passed.exists():
            return ""
    if failure := check():
        return failure
    with suppress(OSError):  # where nothing can be written, each process checks again
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.write_text(f"{name}\n", encoding="utf-8")
    return ""
