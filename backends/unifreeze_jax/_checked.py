"""Calling a compiled step or scorer."""

import logging
import time
from typing import Any

from unifreeze.backend import Setup
from unifreeze_jax._arrays import Packed, host_view

logger = logging.getLogger("unifreeze")


class Checked:
    """A compiled function that learns its output's shape while it is traced, and checks targets."""

    def __init__(self, setup: Setup, make: Any) -> None:
        self._setup = setup
        self._shapes: dict[Any, tuple[int, ...]] = {}
        self._compiled: set[Any] = set()
        self._function = make(self._learn)

    def __call__(self, packed: Packed, target: Any, *args: Any) -> Any:
        """`target` is this process's own, while `packed` may be the joined batch of all."""
        self._call = sizes, target = packed.sizes(), target
        if sizes in self._shapes:
            self._check(self._shapes[sizes], target)
        if sizes in self._compiled:
            return self._function(*args, packed)
        start = time.perf_counter()
        result = self._function(*args, packed)  # returns once it is compiled and queued
        seconds = time.perf_counter() - start
        logger.debug("Compiling took %.2f s.", seconds, extra={"compile_seconds": seconds})
        self._compiled.add(sizes)
        return result

    def _check(self, shape: tuple[int, ...], target: Any) -> None:
        target = host_view(target)
        self._setup.check((*target.shape[:1], *shape[1:]) if self._setup.peers else shape, target)

    def _learn(self, shape: tuple[int, ...]) -> None:
        sizes, target = self._call
        self._check(shape, target)
        self._shapes[sizes] = shape
