"""The three parts of the protocol, put together."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import (
    Backend,
    Batch,
    GlobalGenerator,
    Item,
    Layer,
    LoopRunner,
    Meter,
    PrefixOptions,
    Runner,
    Setup,
    Stepper,
    Value,
    map_leaves,
)
from unifreeze.backend._refusals import refuse_forward, refuse_grads
from unifreeze_torch._arrays import InputCaster, to_numpy
from unifreeze_torch._build._builder import TorchBuilder
from unifreeze_torch._build._growth import note_growth
from unifreeze_torch._build._native import TorchTransformers
from unifreeze_torch._build._stock import TorchStock, is_stock
from unifreeze_torch._ops import TorchArrays
from unifreeze_torch._own_loop._optimizer import build_optimizer
from unifreeze_torch._peers import find_peers
from unifreeze_torch._prefix._runner import PrefixStepper, TorchLoopRunner
from unifreeze_torch._prefix._self_check import failure
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._step._gradients import norm
from unifreeze_torch._step._stepper import runnable, seeded
from unifreeze_torch._view._buffers import Copies
from unifreeze_torch._view._pins import in_mode
from unifreeze_torch._view._view import TorchLayer


class TorchRunner(Runner):
    peers = staticmethod(find_peers)
    optimizer = staticmethod(build_optimizer)

    def predict(self, layer: Layer, batch: Batch) -> object:
        model = runnable(layer)
        caster = InputCaster(model)
        batch = caster(batch)
        with in_mode(model, False), torch.no_grad(), Copies(model):
            output = caster.feed(lambda inputs, named: model(*inputs, **named), batch)
        # A copy, because an output may be a view of a weight or of the input.
        return map_leaves(lambda x: to_numpy(x).copy() if torch.is_tensor(x) else x, output)

    def stepper(self, setup: Setup) -> Stepper:
        return PrefixStepper(setup, Allowed(failure))

    def loop_runner(self, layer: Layer, options: PrefixOptions) -> LoopRunner:
        return TorchLoopRunner(options, layer, Allowed(failure))

    def meter(self) -> Meter:
        from unifreeze_torch._bench._counts import TorchMeter  # only benchmarks pay for its imports

        return TorchMeter()

    def grad_norms(
        self, layer: Layer, items: Sequence[Item], grads: object, norm_type: float
    ) -> dict[str, float]:
        refuse_grads(grads, "torch")
        held = ((item.path, item.value.native.grad) for item in items)
        return {path: norm(grad, norm_type) for path, grad in held if grad is not None}


class TorchGenerator(GlobalGenerator):
    def draw(self) -> int:
        return int(torch.randint(2**31, (), device="cpu"))

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return seeded(torch.device("cpu"), seed)


class TorchBackend(Backend):
    name = "torch"
    protocol = 1
    version = str(torch.__version__)
    builder = TorchBuilder()
    runner = TorchRunner()
    arrays = TorchArrays()
    generator = TorchGenerator()
    transformers = TorchTransformers()

    def view(self, native: object, forward: object = None) -> Layer | None:
        if not isinstance(native, torch.nn.Module):
            return None
        refuse_forward(forward, "a torch Module")
        _refuse_keras(native)
        return TorchLayer(native)

    def to_numpy(self, array: object) -> NDArray[np.generic]:
        return to_numpy(array) if isinstance(array, torch.Tensor) else np.asarray(array)

    def transformers_model(self, layer: Layer, changes: Mapping[str, object]) -> TorchStock | None:
        return TorchStock(layer.inner, changes) if is_stock(layer.inner) else None

    def note_growth(self, root: Layer, value: Value, old: int) -> None:
        note_growth(root.inner, value.native, old)


def _refuse_keras(model: torch.nn.Module) -> None:
    """Refuses Keras's layers, which are Modules but keep flags and modes of their own."""
    layer_class = getattr(sys.modules.get("keras"), "Layer", None)
    if layer_class is None:
        return
    for path, module in model.named_modules():
        if isinstance(module, layer_class):
            raise EngineError(
                f'"{path or type(module).__name__}" is a Keras layer. Keras decides by itself what '
                "trains and which statistics move, so a freeze would not hold. Use Keras's own "
                "layer.trainable = False."
            )
