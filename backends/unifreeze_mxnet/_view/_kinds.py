"""The kind of each Gluon layer, and of each operator in a symbol."""

from collections.abc import Mapping
from functools import cache

from mxnet.gluon import nn
from mxnet.gluon.nn.basic_layers import _BatchNorm
from mxnet.gluon.nn.conv_layers import _Conv

_BY_CLASS = {
    "linear": (nn.Dense,),
    "conv": (_Conv,),
    "norm": (_BatchNorm, nn.LayerNorm, nn.InstanceNorm, nn.GroupNorm),
    "embedding": (nn.Embedding,),
}
BATCH_NORMS = ("BatchNorm", "_contrib_BatchNormWithReLU", "_contrib_SyncBatchNorm")
_NORM_SLOTS = ("gamma", "beta", "running_mean", "running_var")
# Each operator's kind, and the names of its inputs after the data.
OPERATORS: dict[str, tuple[str, tuple[str, ...]]] = {
    "FullyConnected": ("linear", ("weight", "bias")),
    "Convolution": ("conv", ("weight", "bias")),
    "Deconvolution": ("conv", ("weight", "bias")),
    "Embedding": ("embedding", ("weight",)),
    **dict.fromkeys(
        (*BATCH_NORMS, "LayerNorm", "InstanceNorm", "GroupNorm"), ("norm", _NORM_SLOTS)
    ),
}


@cache
def kind_of(cls: type) -> str | None:
    return next((kind for kind, classes in _BY_CLASS.items() if issubclass(cls, classes)), None)


def units_of(operator: str, options: Mapping[str, object]) -> Mapping[str, int] | None:
    """The axes of an operator's weight that hold its input and output units."""
    last = str(options.get("layout")).endswith("C")
    units = {
        "FullyConnected": {"out": 0, "in": 1},
        "Convolution": {"out": 0, "in": -1 if last else 1},
        "Deconvolution": {"in": 0, "out": -1 if last else 1},
    }.get(operator)
    if units and int(str(options.get("num_group", 1))) > 1:
        # The other axis counts within a group, so a row of it belongs to several units.
        return {side: axis for side, axis in units.items() if axis == 0}
    return units
