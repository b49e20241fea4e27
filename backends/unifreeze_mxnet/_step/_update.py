"""How a trainer's gradients become new values: MXNet's kernels, or the user's Gluon trainer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
from mxnet import gluon, nd
from numpy.typing import NDArray

from unifreeze.backend import Work, leaves_in
from unifreeze.backend._refusals import require_factory, require_made
from unifreeze.backend._stepping import MASTER, MOMENTUM, STEP, living_on
from unifreeze_mxnet._step._rules import (
    MOST_TOGETHER,
    State,
    mastered,
    momentum_buffer,
    to_device,
    to_host,
    update,
    update_together,
    widened,
)

# For each unit's key, the array to update and its gradient.
Pairs = Mapping[str, tuple[nd.NDArray, nd.NDArray]]
_SMALL = 4096  # elements. A call costs more than the arithmetic of an array up to this size.


class Update:
    """Applies one of `uf.optim`, and keeps its state by the key of each unit."""

    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self._settled: set[str] = set()  # units whose state is on their value's device

    def configure(self, work: Work) -> None:
        self._work = work
        self._small: dict[str, bool] = {}
        self.states = living_on(self.states, work)
        self._settled = set()

    def apply(self, pairs: Pairs, rates: Sequence[float]) -> None:
        # Small arrays share their calls, by group and count of steps.
        small: dict[tuple[int, int], list[tuple[nd.NDArray, nd.NDArray, State]]] = {}
        for unit in self._work.units:
            if unit.key not in pairs:
                continue
            value, grad = pairs[unit.key]
            state = self._state(unit.key, value)
            options = self._work.groups[unit.group]
            if unit.key not in self._small:
                plain = value.dtype == np.float32 and grad.stype == "default"
                self._small[unit.key] = plain and value.size <= _SMALL
            if self._small[unit.key] and options.algorithm == "adamw":
                small.setdefault((unit.group, state.get(STEP, 0)), []).append((value, grad, state))
            else:
                update(options, rates[unit.group], value, grad, state)
        for (group, _), members in small.items():
            options = self._work.groups[group]
            for at in range(0, len(members), MOST_TOGETHER):
                update_together(options, rates[group], members[at : at + MOST_TOGETHER])

    def read(self, key: str) -> dict[str, NDArray[np.generic]]:
        state = to_host(self.states.get(key, {}))
        if "velocity" in state:  # other engines know only PyTorch's form of it
            state[MOMENTUM] = momentum_buffer(state)
        return state

    def write(self, key: str, state: Mapping[str, NDArray[np.generic]]) -> None:
        own: State = dict(state)
        if MOMENTUM in own:
            buffer = own.pop(MOMENTUM)
            # The velocity is exact, unless another engine has moved the buffer since.
            if "velocity" not in own or not np.array_equal(momentum_buffer(own), buffer):
                own.update(velocity=np.asarray(-buffer), rate=np.array(1.0))
        self.states[key] = own
        self._settled.discard(key)

    def _state(self, key: str, value: nd.NDArray) -> State:
        if key not in self._settled:
            state = self.states[key] = to_device(self.states.get(key, {}), value.context)
            if value.dtype != np.float16:  # the model may have been cast since
                state.pop(MASTER, None)
            self._settled.add(key)
        return self.states[key]


class NativeUpdate(Update):
    """Applies the optimizer of the Gluon trainer that a function of the user's makes."""

    def __init__(self, make: Callable[[gluon.ParameterDict], gluon.Trainer]) -> None:
        require_factory(make, 'gluon.Trainer(params, "rmsprop")')
        super().__init__()
        self._make = make

    def configure(self, work: Work) -> None:
        super().configure(work)
        by_key = {unit.key: unit.item.value.native for unit in work.units}
        parameters = gluon.ParameterDict()
        parameters.update({parameter.name: parameter for parameter in by_key.values()})
        trainer = self._make(parameters)
        require_made(trainer, gluon.Trainer, "gluon.Trainer")
        self._optimizer = trainer.optimizer
        self._indices = {key: trainer._param2idx.get(p.name) for key, p in by_key.items()}
        self._nests: dict[str, object] = {}

    def apply(self, pairs: Pairs, rates: Sequence[float]) -> None:
        optimizer = self._optimizer
        for key, (value, grad) in pairs.items():
            index = self._indices[key]
            if index is None:
                continue
            if key not in self._settled:
                self._nests[key] = self._nest(key, index, value)
            state = self.states[key]
            optimizer._index_update_count[index] = state[STEP]
            is_half = value.dtype == np.float16
            with mastered(value, state) if is_half else nullcontext(value) as held:
                optimizer.update_multi_precision(index, held, grad, self._nests[key])
            state[STEP] += 1

    def _nest(self, key: str, index: int, value: nd.NDArray) -> object:
        """The optimizer's own nest of arrays, filled with whatever this unit held before."""
        held = self._state(key, value)
        nest = self._optimizer.create_state_multi_precision(index, widened(value))
        arrays = [part for part in leaves_in(nest) if isinstance(part, nd.NDArray)]
        for number, array in enumerate(arrays):
            if str(number) in held:
                held[str(number)].copyto(array)
        state = self.states[key] = {STEP: held.get(STEP, 0)}
        if MASTER in held:
            state[MASTER] = held[MASTER]
        state.update({str(number): array for number, array in enumerate(arrays)})
        return nest
