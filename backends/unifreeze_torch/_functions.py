"""The old home of `TorchArrays`."""

from unifreeze_torch._ops import TorchArrays

__all__ = ["TorchArrays"]
