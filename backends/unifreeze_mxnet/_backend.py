"""The three parts of the protocol, put together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mxnet as mx
import numpy as np
from mxnet import autograd, nd
from numpy.typing import NDArray

from unifreeze.backend import (
    Backend,
    Batch,
    GlobalGenerator,
    Item,
    Layer,
    Meter,
    Runner,
    Setup,
    Stepper,
    map_leaves,
)
from unifreeze.backend._refusals import refuse_forward, refuse_grads
from unifreeze.backend._stepping import norm
from unifreeze_mxnet._arrays import InputCaster
from unifreeze_mxnet._build._builder import MxnetBuilder
from unifreeze_mxnet._build._group import call_model
from unifreeze_mxnet._ops import MxnetArrays
from unifreeze_mxnet._own_loop._optimizer import FollowingTrainer
from unifreeze_mxnet._peers import find_peers
from unifreeze_mxnet._prefix._split import PrefixStepper
from unifreeze_mxnet._view._view import GluonLayer


class MxnetRunner(Runner):
    peers = staticmethod(find_peers)
    optimizer = staticmethod(FollowingTrainer)

    def predict(self, layer: Layer, batch: Batch) -> object:
        batch = InputCaster(layer.native)(batch)
        with autograd.pause():
            output = call_model(layer.native, batch.inputs, batch.named)
        return map_leaves(lambda x: x.asnumpy() if isinstance(x, nd.NDArray) else x, output)

    def stepper(self, setup: Setup) -> Stepper:
        return PrefixStepper(setup)

    def meter(self) -> Meter:
        from unifreeze_mxnet._bench._counts import MxnetMeter  # only benchmarks pay for its imports

        return MxnetMeter()

    def grad_norms(
        self, layer: Layer, items: Sequence[Item], grads: object, norm_type: float
    ) -> dict[str, float]:
        refuse_grads(grads, "MXNet")
        norms = {}
        for item in items:
            parameter = item.value.native
            if parameter._data is None or not parameter._data[0]._fresh_grad:
                continue
            context = parameter.list_ctx()[0]
            grad = nd.add_n(*(part.as_in_context(context) for part in parameter._grad)).asnumpy()
            if item.state.rows:
                grad = grad.take(item.state.rows, item.state.axis)
            norms[item.path] = norm(grad, norm_type)
        return norms


class MxnetGenerator(GlobalGenerator):
    def draw(self) -> int:
        return int(nd.random.randint(0, 2**31 - 1, shape=1, ctx=mx.cpu()).asscalar())

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        # MXNet's state cannot be read, so it goes on from a number that it has drawn before.
        onward = self.draw()
        mx.random.seed(seed // 2, mx.cpu())  # it takes 31 bits
        try:
            yield
        finally:
            mx.random.seed(onward, mx.cpu())


class MxnetBackend(Backend):
    name = "mxnet"
    protocol = 1
    version = mx.__version__
    builder = MxnetBuilder()
    runner = MxnetRunner()
    arrays = MxnetArrays()
    generator = MxnetGenerator()

    def view(self, native: object, forward: object = None) -> Layer | None:
        if not isinstance(native, mx.gluon.Block):
            return None
        refuse_forward(forward, "a Gluon Block")
        return GluonLayer(native)

    def to_numpy(self, array: object) -> NDArray[np.generic]:
        return array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.asarray(array)
