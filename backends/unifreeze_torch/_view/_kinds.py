"""What is known of torch's and transformers' layers: their kinds, and where their units lie."""

import re
from collections.abc import Mapping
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
_OUTPUTS_FIRST = {"out": 0, "in": 1}
_INPUTS_FIRST = {"in": 0, "out": 1}
_SIZES = {
    "out": ("out_features", "out_channels", "embedding_dim", "nf"),
    "in": ("in_features", "in_channels", "num_embeddings", "nx"),
}


@cache
def kind_of(cls: type) -> str | None:
    for kind, classes in _BY_CLASS.items():
        if issubclass(cls, classes):
            return kind
    stock = [c.__name__ for c in cls.__mro__ if c.__module__.startswith("transformers")]
    return next((k for k, pattern in _BY_NAME.items() if any(map(pattern.search, stock))), None)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, which stores (inputs, outputs)."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def units_of(module: nn.Module, ndim: int) -> Mapping[str, int] | None:
    """The axes of the "in" and "out" units, in those of a layer's values that have `ndim` axes."""
    if ndim < 2:
        return None
    if isinstance(module, ConvBase):
        units = _INPUTS_FIRST if module.transposed else _OUTPUTS_FIRST
        # The second axis counts within a group, so a row of it belongs to several units.
        return {side: axis for side, axis in units.items() if not axis or module.groups == 1}
    if isinstance(module, nn.MultiheadAttention):
        return _OUTPUTS_FIRST if ndim == 2 else {"out": 2}
    if isinstance(module, nn.Bilinear):
        return {"out": 0}
    if is_conv1d(module) or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return _INPUTS_FIRST
    return _OUTPUTS_FIRST if isinstance(module, nn.Linear) else None


def note_sizes(module: nn.Module, shape: tuple[int, ...]) -> None:
    """Sets a layer's sizes, such as `out_features`, to those of its weight's new shape."""
    for side, axis in (units_of(module, len(shape)) or {}).items():
        for name in vars(module).keys() & _SIZES[side]:
            setattr(module, name, shape[axis])
