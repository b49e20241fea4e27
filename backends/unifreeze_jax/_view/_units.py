"""Where the layers of NNX, Linen and Equinox keep their input and output units."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

Units = Mapping[str, int] | None
_OUTPUTS_FIRST, _OUTPUTS_LAST = {"out": 0, "in": 1}, {"in": -2, "out": -1}
_HEADS = "query", "key", "value"  # their outputs are two axes: heads, and units within one


def nnx_units(module: Any, kind: str | None, name: str, ndim: int) -> Units:
    if "spec" in vars(module) and type(module).__module__.startswith("unifreeze_jax."):
        return _as_in_torch(kind, ndim, getattr(module.spec, "groups", 1))
    if isinstance(module, nnx.LinearGeneral):
        inputs, outputs = len(module.in_features), len(module.out_features)
        units = {"out": -1} if outputs == 1 else {}
        return units | ({"in": -1 - outputs} if inputs == 1 and name == "kernel" else {})
    if not isinstance(module, nnx.Linear | nnx.Conv | nnx.ConvTranspose):
        return None
    if name != "kernel" or getattr(module, "feature_group_count", 1) > 1:
        return {"out": -1}
    return {"out": -2, "in": -1} if getattr(module, "transpose_kernel", False) else _OUTPUTS_LAST


def equinox_units(layer: Any, kind: str | None, name: str, ndim: int) -> Units:
    """Counted from the end, since `filter_vmap` stacks layers along a new first axis."""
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
    """Flax's kernels end in their inputs and outputs. One of more axes must bear that out."""
    if name != "kernel" or len(shape := shapes[name]) < 2:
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
