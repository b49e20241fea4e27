"""The layouts in which XLA is faster. Built layers pass on NHWC, but take and give NCHW."""

from dataclasses import dataclass
from typing import Any

from flax import nnx


@dataclass(frozen=True)
class ChannelsLast:
    array: Any


def channels_last(x: Any) -> Any:
    return x.array if isinstance(x, ChannelsLast) else x.transpose(0, 2, 3, 1)


def plain(x: Any) -> Any:
    return x.array.transpose(0, 3, 1, 2) if isinstance(x, ChannelsLast) else x


class Built(nnx.Module):
    """A built layer. `flow` takes and gives either layout."""

    def __call__(self, input: Any) -> Any:
        return plain(self.flow(input))

    def flow(self, x: Any) -> Any:
        raise NotImplementedError


class Matrix(nnx.Param):
    """A linear layer's weight as (inputs, outputs). XLA would transpose PyTorch's at every call.

    The layout belongs to the variable, so that an embedding and a linear layer can share one.
    """

    stored_axes = (1, 0)  # the stored array's axes, in PyTorch's order


class Filters(nnx.Param):
    """A convolution's weight as HWIO."""

    stored_axes = (3, 2, 0, 1)
