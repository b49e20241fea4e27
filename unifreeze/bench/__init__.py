"""Measuring what policies do to the step time and memory of a model."""

from unifreeze.bench._compare import compare
from unifreeze.bench._measure import measure

__all__ = ["compare", "measure"]
