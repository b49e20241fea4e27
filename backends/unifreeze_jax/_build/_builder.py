"""Making NNX modules from specs, and changing their types, devices and wirings."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from flax.errors import TraceContextError
from numpy.typing import NDArray

from unifreeze import EngineError, PolicyError, UnifreezeError, nn
from unifreeze.backend import Builder, Layer, LinearForm, LowRank, Wiring
from unifreeze.backend._build import form_like
from unifreeze.backend._refusals import refuse_taken
from unifreeze_jax._arrays import get_raw
from unifreeze_jax._build._group import AdaptedConv, AdaptedEmbed, Group
from unifreeze_jax._build._layers import Linear, make_layer
from unifreeze_jax._layout import BRIDGE, WIDENS, Built
from unifreeze_jax._view._pytree._index import is_equinox
from unifreeze_jax._view._pytree._replace import rewire_layer
from unifreeze_jax._view._pytree._view import TreeLayer
from unifreeze_jax._view._tracing import values_in
from unifreeze_jax._view._view import NnxLayer, module_of


class JaxBuilder(Builder):
    widens = True

    def leaf(self, spec: nn.Spec, arrays: Mapping[str, NDArray[np.generic]]) -> nnx.Module:
        return make_layer(spec, arrays)

    def group(self, wiring: Wiring, children: Mapping[str, Layer]) -> nnx.Module:
        modules = {name: module_of(child) for name, child in children.items()}
        base = type(modules["base_layer"]) if isinstance(wiring, LowRank) else None
        return {nnx.Conv: AdaptedConv, nnx.Embed: AdaptedEmbed}.get(base, Group)(wiring, modules)

    def hold(self, layer: Layer, name: str, array: NDArray[np.generic], constant: bool) -> None:
        refuse_taken(layer.native, name, "An NNX module")
        variable = nnx.Variable if constant else nnx.Param
        setattr(layer.native, name, variable(jax.device_put(array)))

    def tie(self, layer: Layer, name: str, source: Layer, source_name: str) -> None:
        setattr(layer.native, name, getattr(source.native, source_name))

    def place(self, layer: Layer, device: str) -> None:
        platform, _, number = device.partition(":")
        try:
            target = jax.local_devices(backend=platform)[int(number or 0)]
        except (RuntimeError, IndexError, ValueError):
            found = ", ".join(f"{d.platform}:{d.id}" for d in jax.local_devices())
            raise EngineError(f'JAX has no device "{device}" here. Choose from: {found}.') from None
        for value in values_in(layer).values():
            value.set(jax.device_put(value.get(), target))

    def linear(self, layer: Layer) -> LinearForm | None:
        return linear_form(layer)

    def rewire(self, layer: Layer, wiring: Wiring) -> None:
        if isinstance(layer, TreeLayer):
            rewire_layer(layer.model, layer.path, wiring)
            return
        try:
            layer.native._wiring = wiring
        except TraceContextError:
            raise PolicyError(
                "nnx.jit, nnx.grad and the like give their function a copy of the model, which "
                "this Block does not reach. Inside, write adapters_off(uf.wrap(model)) with the "
                "function's own argument, or put the `with` around the call."
            ) from None

    def cast(self, layer: Layer, dtype: str) -> None:
        # Other layers compute in the type of their weights.
        if isinstance(layer, NnxLayer) and vars(layer.native).get("dtype") is not None:
            layer.native.dtype = jax.numpy.dtype(dtype)

    def widen(self, layer: Layer) -> None:
        setattr(layer.native, WIDENS, True)

    def bridge(self, layer: Layer, dtype: str, back: bool = True) -> None:
        # Built layers cast their inputs in any case, and the engine's own promote them.
        if back and isinstance(layer.native, Built):
            setattr(layer.native, BRIDGE, dtype)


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
