"""The build part of the protocol."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Builder, Layer, LinearForm, LowRank, Wiring
from unifreeze_torch._build._group import Group
from unifreeze_torch._build._layers import make_layer
from unifreeze_torch._build._linears import LowRankGroup, linear_form


class TorchBuilder(Builder):
    def leaf(self, spec: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
        return make_layer(spec, arrays)

    def group(self, wiring: Wiring, children: Mapping[str, Layer]) -> Any:
        cls = LowRankGroup if isinstance(wiring, LowRank) else Group
        return cls(wiring, {name: child.native for name, child in children.items()})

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
