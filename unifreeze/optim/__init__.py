"""Optimizers with PyTorch's defaults and arithmetic on every engine."""

from unifreeze.optim._layer_decay import layer_decay
from unifreeze.optim._optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "layer_decay"]
