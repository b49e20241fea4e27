"""The layers of NNX and Equinox, as LoRA needs them."""

import math

import numpy as np
from flax import nnx

from unifreeze import EngineError, UnifreezeError, nn
from unifreeze.backend import Layer, LinearForm
from unifreeze.backend._build import form_like
from unifreeze_jax._arrays import get_raw
from unifreeze_jax._build._layers import Linear
from unifreeze_jax._view._pytree._index import is_equinox
from unifreeze_jax._view._pytree._view import TreeLayer


def linear_form(layer: Layer) -> LinearForm | None:
    if isinstance(layer, TreeLayer):
        return _equinox_form(layer)
    module = layer.native
    if isinstance(module, Linear):
        *stack, outputs, inputs = layer.values()["weight"].shape or (0, 0)
        return LinearForm("weight", inputs, outputs, layers=sum(stack))
    if type(module) is nnx.Embed:
        return form_like(nn.Embedding(*get_raw(module.embedding).shape), "embedding")
    if type(module) is nnx.Conv:
        return _convolution_form(module)
    if not isinstance(module, nnx.Linear | nnx.LinearGeneral):
        return None
    shape = get_raw(module.kernel).shape
    axes = tuple(getattr(module, "axis", (-1,)))
    count = len(axes)
    general = isinstance(module, nnx.LinearGeneral)
    layers = 0
    # A subclass may do more than multiply, and a stack cannot be called to find that out.
    if type(module) in (nnx.Linear, nnx.LinearGeneral) and layer.stacked_along(0):
        layers, shape = shape[0], shape[1:]
    # A layer with further axes, or that contracts inner ones, is not one matrix.
    has_more = len(shape) != count + (len(module.out_features) if general else 1)
    if has_more or axes != tuple(range(-count, 0)):
        return None
    sizes = math.prod(shape[:count]), math.prod(shape[count:])
    return LinearForm("kernel", *sizes, transposed=True, flatten_from=-count, layers=layers)


def _convolution_form(module: nnx.Conv) -> LinearForm | None:
    *kernel, inputs, outputs = get_raw(module.kernel).shape
    padding = module.padding.lower() if isinstance(module.padding, str) else module.padding
    if isinstance(padding, tuple | list):
        padding = [-1 if np.ptp(sides) else np.max(sides) for sides in padding]
    if module.mask is not None or np.max(module.input_dilation or 1) > 1:
        return None
    groups = module.feature_group_count
    sizes = kernel, module.strides or 1, padding, module.kernel_dilation or 1, groups
    try:
        return form_like(nn.Conv2d(inputs * groups, outputs, *sizes), "kernel", transposed=True)
    except UnifreezeError:  # no spec has such sizes
        return None


def _equinox_form(layer: TreeLayer) -> LinearForm | None:
    if not is_equinox(layer.model.store.root.cls):
        raise EngineError(
            "Linen variables and bare pytrees hold arrays, not layers, so they cannot take new "
            "layers such as LoRA's. Use a recipe that adds none: bitfit or norm_tuning."
        )
    weight = layer.values().get("weight")
    shape = weight.shape if weight else None
    if layer.kind != "linear" or not shape:
        return None
    if len(shape) == 3 and layer.layer_class.__module__.startswith(("equinox.", "unifreeze_jax.")):
        return LinearForm("weight", shape[2], shape[1], layers=shape[0])
    return LinearForm("weight", shape[1], shape[0]) if len(shape) == 2 else None
