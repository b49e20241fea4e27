"""The build part of the protocol."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Builder, Layer, LinearForm, Wiring
from unifreeze.backend._refusals import refuse_taken
from unifreeze_mxnet._build._bridges import bridge
from unifreeze_mxnet._build._group import Group
from unifreeze_mxnet._build._layers import make_layer
from unifreeze_mxnet._build._linears import linear_form
from unifreeze_mxnet._family import parameters_in, retrace
from unifreeze_mxnet._tensor import SCALAR


class MxnetBuilder(Builder):
    def leaf(self, spec: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
        return make_layer(spec, arrays)

    def group(self, wiring: Wiring, children: Mapping[str, Layer]) -> Any:
        return Group(wiring, {name: child.native for name, child in children.items()})

    def hold(self, layer: Layer, name: str, array: NDArray[Any], constant: bool) -> None:
        block, data = layer.native, mx.nd.array(np.atleast_1d(array), dtype="float32")
        refuse_taken(block, name, "A Gluon block")
        parameter = block.params.get(name, shape=data.shape, differentiable=not constant)
        parameter._init_impl(data, [mx.cpu()])
        vars(parameter).update({} if array.ndim else {SCALAR: True})
        setattr(block, name, parameter)
        vars(block).setdefault("_shown", {})[name] = name

    def tie(self, layer: Layer, name: str, source: Layer, source_name: str) -> None:
        if name == "num_batches_tracked":  # a number on the host, which cannot be shared
            return
        block, shared = layer.native, source.values()[source_name].native
        attribute = block._shown[name]
        del block.params._params[block._reg_params[attribute].name]
        block.params._params[shared.name] = shared
        block._reg_params[attribute] = vars(block)[attribute] = shared

    def place(self, layer: Layer, device: str) -> None:
        kind, _, number = device.replace("cuda", "gpu").partition(":")
        count = {"cpu": 1, "gpu": mx.context.num_gpus()}.get(kind, 0)
        if not (number or "0").isdigit() or int(number or 0) >= count:
            raise EngineError(f'MXNet has no device "{device}" here. Use "cpu".')
        for parameter in parameters_in(layer.native):
            parameter.reset_ctx(mx.Context(kind, int(number or 0)))

    def linear(self, layer: Layer) -> LinearForm | None:
        return linear_form(layer)

    def rewire(self, layer: Layer, wiring: Wiring) -> None:
        layer.native._wiring = wiring
        retrace(layer.native)
        # Whichever hybridized block holds it would warn that the adapter is not in its graph.
        factor = re.escape(layer.native.lora_A.weight.name)
        warnings.filterwarnings("ignore", rf"Parameter .*\b{factor}\b.* is not used")

    def cast(self, layer: Layer, dtype: str) -> None:
        layer.native.cast(dtype)

    def bridge(self, layer: Layer, dtype: str, back: bool = True) -> None:
        bridge(layer.native, dtype, back)
