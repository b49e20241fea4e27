"""A file of weights, read one array at a time."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from unifreeze._checkpoint._format import read_manifest
from unifreeze._errors import CheckpointError


class Weights:
    def __init__(self, path: Path) -> None:
        try:
            self._file: Any = safe_open(str(path), "np")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f'"{path}" is not a whole safetensors file ({error}). Download or save it again.'
            ) from None
        names = self._file.keys()
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in names}
        self.manifest = read_manifest(self._file.metadata() or {}, str(path))

    def read(self, name: str) -> NDArray[Any]:
        return self._file.get_tensor(name)
