"""Calling a compiled step or scorer."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from unifreeze.backend import Setup
from unifreeze.backend._meter import compiling
from unifreeze.backend._stepping import TargetChecks
from unifreeze_jax._arrays import Packed, host_view
from unifreeze_jax._step._own_loss import OwnLoss


class Checked:
    """A compiled function that learns its output's shape while it is traced, and checks targets."""

    _check_output: Any  # of the call that is running

    def __init__(self, setup: Setup, make: Any) -> None:
        self._setup, self._checks = setup, TargetChecks()
        self._make = partial(make, lambda shape: self._check_output(shape))
        self._function, self._version, self._compiled = self._make(), 0, set[Any]()

    def __call__(self, packed: Packed, target: Any, *args: Any) -> Any:
        """`target` is this process's own, while `packed` may be the joined batch of all."""
        sizes, loss = packed.sizes(), self._setup.loss
        if (version := loss.version() if isinstance(loss, OwnLoss) else 0) != self._version:
            self._function, self._version, self._compiled = self._make(), version, set()
        self._check_output = self._checks.begin(sizes, partial(self._check, target))
        with nullcontext() if sizes in self._compiled else compiling("Compiling"):
            result = self._function(*args, packed)  # returns once it is compiled and queued
        self._compiled.add(sizes)
        return result

    def _check(self, target: Any, shape: tuple[int, ...]) -> None:
        target = host_view(target)
        self._setup.check((*target.shape[:1], *shape[1:]) if self._setup.peers else shape, target)
