"""`Weight`: a value that a `Module` holds itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unifreeze._errors import UnifreezeError, require_whole
from unifreeze.nn._spec import Leaf, Slot


class Weight:
    """A value of a `Module`. One object that several attributes hold is one tied value.

    Args:
        shape: Its sizes.
        init: A number, an array that broadcasts to the shape, or "normal".
        std: The spread of "normal".
        constant: With True it is a buffer, which gets no gradient and may hold whole numbers.
    """

    def __init__(
        self,
        shape: Any,
        init: ArrayLike = 0.0,
        *,
        std: float = 0.02,
        constant: bool = False,
    ) -> None:
        sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        for size in sizes:
            require_whole("Each size of a Weight", size, 1)
        self.shape = tuple(map(int, sizes))
        self.constant = bool(constant)
        if isinstance(init, str) and init == "normal" and std > 0:
            self._slot = Slot(self.shape, "normal", std)
            return
        try:
            array = np.asarray(init)
            dtype = "int64" if constant and array.dtype.kind in "iu" else "float32"
            given = np.broadcast_to(array.astype(dtype), self.shape)
        except (ValueError, TypeError):
            raise UnifreezeError(
                f"A Weight of shape {self.shape} takes a number, an array of that shape, or "
                f'"normal" with a std above 0, not {init!r:.60}.'
            ) from None
        self._slot = Slot(self.shape, dtype=dtype, given=given)

    def __repr__(self) -> str:
        return f"Weight({self.shape}, constant=True)" if self.constant else f"Weight({self.shape})"


@dataclass(frozen=True)
class OwnWeights(Leaf):
    """A container's own weights as one leaf, so that they are drawn and loaded like the rest."""

    weights: Mapping[str, Weight] = field(hash=False)

    def _slots(self) -> dict[str, Slot]:
        return {name: weight._slot for name, weight in self.weights.items()}
