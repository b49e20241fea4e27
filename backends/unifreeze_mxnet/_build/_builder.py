"""The build part of the protocol."""

import re
import warnings
from collections.abc import Mapping

import mxnet as mx
import numpy as np
from mxnet import gluon
from numpy.typing import NDArray

from unifreeze import EngineError, nn
from unifreeze.backend import Builder, Layer, LinearForm, LowRank, Wiring
from unifreeze.backend._build import form_like
from unifreeze.backend._refusals import refuse_taken
from unifreeze_mxnet._build._bridges import bridge
from unifreeze_mxnet._build._group import Group
from unifreeze_mxnet._build._layers import make_layer
from unifreeze_mxnet._family import parameters_in, retrace
from unifreeze_mxnet._tensor import SCALAR


class MxnetBuilder(Builder):
    def leaf(self, spec: nn.Spec, arrays: Mapping[str, NDArray[np.generic]]) -> gluon.HybridBlock:
        return make_layer(spec, arrays)

    def group(self, wiring: Wiring, children: Mapping[str, Layer]) -> Group:
        return Group(wiring, {name: child.native for name, child in children.items()})

    def hold(self, layer: Layer, name: str, array: NDArray[np.generic], constant: bool) -> None:
        block = layer.native
        data = mx.nd.array(np.atleast_1d(array), dtype="float32")
        refuse_taken(block, name, "A Gluon block")
        like = next((p for p in parameters_in(block) if p._data is not None), None)
        parameter = block.params.get(name, shape=data.shape, differentiable=not constant)
        parameter._init_impl(data, [mx.cpu()] if like is None else like.list_ctx())
        if not array.ndim:
            vars(parameter)[SCALAR] = True
        setattr(block, name, parameter)
        vars(block).setdefault("_shown", {})[name] = name

    def tie(self, layer: Layer, name: str, source: Layer, source_name: str) -> None:
        if name == "num_batches_tracked":  # a number on the host, which cannot be shared
            return
        block = layer.native
        shared = source.values()[source_name].native
        attribute = block._shown[name]
        del block.params._params[block._reg_params[attribute].name]
        block.params._params[shared.name] = shared
        block._reg_params[attribute] = vars(block)[attribute] = shared

    def place(self, layer: Layer, device: str) -> None:
        kind, _, number = device.replace("cuda", "gpu").partition(":")
        count = {"cpu": 1, "gpu": mx.context.num_gpus()}.get(kind, 0)
        number = number or "0"
        if not number.isdigit() or int(number) >= count:
            raise EngineError(f'MXNet has no device "{device}" here. Use "cpu".')
        for parameter in parameters_in(layer.native):
            parameter.reset_ctx(mx.Context(kind, int(number)))

    def linear(self, layer: Layer) -> LinearForm | None:
        block = layer.native
        activation = None if getattr(block, "act", None) is None else "act"
        if type(block) is gluon.nn.Embedding:
            return form_like(nn.Embedding(*block.weight.shape))
        if type(block) is gluon.nn.Conv2D and block._kwargs["layout"] == "NCHW":
            given = block._kwargs
            outputs, inputs = block.weight.shape[:2]
            sizes = (given[name] for name in ("kernel", "stride", "pad", "dilate", "num_group"))
            spec = nn.Conv2d(inputs * given["num_group"], outputs, *sizes)
            return form_like(spec, activation=activation)
        if not isinstance(block, gluon.nn.Dense):
            return None
        outputs, inputs = block.weight.shape
        start = 1 if block._flatten else -1
        return LinearForm("weight", inputs, outputs, flatten_from=start, activation=activation)

    def rewire(self, layer: Layer, wiring: Wiring) -> None:
        layer.native._wiring = wiring
        retrace(layer.native)
        if not isinstance(wiring, LowRank):
            return
        # Whichever hybridized block holds it would warn that the adapter is not in its graph.
        factor = re.escape(layer.native.lora_A.weight.name)
        warnings.filterwarnings("ignore", rf"Parameter .*\b{factor}\b.* is not used")

    def cast(self, layer: Layer, dtype: str) -> None:
        layer.native.cast(dtype)

    def bridge(self, layer: Layer, dtype: str, back: bool = True) -> None:
        bridge(layer.native, dtype, back)
