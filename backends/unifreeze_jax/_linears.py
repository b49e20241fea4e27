"""NNX's linear layers, as LoRA needs them."""

import math

from flax import nnx

from unifreeze import EngineError
from unifreeze.backend import Layer, LinearForm
from unifreeze_jax._arrays import get_raw
from unifreeze_jax._layers import Linear
from unifreeze_jax._tree_view import TreeLayer


def linear_form(layer: Layer) -> LinearForm | None:
    if isinstance(layer, TreeLayer):
        raise EngineError(
            "A bare pytree or an Equinox module is immutable, so it cannot take new layers such "
            "as LoRA's. Use an NNX module, or a recipe that adds none: bitfit or norm_tuning."
        )
    module = layer.native
    if isinstance(module, Linear):
        return LinearForm("weight", *reversed(get_raw(module.weight).shape))
    if not isinstance(module, nnx.Linear | nnx.LinearGeneral):
        return None
    shape, axes = get_raw(module.kernel).shape, tuple(getattr(module, "axis", (-1,)))
    count = len(axes)
    general = isinstance(module, nnx.LinearGeneral)
    # A layer that vmap has stacked, or that contracts inner axes, is not one matrix.
    stacked = len(shape) != count + (len(module.out_features) if general else 1)
    if stacked or axes != tuple(range(-count, 0)):
        return None
    sizes = math.prod(shape[:count]), math.prod(shape[count:])
    return LinearForm("kernel", *sizes, transposed=True, flatten_from=-count)
