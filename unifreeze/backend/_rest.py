"""What a layer keeps beside its arrays, as the bytes of one value of a checkpoint."""

import json
from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._dtypes import numpy_type
from unifreeze._errors import CheckpointError
from unifreeze._state import Resolved
from unifreeze.backend._view import Nature, Value


class Rest(Value):
    """A layer's extra state, as one value of bytes.

    `get` and `put` deal in dicts, lists, tuples, NumPy arrays and what JSON holds. The bytes are a
    line of JSON, and then the data of the arrays that it describes.
    """

    nature: Nature = "buffer"
    dtype = "uint8"

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    @abstractmethod
    def get(self) -> object:
        """The layer's extra state."""

    @abstractmethod
    def put(self, tree: Any) -> None:
        """Give the layer what `get` gave."""

    @property
    def native(self) -> object:
        return self._owner

    @property
    def identity(self) -> Hashable:
        return id(self._owner), Rest

    @property
    def shape(self) -> tuple[int, ...]:
        return self.read().shape

    def read(self) -> NDArray[np.generic]:
        chunks: list[bytes] = []
        line = json.dumps(self._described(self.get(), chunks)).encode()
        return np.frombuffer(b"".join([line, b"\n", *chunks]), np.uint8)

    def write(self, array: NDArray[np.generic]) -> None:
        line, _, data = array.tobytes().partition(b"\n")
        try:
            self.put(_made(json.loads(line), [memoryview(data)]))
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise self._refusal(f"it does not take what the file holds ({error!s:.80})") from None
        if not np.array_equal(self.read(), array):
            raise self._refusal("it does not read back what it was given")

    def apply(self, state: Resolved) -> None:
        """Only checkpoints see it."""

    def _described(self, part: object, chunks: list[bytes]) -> object:
        """Some state as JSON data. The bytes of its arrays are added to `chunks`."""
        if isinstance(part, np.ndarray | np.generic) and part.dtype.kind not in "OSU":
            chunks.append(part.tobytes())
            return {"array": [part.dtype.name, part.shape]}
        if isinstance(part, dict):
            return {"dict": [self._described(list(pair), chunks) for pair in part.items()]}
        if isinstance(part, list | tuple):
            parts = [self._described(each, chunks) for each in part]
            return {"tuple": parts} if isinstance(part, tuple) else parts
        if not isinstance(part, str | int | float | None):
            raise self._refusal(f"it holds a {type(part).__name__}, which is no plain data")
        return part

    def _refusal(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"A {type(self._owner).__name__} keeps state beside its weights, and {why}. "
            "Save and load this model with its engine's own functions."
        )


def _made(part: object, left: list[memoryview]) -> Any:
    """The inverse of `_described`. `left` holds the bytes that have not been read yet."""
    if isinstance(part, list):
        return [_made(each, left) for each in part]
    if not isinstance(part, dict):
        return part
    [(form, held)] = part.items()
    if form != "array":
        return {"dict": dict, "tuple": tuple}[form](_made(held, left))
    array = np.frombuffer(left[0], numpy_type(held[0]), int(np.prod(held[1]))).reshape(held[1])
    left[0] = left[0][array.nbytes :]
    return array.copy()
