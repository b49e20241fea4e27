"""Holding Python's cycle collector back while a whole model is walked."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps a walk linear in time.

    The objects that it makes for thousands of tensors would set off full collections, which free
    none of them and visit every object of every imported engine.
    """
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
