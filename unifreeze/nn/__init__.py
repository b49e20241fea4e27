"""Engine-free layer specs, with PyTorch's names and arguments. `uf.build` makes them real."""

from unifreeze.nn._containers import Pool, Residual, Sequential
from unifreeze.nn._module import Module
from unifreeze.nn._plain import (
    GELU,
    AdaptiveAvgPool2d,
    Dropout,
    Flatten,
    Identity,
    MaxPool2d,
    ReLU,
    Sigmoid,
    SiLU,
    Tanh,
)
from unifreeze.nn._spec import Leaf as _Leaf
from unifreeze.nn._spec import Spec
from unifreeze.nn._spec import register as _register
from unifreeze.nn._weight import Weight
from unifreeze.nn._weighted import (
    BatchNorm1d,
    BatchNorm2d,
    Conv2d,
    Embedding,
    LayerNorm,
    Linear,
    RMSNorm,
)

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "Pool",
    "RMSNorm",
    "ReLU",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Spec",
    "Tanh",
    "Weight",
]

for _name in __all__:
    if issubclass(globals()[_name], _Leaf):
        _register(_name, globals()[_name])
