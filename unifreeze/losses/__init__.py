"""Losses with options, for `uf.Trainer(loss=...)` or your own loop on any engine."""

from unifreeze.losses._cross_entropy import CrossEntropy

__all__ = ["CrossEntropy"]
