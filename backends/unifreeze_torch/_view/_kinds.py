"""The kind of each of torch's layers, and of those in stock `transformers` models."""

import re
from functools import cache

from torch import nn

from unifreeze_torch._internals import ConvBase, NormBase

_BY_CLASS = {
    "linear": (nn.Linear, nn.Bilinear),
    "conv": (ConvBase,),
    "norm": (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "attention": (nn.MultiheadAttention,),
}
# transformers derives these from plain Module, once for each model, so only names unite them.
_BY_NAME = {
    "linear": re.compile(r"^Conv1D$"),
    "norm": re.compile(r"(RMS|Layer|Batch|Group)Norm(\dd|Gated)?$"),
    "attention": re.compile(r"Attention$"),
}


@cache
def kind_of(cls: type) -> str | None:
    for kind, classes in _BY_CLASS.items():
        if issubclass(cls, classes):
            return kind
    stock = [c.__name__ for c in cls.__mro__ if c.__module__.startswith("transformers")]
    return next((k for k, pattern in _BY_NAME.items() if any(map(pattern.search, stock))), None)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores (inputs, outputs)."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
