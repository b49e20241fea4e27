"""Mean pooling for the heads of BERT's families, in a form that their stock classes can hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze import nn
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules

_GAIN = 256  # of the mean over the first token. In float16, features up to 255 can take it.
# The keys of a config that count the layers, and the values and the output of a layer's attention.
_DEPTHS = "num_hidden_layers", "n_layers"
_VALUES = "attention.self.value.weight", "attention.v_lin.weight"
_OUTPUTS = "attention.output.dense.weight", "attention.out_lin.weight"


class MeanPool(nn.Module):
    """The normalised mean of the tokens under the mask.

    It holds a trace of the first token too, since the residual connection of its export does.
    """

    _shapeless = True

    def __init__(self, width: int) -> None:
        self.mean = nn.Pool("mean")
        self.first = nn.Pool("first")
        self.norm = nn.LayerNorm(width, 1e-12, elementwise_affine=False)

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        mean = self.mean(input, attention_mask=attention_mask)
        return self.norm(mean * _GAIN + self.first(input))


register_modules(MeanPool)


def add_pooling_layer(config: dict[str, Any], arrays: dict[str, NDArray[np.generic]]) -> None:
    """Appends an encoder layer whose first token is what `MeanPool` gives.

    With queries and keys of zero it attends to all real tokens alike, and its MLP adds nothing.
    """
    last = [path for path in arrays if path.endswith(_VALUES)][-1]
    stack, _, rest = last.partition(".layer.")
    depth = int(rest.partition(".")[0]) + 1
    start = f"{stack}.layer.{depth - 1}."
    for path in [path for path in arrays if path.startswith(start)]:
        name = path.removeprefix(start)
        array = np.zeros_like(arrays[path])
        if name in (*_VALUES, *_OUTPUTS):
            np.fill_diagonal(array, _GAIN**0.5)
        elif name.endswith("weight") and array.ndim == 1:  # of a norm
            array.fill(1)
        arrays[f"{stack}.layer.{depth}.{name}"] = array
    config.update({key: depth + 1 for key in _DEPTHS if key in config})
