"""Optimizers with PyTorch's defaults and arithmetic on every engine."""

from unifreeze.optim._optimizers import SGD, Adam, AdamW
from unifreeze.optim._rates import cosine_decay, layer_decay, linear_decay

__all__ = ["SGD", "Adam", "AdamW", "cosine_decay", "layer_decay", "linear_decay"]
