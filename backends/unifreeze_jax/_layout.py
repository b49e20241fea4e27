"""Images pass between built layers as NHWC, in which XLA is faster, and leave them as NCHW."""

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
