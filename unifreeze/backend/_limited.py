"""A `Module`'s arrays on a backend that has `Ops` and no `Arrays`.

That is enough for the built-in BERT and ResNet. Any other operation is refused by name.
"""

from collections.abc import Sequence
from typing import Any

from unifreeze._errors import EngineError


class Limited:
    def __init__(self, ops: Any, array: Any) -> None:
        self.ops, self.array = ops, array

    @property
    def shape(self) -> Any:
        return self.array.shape

    def _uf_owner(self) -> tuple[str, Any]:
        return "model's", _Few(self.ops)

    def __add__(self, other: Any) -> "Limited":
        if not isinstance(other, Limited):
            raise _refusal("add a number")
        return Limited(self.ops, self.ops.add(self.array, other.array))

    def __mul__(self, factor: Any) -> "Limited":
        if isinstance(factor, Limited):
            raise _refusal("multiply two arrays")
        return Limited(self.ops, self.ops.scale(self.array, factor))

    __rmul__ = __mul__

    def __getitem__(self, key: Any) -> "Limited":
        raise _refusal("slice an array")


class _Few:
    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def positions(self, ids: Limited) -> Limited:
        return Limited(self._ops, self._ops.positions(ids.array))

    def attention(
        self, parts: Sequence[Limited], heads: Any, padding: Any, *others: Any
    ) -> Limited:
        mask, causal, scale, dropout = others
        if not heads or causal or dropout is None or not (mask is scale is None):
            raise _refusal("compute this form of attention")
        arrays = map(self._ops.lower, (*parts, padding))
        return Limited(self._ops, self._ops.attend(*arrays, heads, dropout._native()))


def _refusal(what: str) -> EngineError:
    return EngineError(f"This backend has no `Arrays`, so a Module cannot {what} on it.")
