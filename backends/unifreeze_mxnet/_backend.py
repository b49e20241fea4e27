"""The three parts of the protocol, put together."""

from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Backend, Layer
from unifreeze_mxnet._builder import MxnetBuilder
from unifreeze_mxnet._runner import MxnetRunner
from unifreeze_mxnet._view import GluonLayer


class MxnetBackend(Backend):
    name = "mxnet"
    protocol = 1
    version = mx.__version__
    builder = MxnetBuilder()
    runner = MxnetRunner()

    def view(self, native: Any, forward: Any = None) -> Layer | None:
        if not isinstance(native, mx.gluon.Block):
            return None
        if forward is not None:
            raise EngineError(
                "forward= is for JAX pytrees; a Gluon Block has its own. Leave it out."
            )
        return GluonLayer(native)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.asarray(array)
