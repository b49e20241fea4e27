"""The layouts in which XLA is faster. Built layers pass on NHWC, but take and give NCHW."""

from typing import Any

import jax
from flax import nnx

from unifreeze._dtypes import is_half
from unifreeze_jax._arrays import is_array, is_inexact

BRIDGE = "_unifreeze_bridge"
WIDENS = "_unifreeze_widens"  # marks a layer that computes in float32 with its 16-bit values


class ChannelsLast:
    """No dataclass, so that a walk over a model's inputs takes it whole."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __add__(self, other: Any) -> "ChannelsLast":
        return ChannelsLast(self.array + channels_last(other))

    __radd__ = __add__
    __array_ufunc__ = None  # so that NumPy leaves a sum to us


def channels_last(x: Any) -> Any:
    return x.array if isinstance(x, ChannelsLast) else x.transpose(0, 2, 3, 1)


def plain(x: Any) -> Any:
    return x.array.transpose(0, 3, 1, 2) if isinstance(x, ChannelsLast) else x


def bridged(dtype: str | None, output: Any, inputs: Any) -> Any:
    """The result of a float32 layer in a model of a 16-bit type, which its inputs have."""
    if dtype is None:
        return output
    if isinstance(output, ChannelsLast):
        return ChannelsLast(bridged(dtype, output.array, inputs))
    arrays = (getattr(leaf, "array", leaf) for leaf in jax.tree.leaves(inputs))
    given = next((x.dtype for x in arrays if is_array(x) and is_inexact(x)), dtype)
    return jax.tree.map(lambda y: y.astype(given) if is_inexact(y) else y, output)


class Built(nnx.Module):
    """A built layer. `flow` takes and gives either layout."""

    def __call__(self, input: Any) -> Any:
        return plain(self.typed(input))

    def typed(self, *inputs: Any, **named: Any) -> Any:
        return bridged(vars(self).get(BRIDGE), self.flow(*inputs, **named), (inputs, named))

    def flow(self, x: Any) -> Any:
        raise NotImplementedError

    def widened(self, array: Any) -> Any:
        return array.astype("float32") if WIDENS in vars(self) and is_half(array.dtype) else array


class Matrix(nnx.Param):
    """A linear layer's weight as (inputs, outputs). XLA would transpose PyTorch's at every call.

    The layout belongs to the variable, so that an embedding and a linear layer can share one.
    """

    stored_axes = (1, 0)  # the stored array's axes, in PyTorch's order


class Filters(nnx.Param):
    """A convolution's weight as HWIO."""

    stored_axes = (3, 2, 0, 1)
