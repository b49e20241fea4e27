"""Engine-free layer specs, with PyTorch's names and arguments. `uf.build` makes them real."""

from unifreeze.nn._containers import Pool as Pool
from unifreeze.nn._containers import Residual as Residual
from unifreeze.nn._containers import Sequential as Sequential
from unifreeze.nn._module import Module as Module
from unifreeze.nn._plain import GELU as GELU
from unifreeze.nn._plain import AdaptiveAvgPool2d as AdaptiveAvgPool2d
from unifreeze.nn._plain import Dropout as Dropout
from unifreeze.nn._plain import Flatten as Flatten
from unifreeze.nn._plain import Identity as Identity
from unifreeze.nn._plain import MaxPool2d as MaxPool2d
from unifreeze.nn._plain import ReLU as ReLU
from unifreeze.nn._plain import Sigmoid as Sigmoid
from unifreeze.nn._plain import SiLU as SiLU
from unifreeze.nn._plain import Tanh as Tanh
from unifreeze.nn._spec import Leaf as _Leaf
from unifreeze.nn._spec import Spec as Spec
from unifreeze.nn._spec import register as _register
from unifreeze.nn._weight import Weight as Weight
from unifreeze.nn._weighted import BatchNorm1d as BatchNorm1d
from unifreeze.nn._weighted import BatchNorm2d as BatchNorm2d
from unifreeze.nn._weighted import Conv1d as Conv1d
from unifreeze.nn._weighted import Conv2d as Conv2d
from unifreeze.nn._weighted import Embedding as Embedding
from unifreeze.nn._weighted import GroupNorm as GroupNorm
from unifreeze.nn._weighted import LayerNorm as LayerNorm
from unifreeze.nn._weighted import Linear as Linear
from unifreeze.nn._weighted import RMSNorm as RMSNorm

for _name, _spec_class in list(globals().items()):
    if _name[0].isupper() and issubclass(_spec_class, _Leaf):
        _register(_name, _spec_class)
