"""Roughly how many multiplications an operation takes, for the shares that a `plan` gives."""

from collections.abc import Callable, Sequence
from math import prod

from unifreeze_torch._prefix._op_table import KNOWN

Shape = Sequence[int]
Formula = Callable[[Sequence[Shape], Shape], int]  # of its operands' shapes and its first result's


def _product(operands: Sequence[Shape], result: Shape) -> int:
    return prod(result) * prod(operands[0][-1:])


def _added_product(operands: Sequence[Shape], result: Shape) -> int:
    return _product(operands[1:], result)


def _convolution(operands: Sequence[Shape], result: Shape) -> int:
    return prod(result) * prod(operands[1][1:])


def _transposed_convolution(operands: Sequence[Shape], result: Shape) -> int:
    return _convolution(operands, operands[0])


def _attention(operands: Sequence[Shape], result: Shape) -> int:
    return 2 * prod(result) * operands[1][-2]


def each_matrix_once(operands: Sequence[Shape], result: Shape) -> int:
    """For a whole layer, which applies each of its matrices at every position of its input."""
    return prod(operands[0][:-1]) * sum(prod(shape) for shape in operands[1:] if len(shape) == 2)


_BY_NAME: dict[str, Formula] = {
    "linear widened_linear matmul mm bmm einsum": _product,
    "addmm baddbmm": _added_product,
    "conv1d conv2d conv3d": _convolution,
    "conv_transpose1d conv_transpose2d conv_transpose3d": _transposed_convolution,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward lstm gru rnn_tanh rnn_relu": each_matrix_once,
}
WORK: dict[object, Formula] = {
    func: formula
    for func, known in KNOWN.items()
    for names, formula in _BY_NAME.items()
    if known.name.rpartition(".")[2].strip("_") in names.split()
}
