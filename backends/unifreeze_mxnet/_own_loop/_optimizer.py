"""Gluon trainers in a user's own loop: ours follows the policy, and any other keeps frozen rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import mxnet as mx
import numpy as np
from mxnet import gluon, nd

from unifreeze import EngineError
from unifreeze.backend import Feed, Options, Resolved
from unifreeze_mxnet._graph import Shape
from unifreeze_mxnet._step._rows import SideTable
from unifreeze_mxnet._step._rules import State, update
from unifreeze_mxnet._step._statistics import split_statistics
from unifreeze_mxnet._view._gradients import FreeRows, free_rows
from unifreeze_mxnet._view._values import is_split


class Optimizer(mx.optimizer.Optimizer):
    """Updates with PyTorch's arithmetic. Setting its learning rate scales every group's."""

    def __init__(self, lr: float) -> None:
        super().__init__(learning_rate=lr or 1.0)
        self.base = self.lr
        self.steps = 0
        self.orders: dict[int, tuple[Options, Resolved]] = {}

    def create_state_multi_precision(self, index: int, weight: nd.NDArray) -> State:
        return {}  # `update` keeps master copies itself

    def create_state(self, index: int, weight: nd.NDArray) -> State:
        return {}

    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: State) -> None:
        self._update_count(index)
        options, wanted = self.orders[index]
        rows, axis = wanted.rows, wanted.axis
        lr = options.rate(self.steps) * self._get_lr(index) / self.base
        options = replace(
            options, weight_decay=options.weight_decay * self.param_dict[index].wd_mult
        )
        if (state.get("for"), state.get("axis", 0)) != ((rows, weight.shape), axis):
            _carry(state, rows, axis, weight.shape)
        if rows is None:
            update(options, lr, weight, grad, state["held"], self.rescale_grad)
            return
        side = SideTable(weight, rows, axis)
        update(options, lr, side.table, side.rows_of(grad), state["held"], self.rescale_grad)
        side.push()

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"orders": {}}  # rates may be functions


def _carry(state: State, rows: tuple[int, ...] | None, axis: int, shape: tuple[int, ...]) -> None:
    """Keeps the moments of the elements that go on training. New ones start from zero."""
    held = state.get("held", {})
    for name, array in held.items():
        if isinstance(array, mx.nd.NDArray):
            old_rows, old_shape = state["for"]
            whole = np.zeros(np.maximum(shape, old_shape), array.dtype)
            whole[_index(old_rows, state.get("axis", 0), old_shape)] = array.asnumpy()
            held[name] = mx.nd.array(whole[_index(rows, axis, shape)], array.context, array.dtype)
    state.update({"for": (rows, shape), "axis": axis, "held": held})


def _index(rows: tuple[int, ...] | None, axis: int, shape: Shape) -> tuple[list[int] | slice, ...]:
    """The NumPy index of some rows of an array of this shape, or of all of it."""
    return tuple(list(rows) if rows and at == axis else slice(n) for at, n in enumerate(shape))


class FollowingTrainer(gluon.Trainer):
    """A Gluon trainer over all learnable values. Frozen ones cost nothing until they train."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        _, self._members = feed.read()
        parameters = [item.value.native for item, _ in self._members]
        # On a kvstore the updates would not see the policy, and would overwrite assigned values.
        super().__init__(parameters, Optimizer(feed.default.rate(0)), update_on_kvstore=False)

    def step(self, batch_size: int, ignore_stale_grad: bool = False) -> None:
        self._follow()
        super().step(batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        self._follow()
        super().allreduce_grads()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self._follow()
        places = {id(parameter): index for index, parameter in enumerate(self._params)}
        self._optimizer.orders = {
            places[id(item.value.native)]: (options, item.state) for item, options in self._members
        }
        super()._update(ignore_stale_grad)
        self._optimizer.steps += 1

    def _follow(self) -> None:
        """Takes in new values, and drops the state of those that have stopped training."""
        if not self._feed.changed():
            return
        _, self._members = self._feed.read()
        present = {id(item.value.native): item for item, _ in self._members}
        for index, parameter in enumerate(self._params):
            item = present.pop(id(parameter), None)
            if item is None:  # its layer was replaced. A stand-in keeps the others' positions.
                self._params[index] = _stand_in(parameter.name, self._contexts)
            if item is None or not (item.trainable or item.paused):
                for updater in self._updaters:
                    updater.states.pop(index, None)
        for item in present.values():
            self._param2idx[item.value.native.name] = len(self._params)
            self._optimizer.param_dict[len(self._params)] = item.value.native
            self._params.append(item.value.native)
        if present:
            self._reset_kvstore()


def _stand_in(name: str, contexts: list[mx.Context]) -> gluon.Parameter:
    parameter = gluon.Parameter(name, grad_req="null", shape=(1,), init="zeros")
    parameter.initialize(ctx=contexts)
    return parameter


def guard_gluon_trainers() -> None:
    """From now on a trainer puts frozen rows back after its update. Gluon has no hook for that."""
    gluon.Trainer.step = _guarded(gluon.Trainer.step)
    gluon.Trainer.update = _guarded(gluon.Trainer.update)


def _guarded(plain: Callable[..., None]) -> Callable[..., None]:
    @wraps(plain)
    def update(trainer: gluon.Trainer, *args: object, **kwargs: object) -> None:
        for parameter in trainer._params:
            if is_split(parameter):
                raise split_statistics(parameter.name, "this is a loop of your own")
        saved: list[SideTable] = []
        if not isinstance(trainer, FollowingTrainer):  # which updates the free rows alone
            for parameter in trainer._params:
                free = free_rows(parameter)
                if free and parameter.grad_req != "null":
                    _require_local_update(trainer, parameter)
                    saved += _frozen_rows(parameter, free)
        try:
            plain(trainer, *args, **kwargs)
        finally:
            for rows in saved:
                rows.push()

    return update


def _require_local_update(trainer: gluon.Trainer, parameter: gluon.Parameter) -> None:
    if not trainer._kv_initialized:
        trainer._init_kvstore()
    if trainer._update_on_kvstore:
        raise EngineError(
            f'"{parameter.name}" has frozen rows, which an update on the kvstore would move. Make '
            "the trainer with update_on_kvstore=False, or with uf.optim's build(block)."
        )


def _frozen_rows(parameter: gluon.Parameter, free: FreeRows) -> list[SideTable]:
    """Copies a parameter's frozen rows on each device. A zeroed gradient gives them no momentum."""
    rows = sorted(set(range(parameter.shape[free.axis])) - set(free.rows))
    for grad in parameter.list_grad():
        if grad.stype == "default":
            zeros = SideTable(grad, rows, free.axis)
            zeros.table[:] = 0
            zeros.push()
    return [SideTable(array, rows, free.axis) for array in parameter.list_data()]
