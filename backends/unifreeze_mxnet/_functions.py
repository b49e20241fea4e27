"""The old home of `MxnetArrays`."""

from unifreeze_mxnet._ops import MxnetArrays

__all__ = ["MxnetArrays"]
