"""The old home of `JaxArrays`."""

from unifreeze_jax._ops import JaxArrays

__all__ = ["JaxArrays"]
