"""Data sets, and the batches that are made of them."""

from unifreeze.data._sequences import Sequences
from unifreeze.data._views import Views

__all__ = ["Sequences", "Views"]
