"""The step part of the protocol."""

from collections.abc import Sequence
from typing import Any

import torch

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
from unifreeze_torch._arrays import Feeder, to_numpy
from unifreeze_torch._gradients import norm
from unifreeze_torch._own_loop import build_optimizer
from unifreeze_torch._peers import find_peers
from unifreeze_torch._pins import in_mode
from unifreeze_torch._stepper import TorchStepper, runnable


class TorchRunner(Runner):
    def predict(self, layer: Layer, batch: Batch) -> Any:
        model = runnable(layer)
        batch = Feeder(model)(batch)
        with in_mode(model, False), torch.no_grad():
            output = model(*batch.inputs, **batch.named)
        # A copy, because an output may be a view of a weight or of the input.
        return map_leaves(lambda x: to_numpy(x).copy() if torch.is_tensor(x) else x, output)

    def stepper(self, setup: Setup) -> Stepper:
        return TorchStepper(setup)

    def peers(self, start: bool) -> Peers | None:
        return find_peers(start)

    def meter(self) -> Meter:
        from unifreeze_torch._counts import TorchMeter  # only benchmarks pay for its imports

        return TorchMeter()

    def optimizer(self, feed: Feed) -> Any:
        return build_optimizer(feed)

    def grad_norms(
        self, layer: Layer, items: Sequence[Item], grads: Any, norm_type: float
    ) -> dict[str, float]:
        if grads is not None:
            raise EngineError("torch keeps gradients on the model. Call grad_norms(block) alone.")
        held = ((item.path, item.value.native.grad) for item in items)
        return {path: norm(grad, norm_type) for path, grad in held if grad is not None}
