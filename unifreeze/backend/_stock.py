"""A wrapped model of transformers, as `Block.export` needs it. It is no part of the protocol."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray


class Stock(Protocol):
    """Paths are those that the model would have without LoRA."""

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
        """The base that an adapter will be put on: its config, and a reader of its values."""

    def is_called(self, path: str) -> bool:
        """Whether a layer is called, and not only read for its weight."""
