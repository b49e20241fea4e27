"""Whether a layer's values have a further axis, along which `vmap` or `scan` has stacked it.

Each function gives None where the values do not tell.
"""

from collections.abc import Callable, Mapping

from flax import nnx

from unifreeze_jax._arrays import get_raw

Shape = tuple[int, ...]


def named_axis(names: object) -> int | None:
    """The axis that Flax's partition metadata calls "layers", if there is one."""
    return names.index("layers") if isinstance(names, tuple) and "layers" in names else None


def nnx_stacked(module: object, axis: int) -> bool | None:
    """NNX's own layers keep the sizes that they were made with."""
    attributes = getattr(module, "__dict__", {})
    variables = (each for each in attributes.values() if isinstance(each, nnx.Variable))
    for names in (each for variable in variables for each in variable.get_metadata().values()):
        if (named := named_axis(names)) is not None:
            return named == axis
    for name, plain in _plain_shapes(module).items():
        if isinstance(attributes.get(name), nnx.Variable):
            shape = getattr(get_raw(attributes[name]), "shape", None)
            if shape is not None:  # a norm without a scale holds None
                return _without(shape, axis)[-len(plain) :] == plain and len(shape) > len(plain)
    return None


def _plain_shapes(module: object) -> Mapping[str, Shape]:
    if isinstance(module, nnx.Linear):
        return {"kernel": (module.in_features, module.out_features)}
    if isinstance(module, nnx.LinearGeneral) and not module.batch_axis:
        return {"kernel": (*module.in_features, *module.out_features)}
    if isinstance(module, nnx.Conv | nnx.Einsum):
        return {"kernel": tuple(module.kernel_shape)}
    if isinstance(module, nnx.Embed):
        return {"embedding": (module.num_embeddings, module.features)}
    if isinstance(module, nnx.BatchNorm | nnx.LayerNorm | nnx.RMSNorm):
        return dict.fromkeys(("scale", "bias", "mean"), (module.num_features,))
    return {}


def equinox_stacked(
    kind: str | None, shapes: Mapping[str, Shape], layer: Callable[[], object], axis: int
) -> bool | None:
    """`filter_vmap` adds a first axis. Getting the `layer` rebuilds the tree, so that is rare."""
    ndim = len(shapes.get("weight", ()))
    if not ndim or kind not in ("linear", "conv", "embedding", "norm"):
        return None
    if axis:
        return False
    if kind == "norm":
        return ndim > 1 and ndim > len(getattr(layer(), "shape", (0,)))
    if kind == "conv":
        return ndim > 2 + getattr(layer(), "num_spatial_dims", 2)
    return ndim > 2


def tree_stacked(layer: str, shapes: Mapping[str, Shape], axis: int) -> bool | None:
    """A dict of arrays has only Flax's names and its shapes to go by."""
    kernel = shapes.get("kernel") or shapes.get("w")
    bias = shapes.get("bias") or shapes.get("b")
    if kernel is None:
        if vector := shapes.get("scale") or shapes.get("mean"):
            return len(vector) > 1
        return len(shapes["embedding"]) > 2 if "embedding" in shapes else None
    if len(kernel) < 3:
        return False
    if bias is None:
        return layer.startswith("Dense_") or None
    fits = len(bias) > 1 and kernel[axis] == bias[axis]
    fits = fits and _without(kernel, axis)[-1] == _without(bias, axis)[-1]
    # The bias of an attention's heads has two axes too, and they are the kernel's last.
    return None if fits and bias == kernel[-len(bias) :] else fits


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
