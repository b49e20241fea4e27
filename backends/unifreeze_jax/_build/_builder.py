"""Making NNX modules from specs, and changing their types, devices and wirings."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from flax.errors import TraceContextError
from numpy.typing import NDArray

from unifreeze import EngineError, PolicyError, nn
from unifreeze.backend import Builder, Layer, LinearForm, LowRank, Wiring
from unifreeze.backend._refusals import refuse_taken
from unifreeze_jax._build._group import AdaptedConv, AdaptedEmbed, Group
from unifreeze_jax._build._layers import make_layer
from unifreeze_jax._build._linears import linear_form
from unifreeze_jax._layout import BRIDGE, WIDENS, Built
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
