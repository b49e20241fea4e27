"""How a trainer's gradients become new values: `uf.optim`, with PyTorch's arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray
from optax import OptState

from unifreeze._dtypes import is_half
from unifreeze.backend import Options, Unit, Work
from unifreeze.backend._stepping import MOMENTS, STEP, living_on
from unifreeze_jax._peers import local
from unifreeze_jax._step._rules import Moments, corrections_at, state_names, stepped
from unifreeze_jax._view._values import JaxValue, jax_value

Arrays = list[jax.Array]  # one for each unit. Among gradients, None stands for an unused value.


class Objective(NamedTuple):
    """What a line search asks for."""

    loss_at: Callable[[Arrays], jax.Array]
    grads: Arrays  # before clipping


class Rule(ABC):
    """The optimizer's part of a compiled step. It is pure, and keeps no model alive."""

    def gradient_point(self, values: Arrays, state: OptState) -> Arrays:
        """The values at which the gradient is to be taken."""
        return values

    def note(self, state: OptState, loss: jax.Array, share: jax.Array | None) -> OptState:
        """The state after a batch. `share` is its weight among the batches of one update."""
        return state

    @abstractmethod
    def apply(
        self,
        values: Arrays,
        grads: Arrays,
        state: OptState,
        numbers: jax.Array,
        objective: Objective,
    ) -> tuple[Arrays, OptState]:
        """The new values and the new state."""


class _State(NamedTuple):
    moments: list[Moments]
    counts: jax.Array  # the steps that each unit has taken


class _TorchRule(Rule):
    def __init__(self, options: list[Options], groups: list[int]) -> None:
        self._options = options
        self._groups = groups

    def apply(
        self, values: Arrays, grads: Arrays, state: _State, numbers: jax.Array, objective: Objective
    ) -> tuple[Arrays, _State]:
        counts = state.counts + np.array([grad is not None for grad in grads], np.int32)
        values = list(values)
        moments = list(state.moments)
        first, second = corrections_at([options.betas for options in self._options], counts)
        for i, grad in enumerate(grads):
            if grad is not None:
                rate = numbers[self._groups[i]]
                corrections = first[i], second[i]
                values[i], moments[i] = stepped(
                    self._options[i], values[i], grad, moments[i], rate, corrections
                )
        return values, _State(moments, counts)


class Update:
    """The optimizers of `uf.optim`. `state` is the pytree that passes through the compiled step."""

    def __init__(self) -> None:
        self.state: OptState = []
        self._units: Sequence[Unit] = ()
        self._rates: Sequence[float] | None = None
        self._device_rates: jax.Array | None = None
        self._resting: dict[str, dict[str, jax.Array]] = {}  # the state of paused units
        self._names: list[tuple[str, ...]] = []
        self._values: dict[str, JaxValue] = {}

    def configure(self, work: Work, tensors: Arrays) -> None:
        held = self._resting | {u.key: self._held(i) for i, u in enumerate(self._units)}
        self._resting = living_on(held, work)
        self._values = living_on(self._values, work)
        self._values |= {unit.key: jax_value(unit.item.value) for unit in work.units}
        self._units = work.units
        self._options = [work.groups[unit.group] for unit in work.units]
        halves = [is_half(tensor.dtype) for tensor in tensors]
        self._names = list(map(state_names, self._options, halves))
        olds = [self._resting.pop(unit.key, {}) for unit in work.units]
        moments = [
            tuple(_as_state(old.get(name), tensor) for name in names)
            for old, names, tensor in zip(olds, self._names, tensors, strict=True)
        ]
        counts = np.array([old.get(STEP, 0) for old in olds], np.int32)
        self.state = _State(moments, jax.device_put(counts))

    def signature(self) -> Hashable:
        """All that `rule` depends on. Rates arrive as numbers, so they compile nothing."""
        pairs = zip(self._units, self._options, strict=True)
        return tuple((unit.group, replace(options, lr=0.0)) for unit, options in pairs)

    def numbers(self, rates: Sequence[float]) -> jax.Array | None:
        """The rates on the device. Sending them costs as much as a small step, so it is rare."""
        if rates != self._rates:
            self._rates = rates
            self._device_rates = jax.device_put(np.array(rates, np.float32))
        return self._device_rates

    def rule(self) -> Rule:
        return _TorchRule(self._options, [unit.group for unit in self._units])

    def read(self, key: str) -> dict[str, NDArray[np.generic]]:
        index = self._index(key)
        held = self._resting.get(key, {}) if index is None else self._held(index)
        outward = self._values[key].outward if key in self._values else np.array
        return {n: np.array(v, np.float32) if n == STEP else outward(v) for n, v in held.items()}

    def write(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        index = self._index(key)
        inward = self._values[key].inward if key in self._values else np.asarray
        held = {n: float(v) if n == STEP else jnp.array(inward(v)) for n, v in state.items()}
        if index is None:
            self._resting[key] = held
            return
        moments = self.state.moments
        counts = np.array(local(self.state.counts))
        fresh = zip(self._names[index], moments[index], strict=True)
        moments[index] = tuple(held.get(name, zeros).astype(zeros.dtype) for name, zeros in fresh)
        counts[index] = held.get(STEP, 0)
        self.state = _State(moments, jax.device_put(counts))

    def _index(self, key: str) -> int | None:
        return next((i for i, unit in enumerate(self._units) if unit.key == key), None)

    def _held(self, index: int) -> dict[str, jax.Array]:
        held = dict(zip(self._names[index], self.state.moments[index], strict=True))
        counts = np.array(local(self.state.counts))
        return held | {STEP: counts[index]} if MOMENTS[0] in held else held


def _as_state(old: jax.Array | None, tensor: jax.Array) -> jax.Array:
    # The model may have been cast since.
    dtype = jnp.float32 if is_half(tensor.dtype) else tensor.dtype
    return zeros_like(tensor, dtype) if old is None else old.astype(dtype)


def zeros_like(tensor: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    # Made on the host, because jnp.zeros compiles a program for every shape.
    sharding = tensor.sharding if getattr(tensor, "committed", False) else None
    return jax.device_put(np.zeros(tensor.shape, dtype or tensor.dtype), sharding, may_alias=False)
