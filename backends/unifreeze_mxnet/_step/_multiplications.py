"""How many multiply-adds the products, convolutions and RNNs take."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

from unifreeze_mxnet._graph import Shape

# From the shapes of the inputs, that of the first output, and the attributes.
Formula = Callable[[Sequence[Shape], Shape, Mapping[str, str]], int]


def _product(inputs: Sequence[Shape], output: Shape, attrs: Mapping[str, str]) -> int:
    left = inputs[0]
    transposed = attrs.get("transpose_a") in ("True", "1") and len(left) > 1
    return prod(output) * left[-2 if transposed else -1]


MULTIPLICATIONS: dict[str, Formula] = {
    "FullyConnected": lambda inputs, output, _: prod(output) * inputs[1][1],
    "Convolution": lambda inputs, output, _: prod(output) * prod(inputs[1][1:]),
    "Deconvolution": lambda inputs, output, _: prod(inputs[0]) * prod(inputs[1][1:]),
    "RNN": lambda inputs, output, _: prod(inputs[0][:-1]) * prod(inputs[1]),
    **dict.fromkeys(("dot", "batch_dot", "_linalg_gemm2", "_np_dot", "_npi_matmul"), _product),
}
