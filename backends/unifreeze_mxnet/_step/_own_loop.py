"""`optimizer.build(block)`: a Gluon trainer that follows the policy."""

from dataclasses import replace
from typing import Any

import mxnet as mx
from mxnet import gluon

from unifreeze.backend import Feed, Options
from unifreeze_mxnet._step._rows import SideTable
from unifreeze_mxnet._step._rules import State, update


class Optimizer(mx.optimizer.Optimizer):
    """PyTorch's arithmetic. Setting its learning rate scales every group in proportion."""

    def __init__(self, lr: float) -> None:
        super().__init__(learning_rate=lr or 1.0)
        self.base = self.lr
        self.steps = 0
        self.orders: dict[int, tuple[Options, tuple[int, ...] | None]] = {}

    def create_state(self, index: int, weight: Any) -> State:
        return {}

    def update(self, index: int, weight: Any, grad: Any, state: dict[str, Any]) -> None:
        self._update_count(index)
        options, rows = self.orders[index]
        lr = options.rate(self.steps) * self._get_lr(index) / self.base
        options = replace(
            options, weight_decay=options.weight_decay * self.param_dict[index].wd_mult
        )
        if state.get("for") != (rows, weight.shape):
            _carry(state, rows, weight.shape)
        if rows is None:
            update(options, lr, weight, grad, state["held"], self.rescale_grad)
            return
        side = SideTable(weight, rows)
        update(options, lr, side.table, side.rows_of(grad), state["held"], self.rescale_grad)
        side.push()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"orders": {}}  # rates may be functions


def _carry(state: dict[Any, Any], rows: tuple[int, ...] | None, shape: tuple[int, ...]) -> None:
    """Keeps the moments of the rows that go on training. New rows start from zero."""
    held = state.get("held", {})
    if held:
        old_rows, old_shape = state["for"]
        before = {row: at for at, row in enumerate(old_rows or range(old_shape[0]))}
        places = mx.nd.array([before.get(row, len(before)) for row in rows or range(shape[0])])
        for name, array in held.items():
            if isinstance(array, mx.nd.NDArray):
                padded = mx.nd.concat(array, mx.nd.zeros_like(array[:1]), dim=0)
                held[name] = padded.take(places.as_in_context(array.context))
    state.update({"for": (rows, shape), "held": held})


class FollowingTrainer(gluon.Trainer):
    """It holds the frozen values too, which cost nothing until they get a gradient."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._members = feed.read()[1]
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
            places[id(item.value.native)]: (options, item.state.rows)
            for item, options in self._members
        }
        super()._update(ignore_stale_grad)
        self._optimizer.steps += 1

    def _follow(self) -> None:
        if not self._feed.changed():
            return
        self._members = self._feed.read()[1]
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


def _stand_in(name: str, contexts: Any) -> Any:
    parameter = gluon.Parameter(name, grad_req="null", shape=(1,), init="zeros")
    parameter.initialize(ctx=contexts)
    return parameter
