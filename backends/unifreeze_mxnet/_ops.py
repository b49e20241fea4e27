"""What the core's wirings do with arrays and with symbols, which have no shapes to read."""

from typing import Any

from unifreeze.backend import Ops
from unifreeze_mxnet._tensor import Tensor, is_array


class MxnetOps(Ops):
    def __init__(self, operators: Any) -> None:
        self._F = operators

    def lift(self, array: Any) -> Any:
        return Tensor.of(array) if is_array(array) else array

    def lower(self, array: Any) -> Any:
        return array.raw if isinstance(array, Tensor) else array

    def add(self, a: Any, b: Any) -> Any:
        return self._F.broadcast_add(a, b)

    def add_update(self, x: Any, update: Any) -> Any:
        return x + update

    def scale(self, x: Any, factor: float) -> Any:
        return x * factor

    def flatten(self, x: Any, start: int) -> Any:
        # In a target shape, 0 keeps an axis, -2 keeps the remaining axes and -3 merges two.
        if start >= 0:
            return self._F.reshape(x, (0,) * start + (-1,))
        for _ in range(-1 - start):
            x = self._F.reshape(x, (-2, -3), reverse=True)
        return x

    def first_token(self, x: Any) -> Any:
        return self._F.squeeze(self._F.slice_axis(x, axis=1, begin=0, end=1), axis=1)

    def mean_token(self, x: Any, mask: Any | None) -> Any:
        F = self._F
        if mask is None:
            return F.mean(x, axis=1)
        weights = F.expand_dims(F.cast(mask, "float32") != 0, -1)
        total = F.sum(F.broadcast_mul(x, weights), axis=1)
        return F.broadcast_div(total, F.maximum(F.sum(weights, axis=1), 1))
