"""Where torch's layers keep their input and output units."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from unifreeze_torch._internals import ConvBase
from unifreeze_torch._view._kinds import is_conv1d

_OUTPUTS_FIRST, _INPUTS_FIRST = {"out": 0, "in": 1}, {"in": 0, "out": 1}
_SIZES = {
    "out": ("out_features", "out_channels", "embedding_dim", "nf"),
    "in": ("in_features", "in_channels", "num_embeddings", "nx"),
}


def units_of(module: Any, ndim: int) -> Mapping[str, int] | None:
    """For the layer's values that have this many axes."""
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


def note_sizes(module: Any, shape: tuple[int, ...]) -> None:
    """Keeps a layer's own numbers true to its weight."""
    for side, axis in (units_of(module, len(shape)) or {}).items():
        for name in vars(module).keys() & _SIZES[side]:
            setattr(module, name, shape[axis])
