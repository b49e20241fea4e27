"""The kind of each NNX and Equinox layer, and a guess for the nodes of a bare pytree."""

from collections.abc import Mapping
from functools import cache
from typing import Any

# By name, so that Equinox need not be installed. Only the two libraries' own classes count.
_STOCK = {
    "linear": {"Linear", "LinearGeneral", "Einsum"},
    "conv": {"Conv", "ConvTranspose"},
    "norm": {"BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"},
    "embedding": {"Embed", "Embedding"},
    "attention": {"MultiHeadAttention", "MultiheadAttention"},
}


@cache
def kind_of(cls: type) -> str | None:
    homes = ("flax.", "equinox.", "unifreeze_jax.")
    names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith(homes)}
    return next((kind for kind, stock in _STOCK.items() if names & stock), None)


def guess_kind(name: str, arrays: Mapping[str, Any], children: set[str]) -> str | None:
    """For a dict of arrays, where names and shapes are all there is to go by."""
    if {"query", "key", "value"} <= children:
        return "attention"
    if arrays.keys() & {"embedding", "embeddings"}:
        return "embedding"
    weight = next((arrays[key] for key in ("kernel", "weight", "w") if key in arrays), None)
    if weight is None:
        if arrays.keys() & {"scale", "gamma"} or {"mean", "var"} <= arrays.keys():
            return "norm"
        return "linear" if arrays.keys() & {"bias", "b"} else None
    if weight.ndim == 1:
        return "norm"
    if "embed" in name.lower() and weight.ndim == 2 and len(arrays) == 1:
        return "embedding"
    return "linear" if weight.ndim == 2 or name in ("query", "key", "value", "out") else "conv"
