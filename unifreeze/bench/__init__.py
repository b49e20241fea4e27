"""Measuring what policies do to the step time and memory of a model."""

from unifreeze.bench._compare import compare

__all__ = ["compare"]
