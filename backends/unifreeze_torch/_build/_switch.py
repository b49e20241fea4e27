"""Switching adapters off, also for the second run of a checkpointed segment.

That run comes in the backward pass, which may be after the `with` of `adapters_off` has ended.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import TypeVar

from unifreeze import EngineError
from unifreeze.backend import LowRank, Wiring
from unifreeze_torch._build._group import Group
from unifreeze_torch._internals import REENTRANT_SEGMENT, SEGMENT, Patch, backward_task

T = TypeVar("T")

_off: dict[Group, LowRank] = {}  # each group that is switched off, and its wiring for a second run
_patches = ExitStack()  # in place as long as any group is off


def rewire(group: Group, wiring: Wiring) -> None:
    """Gives a LoRA group another wiring. A scale of 0 switches it off."""
    if isinstance(wiring, LowRank) and not wiring.scale:
        if not _off:
            _patches.enter_context(_REENTRANT)
            with suppress(EngineError):  # without this patch, torch's own check raises
                _patches.enter_context(_NOT_REENTRANT)
        # No `SwitchedOff`, with which a group refuses to run in a backward pass.
        _off[group] = LowRank(0.0, wiring.flatten_from)
    else:
        _off.pop(group, None)
        if not _off:
            _patches.close()
    group._wiring = wiring


def _repeating(segment: Callable[..., T], wirings: Mapping[Group, LowRank]) -> Callable[..., T]:
    """The segment, made to run with these wirings in the backward pass."""

    def run(*args: object, **kwargs: object) -> T:
        if backward_task() < 0:
            return segment(*args, **kwargs)
        with ExitStack() as undo:
            for group, wiring in wirings.items():
                undo.callback(rewire, group, group._wiring)
                rewire(group, wiring)
            return segment(*args, **kwargs)

    return run


def _remembering(start: Callable[..., T]) -> Callable[..., T]:
    """Wraps the function of torch that starts a segment, to note which groups are off."""

    @functools.wraps(start)
    def remember(segment: Callable[..., object], *args: object, **kwargs: object) -> T:
        return start(_repeating(segment, dict(_off)), *args, **kwargs)

    return remember


_REENTRANT = Patch(REENTRANT_SEGMENT, lambda apply: staticmethod(_remembering(apply)))
_NOT_REENTRANT = Patch(SEGMENT, _remembering)
