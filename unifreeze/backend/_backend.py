"""The object that an entry point in `unifreeze.backends` names."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze.backend._arrays import Arrays
from unifreeze.backend._build import Builder
from unifreeze.backend._step import Runner
from unifreeze.backend._stock import Stock
from unifreeze.backend._view import Layer

PROTOCOL_VERSION = 1


class Backend(ABC):
    """One engine. A view alone is a usable backend; the other parts are optional."""

    name: str
    protocol: int  # the PROTOCOL_VERSION that it was written against
    version = ""  # the engine's own version
    builder: Builder | None = None
    runner: Runner | None = None
    arrays: Arrays | None = None

    @abstractmethod
    def view(self, native: Any, forward: Any = None) -> Layer | None:
        """A handle on a model, or None if it is not this engine's."""

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """One of the engine's arrays, or anything that NumPy takes, as a NumPy array."""
        return np.asarray(array)

    def _stock(self, layer: Layer) -> Stock | None:
        """The layer as a model of transformers, if it is one."""
        return None
