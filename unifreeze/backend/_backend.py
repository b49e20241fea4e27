"""The object that an entry point in `unifreeze.backends` names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import CheckpointError
from unifreeze.backend._arrays import Arrays
from unifreeze.backend._build import Builder
from unifreeze.backend._step import Runner
from unifreeze.backend._view import Layer, Value

PROTOCOL_VERSION = 1


class TransformersModel(Protocol):
    """A wrapped model of transformers, as `Block.export` needs it.

    Paths are those that the model would have without LoRA.
    """

    config: dict[str, Any]
    name_or_path: str  # its base, as the user typed it
    commit: str | None  # of its base, where transformers has kept that

    def save(self, folder: Path, arrays: Mapping[str, NDArray[Any]], dtype: str) -> None:
        """Write the model with these values, and see that it reopens with them.

        A tied value is one array at several paths. `dtype` is the type that the model opens in.
        """

    def base(
        self, source: str, commit: str | None
    ) -> tuple[dict[str, Any], Callable[[str], NDArray[Any] | None]]:
        """Open the base that an adapter will be put on: its config, and a reader of values."""

    def is_called(self, path: str) -> bool:
        """Whether a layer is called, and not only read for its weight."""


class NoSuchHead(CheckpointError):
    """transformers has no class with the wanted head for a type of model."""


class Transformers(ABC):
    """Makes transformers' own models for `uf.load`. Configs are as their JSON files hold them."""

    @abstractmethod
    def outline(self, config: Mapping[str, Any], head: str) -> Any:
        """A model without memory: the config's class, or with a head such as "ForCausalLM"."""

    @abstractmethod
    def load(
        self,
        outline: Any,
        arrays: Mapping[str, NDArray[Any]],
        dtype: str,
        name: str,
        generation: Mapping[str, Any],
    ) -> tuple[Any, Mapping[str, set[str]]]:
        """An outline's model with a file's arrays, and the names that did not fit.

        Those are by their fault: "missing", "unexpected" and "mismatched".
        """

    @abstractmethod
    def configs(self, layer: Layer) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """A model's config and its settings for generation, as they are now."""


class GlobalGenerator(ABC):
    """The random numbers that an engine's code draws on the CPU when it is given no generator."""

    @abstractmethod
    def draw(self) -> int:
        """Its next whole number, from 0 to about 2**31."""

    @abstractmethod
    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Within the context it follows a seed of 32 bits. What comes after does not."""


class Backend(ABC):
    """One engine. A view alone is a usable backend; the other parts are optional."""

    name: str
    protocol: int  # the PROTOCOL_VERSION that it was written against
    version = ""  # the engine's own version
    builder: Builder | None = None
    runner: Runner | None = None
    arrays: Arrays | None = None
    generator: GlobalGenerator | None = None  # for `uf.data.Views`
    transformers: Transformers | None = None  # for `uf.load` of other families than ours

    @abstractmethod
    def view(self, native: Any, forward: Any = None) -> Layer | None:
        """A handle on a model, or None if it is not this engine's."""

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """One of the engine's arrays, or anything that NumPy takes, as a NumPy array."""
        return np.asarray(array)

    def transformers_model(
        self, layer: Layer, changes: Mapping[str, Any]
    ) -> TransformersModel | None:
        """The layer as a model of transformers, if it is one, with some changes to its config."""
        return None

    def note_growth(self, root: Layer, value: Value, old: int) -> None:
        """Updates sizes that a model keeps elsewhere, once a value has more than `old` rows."""
        return
