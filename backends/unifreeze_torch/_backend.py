"""The three parts of the protocol, put together."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Backend, Layer
from unifreeze_torch._arrays import to_numpy
from unifreeze_torch._builder import TorchBuilder
from unifreeze_torch._runner import TorchRunner
from unifreeze_torch._view import TorchLayer


class TorchBackend(Backend):
    name = "torch"
    protocol = 1
    version = str(torch.__version__)
    builder = TorchBuilder()
    runner = TorchRunner()

    def view(self, native: Any, forward: Any = None) -> Layer | None:
        if not isinstance(native, torch.nn.Module):
            return None
        if forward is not None:
            raise EngineError(
                "forward= is for JAX pytrees; a torch Module has its own. Leave it out."
            )
        return TorchLayer(native)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return to_numpy(array) if isinstance(array, torch.Tensor) else np.asarray(array)
