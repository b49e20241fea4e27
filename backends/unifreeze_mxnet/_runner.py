"""The step part of the protocol."""

from collections.abc import Sequence
from typing import Any

from mxnet import autograd, nd

from unifreeze import EngineError
from unifreeze.backend import (
    Batch,
    Feed,
    Item,
    Layer,
    Meter,
    Peers,
    Runner,
    Setup,
    Stepper,
    map_leaves,
)
from unifreeze_mxnet._arrays import Feeder
from unifreeze_mxnet._group import call
from unifreeze_mxnet._own_loop import FollowingTrainer
from unifreeze_mxnet._peers import find_peers
from unifreeze_mxnet._stepper import MxnetStepper, norm


class MxnetRunner(Runner):
    def predict(self, layer: Layer, batch: Batch) -> Any:
        batch = Feeder(layer.native)(batch)
        with autograd.pause():
            output = call(layer.native, batch.inputs, batch.named)
        return map_leaves(lambda x: x.asnumpy() if isinstance(x, nd.NDArray) else x, output)

    def stepper(self, setup: Setup) -> Stepper:
        return MxnetStepper(setup)

    def peers(self, start: bool) -> Peers | None:
        return find_peers(start)

    def meter(self) -> Meter:
        from unifreeze_mxnet._counts import MxnetMeter  # only benchmarks pay for its imports

        return MxnetMeter()

    def optimizer(self, feed: Feed) -> Any:
        return FollowingTrainer(feed)

    def grad_norms(
        self, layer: Layer, items: Sequence[Item], grads: Any, norm_type: float
    ) -> dict[str, float]:
        if grads is not None:
            raise EngineError("MXNet keeps gradients on the model. Call grad_norms(block) alone.")
        norms = {}
        for item in items:
            parameter, rows = item.value.native, item.state.rows
            if parameter._data is not None and parameter._data[0]._fresh_grad:
                grad = nd.add_n(
                    *(g.as_in_context(parameter.list_ctx()[0]) for g in parameter._grad)
                )
                norms[item.path] = norm(grad[list(rows)] if rows else grad, norm_type)
        return norms
