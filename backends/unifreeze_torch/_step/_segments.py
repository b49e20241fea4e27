"""Segments of gradient checkpointing, whose second run must do just what the first did."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch.utils import checkpoint

from unifreeze_torch._internals import REENTRANT_SEGMENT, SEGMENT, Patch

Again = Callable[[], AbstractContextManager[Any]]  # makes the context of a second run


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


def _second_run(function: Callable[..., Any], special: bool, skipped: int) -> Callable[..., Any]:
    """`skipped` is 1 where the first run goes through the same function."""
    again = segments.listener(special) if segments.listener else nullcontext

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal skipped
        skipped -= 1
        with ExitStack() as stack:
            stack.enter_context(_inside())
            if skipped < 0:
                stack.enter_context(again())
            return function(*args, **kwargs)

    return run


def _reentrant(apply: Any) -> Any:
    def watched(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        # Where no input needs a gradient, it is handed on to the other form, which we watch too.
        if not any(getattr(arg, "requires_grad", False) for arg in args):
            with _inside():
                return apply(function, preserve_rng_state, *args)
        return apply(_second_run(function, False, 1), preserve_rng_state, *args)

    return staticmethod(watched)


def _not_reentrant(generator: Any) -> Any:
    signature = inspect.signature(generator)

    def watched(fn: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(fn, *args, **kwargs).arguments
        special = given.get("context_fn") not in (None, checkpoint.noop_context_fn)
        with _inside():
            yield from generator(_second_run(fn, special, 0), *args, **kwargs)

    return watched


_REENTRANT = Patch(REENTRANT_SEGMENT, _reentrant)
_NOT_REENTRANT = Patch(SEGMENT, _not_reentrant)
