"""Gluon's linear layer, as LoRA needs it."""

from mxnet import gluon

from unifreeze.backend import Layer, LinearForm


def linear_form(layer: Layer) -> LinearForm | None:
    block = layer.native
    if not isinstance(block, gluon.nn.Dense):
        return None
    outputs, inputs = block.weight.shape
    return LinearForm(
        "weight",
        inputs,
        outputs,
        flatten_from=1 if block._flatten else -1,
        activation=None if block.act is None else "act",
    )
