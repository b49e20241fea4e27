"""The layouts in which XLA is faster. Built layers pass on NHWC, but take and give NCHW."""

from typing import Any, TypeAlias

import jax
from flax import nnx

from unifreeze._dtypes import is_half
from unifreeze_jax._arrays import is_array, is_inexact

BRIDGE = "_unifreeze_bridge"  # holds the 16-bit type of the model around a float32 layer
WIDENS = "_unifreeze_widens"  # marks a layer that computes in float32 with its 16-bit values


class ChannelsLast:
    """A batch of images as NHWC. It is no dataclass, so that a walk over inputs takes it whole."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __add__(self, other: "Activation") -> "ChannelsLast":
        return ChannelsLast(self.array + channels_last(other))

    __radd__ = __add__
    __array_ufunc__ = None  # so that NumPy leaves a sum to us


Activation: TypeAlias = jax.Array | ChannelsLast


def channels_last(x: Activation) -> jax.Array:
    return x.array if isinstance(x, ChannelsLast) else x.transpose(0, 2, 3, 1)


def plain(x: Activation) -> jax.Array:
    """The array in PyTorch's layout, which for images is NCHW."""
    return x.array.transpose(0, 3, 1, 2) if isinstance(x, ChannelsLast) else x


def bridged(dtype: str | None, output: object, inputs: object) -> Any:
    """Casts a float32 layer's output back to its inputs' type, in a model of the 16-bit `dtype`."""
    if dtype is None:
        return output
    if isinstance(output, ChannelsLast):
        return ChannelsLast(bridged(dtype, output.array, inputs))
    arrays = (getattr(leaf, "array", leaf) for leaf in jax.tree.leaves(inputs))
    given = next((x.dtype for x in arrays if is_array(x) and is_inexact(x)), dtype)
    return jax.tree.map(lambda y: y.astype(given) if is_inexact(y) else y, output)


class Built(nnx.Module):
    """A layer that was built from a spec. `flow` takes and gives either layout."""

    def __call__(self, input: jax.Array) -> jax.Array:
        return plain(self.typed(input))

    def typed(self, *inputs: object, **named: object) -> Any:
        """Calls `flow`, and casts the result if the layer's type is not its model's."""
        return bridged(vars(self).get(BRIDGE), self.flow(*inputs, **named), (inputs, named))

    def flow(self, x: Activation) -> Activation:
        raise NotImplementedError

    def widened(self, array: jax.Array) -> jax.Array:
        return array.astype("float32") if WIDENS in vars(self) and is_half(array.dtype) else array


class Matrix(nnx.Param):
    """A linear layer's weight as (inputs, outputs). XLA would transpose PyTorch's at every call.

    The layout belongs to the variable, so that an embedding and a linear layer can share one.
    """

    stored_axes = (1, 0)  # the stored array's axes, in PyTorch's order


class Filters(nnx.Param):
    """A convolution's weight as HWIO."""

    stored_axes = (3, 2, 0, 1)
