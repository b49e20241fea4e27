"""An engine's arrays, as `uf.ops` computes with them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MASKED = -1e4  # added to attention scores. It fits 16-bit floats, and its exponential is 0.
_SAME = """abs negative exp expm1 log log1p sqrt sin cos tanh sign floor ceil isnan isfinite
    logical_not add subtract multiply divide floor_divide remainder maximum minimum equal not_equal
    less less_equal greater greater_equal logical_and logical_or where matmul reshape expand_dims
    squeeze broadcast_to flip repeat take take_along_axis"""
_NAMES = {name: name for name in _SAME.split()}
_NAMES |= {"pow": "power", "permute_dims": "transpose", "concat": "concatenate"}
_REDUCTIONS = "sum", "mean", "prod", "max", "min", "argmax", "argmin"


class Arrays(ABC):
    """Has a method for each operation of `uf.ops` that the core does not make from others.

    Each takes the operation's arguments by position, as docs/backends.md lists them. An operation
    whose method is missing is refused by name.
    """

    @abstractmethod
    def owns(self, array: Any) -> bool:
        """Whether it is one of this engine's arrays, or stands for one in a trace."""

    @abstractmethod
    def convert(self, array: NDArray[Any], like: Any) -> Any:
        """A NumPy array as a constant that can meet `like`."""


class NumpyArrays(Arrays):
    """For NumPy, and for a library `xp` that has its functions."""

    def __init__(self, xp: Any = np) -> None:
        self.xp = xp

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS:
            return lambda x, axis, keepdims: getattr(self.xp, name)(x, axis=axis, keepdims=keepdims)
        if name in _NAMES:
            return getattr(self.xp, _NAMES[name])
        raise AttributeError(name)

    def owns(self, array: Any) -> bool:
        return isinstance(array, np.ndarray | np.generic)

    def convert(self, array: NDArray[Any], like: Any) -> Any:
        return array

    def astype(self, x: Any, dtype: str) -> Any:
        return self.xp.asarray(x).astype(dtype)

    def full_like(self, x: Any, number: float) -> Any:
        return self.xp.full_like(x, number)

    def arange(self, count: int, like: Any) -> Any:
        return self.xp.arange(count)

    def positions(self, ids: Any) -> Any:
        return self.xp.broadcast_to(self.xp.arange(ids.shape[1]), ids.shape)

    def cumulative_sum(self, x: Any, axis: int) -> Any:
        return self.xp.cumsum(x, axis)

    def one_hot(self, x: Any, count: int) -> Any:
        return (self.xp.asarray(x)[..., None] == self.xp.arange(count)).astype("float32")

    def stop_gradient(self, x: Any) -> Any:
        return x

    def relu(self, x: Any) -> Any:
        return np.maximum(x, 0)

    def sigmoid(self, x: Any) -> Any:
        return np.exp(-np.logaddexp(0, np.negative(x)))

    def silu(self, x: Any) -> Any:
        return x * self.sigmoid(x)

    def gelu(self, x: Any, approximate: str) -> Any:
        x = np.asarray(x)
        if approximate == "tanh":
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return (x / 2 * np.vectorize(math.erfc, "d")(-x / math.sqrt(2))).astype((x / 2).dtype)

    def softmax(self, x: Any, axis: int) -> Any:
        return np.exp(self.log_softmax(x, axis))

    def log_softmax(self, x: Any, axis: int) -> Any:
        shifted = x - np.max(x, axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

    def attention(
        self,
        parts: Sequence[Any],
        heads: int | None,
        padding: Any,
        mask: Any,
        causal: bool,
        scale: float | None,
        dropout: Callable[[Any], Any] | None,
    ) -> Any:
        # jax.nn.dot_product_attention takes no dropout, and XLA fuses these lines as it does those.
        q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) if heads else x for x in parts)
        q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
        given = None if padding is None else padding[:, None, None], mask
        masks = [allowed != 0 for allowed in given if allowed is not None]
        if causal:  # twice, so that a query among left padding does not see later keys either
            masks.append(2 * np.tri(q.shape[-2], k.shape[-2]) - 1)
        mixed = self._mixed(q, k, v, masks, causal, dropout)
        return mixed.swapaxes(1, 2).reshape(*parts[0].shape[:2], -1) if heads else mixed

    def _mixed(self, q: Any, k: Any, v: Any, masks: list[Any], causal: bool, dropout: Any) -> Any:
        weights = self.softmax(self._scores(q, k, masks), -1).astype(v.dtype)
        return (dropout(weights) if dropout else weights) @ v

    def _scores(self, q: Any, k: Any, masks: list[Any]) -> Any:
        scores = q @ k.swapaxes(-1, -2)
        scores = scores.astype(self.xp.promote_types(scores.dtype, "float32"))
        for allowed in masks:
            scores = scores + (1 - allowed.astype(scores.dtype)) * MASKED
        return scores


# The engine that computes with each type of array. `uf.ops` adds those that it meets.
array_owners: dict[type, tuple[str, Arrays] | None] = dict.fromkeys((bool, int, float, type(None)))
