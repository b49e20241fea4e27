"""The operations that may be lazy. Any other one runs at once, which ends the frozen prefix.

To add an operation, which must be pure and draw no random number:

1. Pick its rule in `_batch_rules.py`, or write one there.
2. Put its name beside that rule in one table below: `_ELEMENTWISE`, `_VIEWS` if its result may
   share its operand's memory, or else `_COMPUTED`. One name covers `torch.name`,
   `torch.nn.functional.name` and `Tensor.name`. If they take different operands, use `_FUNCTIONAL`.
   An operation that was among `_READERS` leaves that list.
3. If it multiplies matrices, give it a formula in `_WORK_BY_NAME`, so that a `plan` counts it.
4. In `tests/fast/test_operations.py`, which fails until then, add its usual call to `USUAL`, other
   uses to `APART`, and calls that mix examples to `MIXING`. Run them with `-k name`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from inspect import getattr_static
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unifreeze_torch._internals import set_grad_enabled
from unifreeze_torch._prefix import _batch_rules as rules
from unifreeze_torch._widened import widened_linear

Func = Callable[..., object]  # a function or a method of torch


class KnownOp(NamedTuple):
    name: str  # which tells it from every other operation, in every process
    rule: rules.Rule | None  # None if it only reads its operands, and is never lazy
    views: bool = False  # its result may share its first operand's memory
    writes: bool = False  # it overwrites its first operand, as it does too under `inplace=True`


DROPOUTS = (
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
)
# Of these, the operators and the forms that work in place are known too.
_ELEMENTWISE: dict[str, rules.Rule] = {
    """add sub mul div truediv floordiv mod pow and or xor eq ne lt le gt ge subtract multiply
    divide true_divide floor_divide remainder fmod maximum minimum clamp clip clamp_min clamp_max
    masked_fill lerp addcmul addcdiv atan2 logical_and logical_or bitwise_and bitwise_or
    logical_xor bitwise_xor""": rules.pointwise,
    """neg invert abs sqrt rsqrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan
    atan erf sign floor ceil round trunc nan_to_num isnan isinf isfinite logical_not bitwise_not
    sigmoid tanh relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign hardtanh
    hardswish hardsigmoid logsigmoid threshold clone""": rules.unary,
}
_COMPUTED: dict[str, rules.Rule] = {
    "to float double half bfloat16 long int bool byte cpu cuda contiguous type": rules.unary,
    "sum mean prod amax amin var std any all argmax argmin logsumexp": rules.reduction,
    "norm": rules.norm,
    "max min": rules.extreme,
    "softmax log_softmax cumsum cumprod glu": rules.across,
    "index_select": rules.index_select,
    "normalize": rules.normalize,
    "argsort": rules.argsort,
    "roll": rules.roll,
    "repeat_interleave": rules.repeat_interleave,
    "flip": rules.flip,
    "gather": rules.gather,
    "repeat": rules.repeat,
    "cat concat concatenate": rules.concatenation,
    "stack": rules.stack,
    "matmul __matmul__": rules.matmul,
    "mm bmm": rules.mm,
    "addmm": rules.addmm,
    "baddbmm": rules.baddbmm,
    "scaled_dot_product_attention": rules.attention,
    "multi_head_attention_forward": rules.multi_head_attention,
    "lstm gru rnn_tanh rnn_relu": rules.recurrent,
    "linear": rules.linear,
    "max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d": rules.last(1),
    "tril triu max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d": rules.last(2),
    "max_pool3d avg_pool3d adaptive_avg_pool3d pixel_shuffle pixel_unshuffle": rules.last(3),
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": rules.convolution,
    "interpolate local_response_norm": rules.first,
    "prelu": rules.prelu,
    "group_norm": rules.group_norm,
    "layer_norm": rules.layer_norm,
    "rms_norm": rules.rms_norm,
    "pad": rules.pad,
    "one_hot": rules.one_hot,
}
_VIEWS: dict[str, rules.Rule] = {
    "__getitem__": rules.index,
    "detach": rules.unary,
    "permute": rules.permute,
    "transpose swapdims t": rules.transpose,
    "swapaxes": rules.swapaxes,
    "movedim moveaxis": rules.movedim,
    "unsqueeze": rules.unsqueeze,
    "expand broadcast_to": rules.expand,
    "chunk split": rules.split,
    "narrow": rules.across,
    "select": rules.reduction,
    "unbind": rules.unbind,
}
# torch's functions of these names take other operands than the functional ones.
_FUNCTIONAL: dict[str, rules.Rule] = {
    "batch_norm": rules.batch_norm,
    "instance_norm": rules.instance_norm,
    "embedding": rules.embedding,
    "unfold": rules.last(3),
}
# These are never lazy. They only read, so their operands may stay lazy for other operations.
_READERS = """item tolist __bool__ __nonzero__ __float__ __int__ __index__ __repr__ __format__ equal
    allclose isin nonzero unique sort topk median cosine_similarity cdist cross_entropy
    nll_loss mse_loss l1_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits"""
_RANDOM = re.compile(r"rand|bernoulli|normal_?$|uniform|multinomial|poisson|gumbel|rrelu|dropout")


def _spellings(name: str) -> Iterator[tuple[Func, str]]:
    """Each function and method of this name, with its full name."""
    owners: list[Any] = [Tensor, Tensor.__base__]
    if not name.startswith("__"):  # a module has such methods too, and they are its own
        owners = [torch, functional, *owners]
    for owner in owners:
        func = getattr(owner, name, None)
        if callable(func) and func is not getattr(object, name, None):
            yield func, f"{owner.__name__}.{name}"


def _each(by_names: dict[str, rules.Rule]) -> list[tuple[str, rules.Rule]]:
    return [(name, rule) for names, rule in by_names.items() for name in names.split()]


def _table() -> dict[Func, KnownOp]:
    table: dict[Func, KnownOp] = {}

    def add(name: str, rule: rules.Rule | None, views: bool = False, writes: bool = False) -> None:
        for func, full_name in _spellings(name):
            table.setdefault(func, KnownOp(full_name, rule, views, writes))

    for name, rule in _each(_ELEMENTWISE):
        add(name, rule)
        add(f"__{name}__", rule)
        add(f"__r{name}__", rule)
        add(f"{name}_", rule, writes=True)
        add(f"__i{name}__", rule, writes=True)
    for name, rule in _each(_COMPUTED):
        add(name, rule)
    for name, rule in _each(_VIEWS):
        add(name, rule, views=True)
    for name in DROPOUTS.split():
        add(name, rules.unary, views=True)  # one that is off gives its operand, or a view of it
        add(f"{name}_", rules.unary, writes=True)
    # This one can only give its first argument itself, which a call sees. So its operand may stay
    # lazy for other frozen layers, as beside an adapter with dropout.
    table[functional.dropout] = table[functional.dropout]._replace(views=False)
    for name in ("view", "reshape", "flatten", "unflatten", "squeeze"):
        add(name, rules.reshaping(getattr(Tensor, name)), views=True)
    for name in _READERS.split():
        add(name, None)
    for name, rule in _each(_FUNCTIONAL):
        full_name = f"{functional.__name__}.{name}"
        table[getattr(functional, name)] = KnownOp(full_name, rule)
    table[torch.where] = KnownOp("torch.where", rules.where)
    table[Tensor.where] = KnownOp("Tensor.where", rules.where_method)
    table[torch.einsum] = KnownOp("torch.einsum", rules.einsum, views=True)
    table[widened_linear] = KnownOp("widened_linear", rules.linear)
    table[getattr_static(Tensor, "T").__get__] = KnownOp("Tensor.T", rules.reverse, views=True)
    table[getattr_static(Tensor, "mT").__get__] = KnownOp("Tensor.mT", rules.transpose, views=True)
    table[getattr_static(Tensor, "data").__get__] = KnownOp("Tensor.data", None, views=True)
    return table


KNOWN = _table()

# These read no element of any tensor.
_METHODS = """size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex
    element_size get_device __len__ __hash__"""
_ATTRIBUTES = """shape ndim dtype device layout requires_grad grad_fn grad is_leaf is_cpu is_cuda
    is_meta is_mps is_xpu is_nested is_sparse is_quantized is_mkldnn itemsize nbytes"""
METADATA = frozenset(
    [getattr(Tensor, name) for name in _METHODS.split()]
    + [getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()]
    + [torch.numel, torch.is_floating_point, torch.is_complex, set_grad_enabled]
)
# These read no element of their first operand.
MAKERS = frozenset(
    [getattr(Tensor, f"new_{what}") for what in ("empty", "zeros", "ones", "full", "tensor")]
    + [getattr(torch, f"{w}_like") for w in ("empty", "zeros", "ones", "full", "rand", "randn")]
)
# The linear maps, each with the place of its input among the arguments. The weight comes next.
LINEAR_MAPS: dict[object, int] = {
    **dict.fromkeys((functional.linear, widened_linear), 0),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), 0),
    **dict.fromkeys((torch.addmm, Tensor.addmm), 1),
}
# These make each row of a new tensor from the same row of their operands, and from vectors.
BY_ROW = frozenset(
    func
    for name in [*" ".join(_ELEMENTWISE).split(), "layer_norm", "rms_norm"]
    for spelling in (name, f"__{name}__", f"__r{name}__")
    for func, _ in _spellings(spelling)
    if func in KNOWN
) | {functional.dropout}
# These read no element of their second operand. Each gives the same call without that operand.
LIKE: dict[Func, Callable[[Tensor], tuple[Func, *tuple[object, ...]]]] = {
    Tensor.view_as: lambda other: (Tensor.view, other.shape),
    Tensor.reshape_as: lambda other: (Tensor.reshape, other.shape),
    Tensor.expand_as: lambda other: (Tensor.expand, other.shape),
    Tensor.type_as: lambda other: (Tensor.to, other.device, other.dtype),
    Tensor.to: lambda other: (Tensor.to, other.device, other.dtype),
}


def spelled_out(func: Func, args: tuple[object, ...]) -> tuple[Func, tuple[object, ...]]:
    """The same call, without an operand that only stands for its shape or type."""
    if len(args) > 1 and isinstance(args[1], Tensor):
        func, *words = LIKE[func](args[1])
        return func, (args[0], *words, *args[2:])
    return func, args


@lru_cache(1024)
def name_of(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


@lru_cache(1024)
def draws(func: Func) -> bool:
    return bool(_RANDOM.search(name_of(func)))


# Roughly how many multiplications an operation takes, for the shares that a `plan` gives.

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


_WORK_BY_NAME: dict[str, Formula] = {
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
    for names, formula in _WORK_BY_NAME.items()
    if known.name.rpartition(".")[2].strip("_") in names.split()
}
