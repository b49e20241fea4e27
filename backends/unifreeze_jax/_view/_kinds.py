"""The kind of each layer of NNX, Linen and Equinox, and the axes that hold its units."""

from collections.abc import Mapping
from functools import cache

import jax
from flax import nnx

# By name, so that Equinox need not be installed. Only the two libraries' own classes count.
_STOCK = {
    "linear": {"Linear", "LinearGeneral", "Einsum"},
    "conv": {"Conv", "ConvTranspose"},
    "norm": {"BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"},
    "embedding": {"Embed", "Embedding"},
    "attention": {"MultiHeadAttention", "MultiheadAttention"},
}

Units = Mapping[str, int] | None  # the axes of a value's "in" and "out" units, where it has them
_OUTPUTS_FIRST = {"out": 0, "in": 1}
_OUTPUTS_LAST = {"in": -2, "out": -1}
_HEADS = "query", "key", "value"  # their outputs are two axes: heads, and units within one


@cache
def kind_of(cls: type) -> str | None:
    homes = ("flax.", "equinox.", "unifreeze_jax.")
    names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith(homes)}
    return next((kind for kind, stock in _STOCK.items() if names & stock), None)


def guess_kind(name: str, arrays: Mapping[str, jax.Array], children: set[str]) -> str | None:
    """Guesses the kind of a dict of arrays, where names and shapes are all there is to go by."""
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
    if weight.ndim == 3 and "bias" in arrays and arrays["bias"].shape == weight.shape[::2]:
        return "linear"  # a stack of them
    return "linear" if weight.ndim == 2 or name in ("query", "key", "value", "out") else "conv"


def nnx_units(module: nnx.Module, kind: str | None, name: str, ndim: int) -> Units:
    if "spec" in vars(module) and type(module).__module__.startswith("unifreeze_jax."):
        return _as_in_torch(kind, ndim, getattr(module.spec, "groups", 1))
    if isinstance(module, nnx.LinearGeneral):
        inputs = len(module.in_features)
        outputs = len(module.out_features)
        units = {"out": -1} if outputs == 1 else {}
        return units | ({"in": -1 - outputs} if inputs == 1 and name == "kernel" else {})
    if not isinstance(module, nnx.Linear | nnx.Conv | nnx.ConvTranspose):
        return None
    if name != "kernel" or getattr(module, "feature_group_count", 1) > 1:
        return {"out": -1}
    return {"out": -2, "in": -1} if getattr(module, "transpose_kernel", False) else _OUTPUTS_LAST


def equinox_units(layer: object, kind: str | None, name: str, ndim: int) -> Units:
    """The axes of units, counted from the end since `filter_vmap` adds a first axis."""
    if kind not in ("linear", "conv") or not hasattr(layer, "weight"):
        return None
    spatial = getattr(layer, "num_spatial_dims", 0)
    if kind == "conv" and not spatial:  # it was built from a spec
        return _as_in_torch(kind, ndim, getattr(layer, "groups", 1))
    if name == "bias":
        return {"out": -1 - spatial}
    units = {"out": -2 - spatial, "in": -1 - spatial}
    return units if getattr(layer, "groups", 1) == 1 else {"out": units["out"]}


def tree_units(layer: str, name: str, shapes: Mapping[str, tuple[int, ...]]) -> Units:
    """The last two axes of a Flax kernel, if its name and its layer's shapes bear that out."""
    shape = shapes[name]
    if name != "kernel" or len(shape) < 2:
        return None
    if len(shape) == 3 and layer in (*_HEADS, "out"):
        return {"in": 0} if layer in _HEADS else {"out": -1}
    if len(shape) == 2 and len(shapes.get("bias", ())) < 2:
        return _OUTPUTS_LAST
    if "Transpose" in layer or "General" in layer:
        return None
    plain = shapes["bias"] == shape[-1:] if "bias" in shapes else len(shape) > 3
    return _OUTPUTS_LAST if plain else None


def _as_in_torch(kind: str | None, ndim: int, groups: int) -> Units:
    if ndim < 2 or kind not in ("linear", "conv"):
        return None
    return _OUTPUTS_FIRST if groups == 1 else {"out": 0}
