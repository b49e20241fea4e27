"""Segments of gradient checkpointing, whose second run must do just what the first did."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch.utils import checkpoint

from unifreeze_torch._internals import REENTRANT_SEGMENT, SEGMENT, Patch
from unifreeze_torch._view._gradient_checkpointing import needs_gradient

Again = Callable[[], AbstractContextManager[object]]  # makes the context of a second run
Segment = Callable[..., object]


class _Thread(threading.local):
    depth = 0
    # Hears of each segment, and whether it has contexts of its own, and says how to run it again.
    listener: Callable[[bool], Again] | None = None


segments = _Thread()


@contextmanager
def watching_segments() -> Iterator[None]:
    with _REENTRANT, _NOT_REENTRANT:
        yield


@contextmanager
def _inside() -> Iterator[None]:
    segments.depth += 1
    try:
        yield
    finally:
        segments.depth -= 1


def _second_run(function: Segment, special: bool, skipped: int) -> Segment:
    """Wraps a segment so that its runs, after the first `skipped`, get the listener's context."""
    again = segments.listener(special) if segments.listener else nullcontext

    def run(*args: object, **kwargs: object) -> object:
        nonlocal skipped
        skipped -= 1
        with ExitStack() as stack:
            stack.enter_context(_inside())
            if skipped < 0:
                stack.enter_context(again())
            return function(*args, **kwargs)

    return run


def _reentrant(apply: Segment) -> Segment:
    def watched(function: Segment, preserve_rng_state: bool, *args: object) -> object:
        if needs_gradient(args):
            return apply(_second_run(function, special=False, skipped=1), preserve_rng_state, *args)
        with _inside():  # `apply` hands it over to the other form, which is watched too
            return apply(function, preserve_rng_state, *args)

    return staticmethod(watched)


def _not_reentrant(generator: Callable[..., Iterator[None]]) -> Callable[..., Iterator[None]]:
    signature = inspect.signature(generator)

    def watched(fn: Segment, *args: object, **kwargs: object) -> Iterator[None]:
        given = signature.bind(fn, *args, **kwargs).arguments
        special = given.get("context_fn") not in (None, checkpoint.noop_context_fn)
        with _inside():
            yield from generator(_second_run(fn, special, skipped=0), *args, **kwargs)

    return watched


_REENTRANT = Patch(REENTRANT_SEGMENT, _reentrant)
_NOT_REENTRANT = Patch(SEGMENT, _not_reentrant)
