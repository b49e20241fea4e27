"""The build part of the protocol."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from unifreeze import EngineError
from unifreeze.backend import Builder, Layer, LinearForm, LowRank, Wiring
from unifreeze.backend._refusals import refuse_taken
from unifreeze_torch._arrays import to_tensor
from unifreeze_torch._build._attention import attach, projections_of
from unifreeze_torch._build._bridges import bridge
from unifreeze_torch._build._group import Group
from unifreeze_torch._build._linears import LowRankGroup, is_packed, linear_form
from unifreeze_torch._build._pretrained import keep_adapters_in_saves
from unifreeze_torch._build._strict import class_for
from unifreeze_torch._build._switch import rewire
from unifreeze_torch._build._widening import widen
from unifreeze_torch._view._ddp_check import check_under_ddp


class TorchBuilder(Builder):
    widens = True

    def leaf(self, spec: Any, arrays: Mapping[str, NDArray[np.generic]]) -> nn.Module:
        # Specs have torch's names and arguments, so each maps straight to its class.
        fields = spec.to_dict()
        cls = class_for(fields["type"], has_values=bool(arrays))
        arguments: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.items()
            if name != "type"
        }
        tensors = {name: to_tensor(array) for name, array in arrays.items()}
        if cls is nn.Embedding:  # its initialiser, on the meta device, imports the whole compiler
            return cls(**arguments, _weight=tensors["weight"])
        if not tensors:
            return cls(**arguments)
        layer = cls(**arguments, device=torch.device("meta"))  # draws no random numbers
        layer.load_state_dict(tensors, assign=True)
        return layer

    def group(self, wiring: Wiring, children: Mapping[str, Layer]) -> Group:
        keep_adapters_in_saves(LowRankGroup)
        cls = LowRankGroup if isinstance(wiring, LowRank) else Group
        return cls(wiring, {name: child.native for name, child in children.items()})

    def hold(self, layer: Layer, name: str, array: NDArray[np.generic], constant: bool) -> None:
        refuse_taken(layer.inner, name, "A torch module")
        tensor = to_tensor(array)
        like = next((each for each in layer.inner.parameters() if not each.is_meta), tensor)
        if constant:
            layer.inner.register_buffer(name, tensor.to(like.device))
        else:
            layer.inner.register_parameter(name, torch.nn.Parameter(tensor.to(like.device)))

    def tie(self, layer: Layer, name: str, source: Layer, source_name: str) -> None:
        setattr(layer.inner, name, getattr(source.inner, source_name))

    def place(self, layer: Layer, device: str) -> None:
        try:
            target = torch.empty(0, device=device.replace("gpu", "cuda")).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise EngineError(
                f'torch has no device "{device}" here ({str(error).splitlines()[0]}). Use "cpu".'
            ) from None
        layer.native.to(target)

    def linear(self, layer: Layer) -> LinearForm | None:
        return linear_form(layer)

    def fused(self, layer: Layer) -> Mapping[str, LinearForm]:
        return projections_of(layer.inner)

    def attach(self, layer: Layer, name: str, adapter: Layer | None) -> None:
        attach(layer.inner, name, None if adapter is None else adapter.native)
        check_under_ddp(layer.inner)

    def rewire(self, layer: Layer, wiring: Wiring) -> None:
        rewire(layer.inner, wiring)

    def is_packed(self, layer: Layer) -> bool:
        return is_packed(layer.inner)

    def cast(self, layer: Layer, dtype: str) -> None:
        layer.native.to(getattr(torch, dtype))

    def widen(self, layer: Layer) -> None:
        widen(layer.inner)

    def bridge(self, layer: Layer, dtype: str, back: bool = True) -> None:
        bridge(layer.inner, dtype, back)
