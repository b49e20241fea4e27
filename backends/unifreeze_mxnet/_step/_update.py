"""How a trainer's gradients become new values: MXNet's kernels, or the user's Gluon trainer."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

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
Pairs = Mapping[str, tuple[Any, Any]]
_SMALL = 4096


class Update:
    """`uf.optim`."""

    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self._settled: set[str] = set()

    def configure(self, work: Work) -> None:
        self._work = work
        self._small: dict[str, bool] = {}
        self.states = living_on(self.states, work)
        self._settled = set()

    def apply(self, pairs: Pairs, rates: Sequence[float]) -> None:
        # A call costs more than the arithmetic of a small array, so those share calls.
        small: dict[tuple[int, int], list[Any]] = {}
        for unit in self._work.units:
            if unit.key in pairs:
                value, grad = pairs[unit.key]
                state, options = self._state(unit.key, value), self._work.groups[unit.group]
                if unit.key not in self._small:
                    plain = value.dtype == np.float32 and grad.stype == "default"
                    self._small[unit.key] = plain and value.size <= _SMALL
                if self._small[unit.key] and options.algorithm == "adamw":
                    small.setdefault((unit.group, state.get(STEP, 0)), []).append(
                        (value, grad, state)
                    )
                else:
                    update(options, rates[unit.group], value, grad, state)
        for (group, _), members in small.items():
            for at in range(0, len(members), MOST_TOGETHER):
                update_together(
                    self._work.groups[group], rates[group], members[at : at + MOST_TOGETHER]
                )

    def read(self, key: str) -> dict[str, NDArray[Any]]:
        state = to_host(self.states.get(key, {}))
        if "velocity" in state:  # other engines know only PyTorch's form of it
            state[MOMENTUM] = momentum_buffer(state)
        return state

    def write(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        own = self.states[key] = dict(state)
        if (buffer := own.pop(MOMENTUM, None)) is not None:
            # The velocity is exact, unless another engine has moved the buffer since.
            exact = "velocity" in own and np.array_equal(momentum_buffer(own), buffer)
            own.update({} if exact else {"velocity": np.asarray(-buffer), "rate": np.array(1.0)})
        self._settled.discard(key)

    def _state(self, key: str, value: Any) -> State:
        if key not in self._settled:
            state = self.states[key] = to_device(self.states.get(key, {}), value.context)
            if value.dtype != np.float16:  # the model may have been cast since
                state.pop(MASTER, None)
            self._settled.add(key)
        return self.states[key]


class NativeUpdate(Update):
    """The user's function from parameters to a Gluon trainer, whose optimizer does the updates."""

    def __init__(self, make: Any) -> None:
        require_factory(make, 'gluon.Trainer(params, "rmsprop")')
        super().__init__()
        self._make = make

    def configure(self, work: Work) -> None:
        super().configure(work)
        parameters = gluon.ParameterDict()
        parameters.update(
            {unit.item.value.native.name: unit.item.value.native for unit in work.units}
        )
        trainer = self._make(parameters)
        require_made(trainer, gluon.Trainer, "gluon.Trainer")
        self._optimizer = trainer.optimizer
        self._indices = {
            u.key: trainer._param2idx.get(u.item.value.native.name) for u in work.units
        }
        self._nests: dict[str, Any] = {}

    def apply(self, pairs: Pairs, rates: Sequence[float]) -> None:
        optimizer = self._optimizer
        for key, (value, grad) in pairs.items():
            if (index := self._indices[key]) is None:
                continue
            if key not in self._settled:
                self._nests[key] = self._nest(key, index, value)
            state = self.states[key]
            optimizer._index_update_count[index] = state[STEP]
            narrow = value.dtype == np.float16
            with mastered(value, state) if narrow else nullcontext(value) as held:
                optimizer.update_multi_precision(index, held, grad, self._nests[key])
            state[STEP] += 1

    def _nest(self, key: str, index: int, value: Any) -> Any:
        """The optimizer's own nest of arrays, filled with whatever this unit held before."""
        held = self._state(key, value)
        nest = self._optimizer.create_state_multi_precision(index, widened(value))
        arrays = [part for part in leaves_in(nest) if isinstance(part, nd.NDArray)]
        for number, array in enumerate(arrays):
            if str(number) in held:
                held[str(number)].copyto(array)
        self.states[key] = {
            STEP: held.get(STEP, 0),
            **{name: held[name] for name in held.keys() & {MASTER}},
            **{str(n): a for n, a in enumerate(arrays)},
        }
        return nest
