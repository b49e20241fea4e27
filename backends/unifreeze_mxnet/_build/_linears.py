"""Gluon's linear layer, convolution and embedding, as LoRA needs them."""

from mxnet import gluon

from unifreeze import nn
from unifreeze.backend import Layer, LinearForm
from unifreeze.backend._build import form_like


def linear_form(layer: Layer) -> LinearForm | None:
    block = layer.native
    activation = None if getattr(block, "act", None) is None else "act"
    if type(block) is gluon.nn.Embedding:
        return form_like(nn.Embedding(*block.weight.shape))
    if type(block) is gluon.nn.Conv2D and (given := block._kwargs)["layout"] == "NCHW":
        outputs, inputs = block.weight.shape[:2]
        sizes = (given[name] for name in ("kernel", "stride", "pad", "dilate", "num_group"))
        spec = nn.Conv2d(inputs * given["num_group"], outputs, *sizes)
        return form_like(spec, activation=activation)
    if not isinstance(block, gluon.nn.Dense):
        return None
    outputs, inputs = block.weight.shape
    return LinearForm(
        "weight",
        inputs,
        outputs,
        flatten_from=1 if block._flatten else -1,
        activation=activation,
    )
