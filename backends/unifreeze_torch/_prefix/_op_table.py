"""The operations that are known to be pure. Any other one runs at once, on real tensors."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unifreeze_torch._internals import set_grad_enabled
from unifreeze_torch._prefix import _batch_rules as _axes
from unifreeze_torch._widened import widened_linear


class Known(NamedTuple):
    name: str  # which tells it from every other operation, in every process
    rule: _axes.Rule | None  # None if it only reads its operands, and is never deferred
    views: bool  # its result may share its first operand's memory
    writes: bool  # it overwrites its first operand, as it does too under `inplace=True`


DROPOUTS = (
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
)
# Of these, the operators and the forms that work in place are known too.
_ELEMENTWISE: dict[str, _axes.Rule] = {
    """add sub mul div truediv floordiv mod pow and or xor eq ne lt le gt ge subtract multiply
    divide true_divide floor_divide remainder fmod maximum minimum clamp clip clamp_min clamp_max
    masked_fill lerp addcmul addcdiv atan2 logical_and logical_or bitwise_and bitwise_or
    logical_xor bitwise_xor""": _axes.pointwise,
    """neg invert abs sqrt rsqrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan
    atan erf sign floor ceil round trunc nan_to_num isnan isinf isfinite logical_not bitwise_not
    sigmoid tanh relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign hardtanh
    hardswish hardsigmoid logsigmoid threshold clone""": _axes.unary,
}
_COMPUTED: dict[str, _axes.Rule] = {
    "to float double half bfloat16 long int bool byte cpu cuda contiguous type": _axes.unary,
    "sum mean prod amax amin var std any all argmax argmin logsumexp": _axes.reduction,
    "norm": _axes.norm,
    "max min": _axes.extreme,
    "softmax log_softmax cumsum cumprod glu": _axes.across,
    "index_select": _axes.index_select,
    "normalize": _axes.normalize,
    "roll": _axes.roll,
    "repeat_interleave": _axes.repeat_interleave,
    "flip": _axes.flip,
    "gather": _axes.gather,
    "repeat": _axes.repeat,
    "cat concat concatenate": _axes.concatenation,
    "stack": _axes.stack,
    "matmul __matmul__": _axes.matmul,
    "mm bmm": _axes.mm,
    "addmm": _axes.addmm,
    "baddbmm": _axes.baddbmm,
    "scaled_dot_product_attention": _axes.attention,
    "multi_head_attention_forward": _axes.multi_head_attention,
    "lstm gru rnn_tanh rnn_relu": _axes.recurrent,
    "linear": _axes.linear,
    "max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d": _axes.last(1),
    "tril triu max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d": _axes.last(2),
    "max_pool3d avg_pool3d adaptive_avg_pool3d pixel_shuffle pixel_unshuffle": _axes.last(3),
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": _axes.convolution,
    "interpolate local_response_norm": _axes.first,
    "prelu": _axes.prelu,
    "group_norm": _axes.group_norm,
    "layer_norm": _axes.layer_norm,
    "rms_norm": _axes.rms_norm,
    "pad": _axes.pad,
    "one_hot": _axes.one_hot,
}
_VIEWS: dict[str, _axes.Rule] = {
    "__getitem__": _axes.index,
    "detach": _axes.unary,
    "permute": _axes.permute,
    "transpose swapdims t": _axes.transpose,
    "swapaxes": _axes.swapaxes,
    "movedim moveaxis": _axes.movedim,
    "unsqueeze": _axes.unsqueeze,
    "expand broadcast_to": _axes.expand,
    "chunk split": _axes.split,
    "narrow": _axes.across,
    "select": _axes.reduction,
    "unbind": _axes.unbind,
}
# torch's functions of these names take other operands than the functional ones.
_FUNCTIONAL: dict[str, _axes.Rule] = {
    "batch_norm": _axes.batch_norm,
    "instance_norm": _axes.instance_norm,
    "embedding": _axes.embedding,
    "unfold": _axes.last(3),
}
_READERS = """item tolist __bool__ __nonzero__ __float__ __int__ __index__ __repr__ __format__ equal
    allclose isin nonzero unique sort argsort topk median cosine_similarity cdist cross_entropy
    nll_loss mse_loss l1_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits"""
_RANDOM = re.compile(r"rand|bernoulli|normal_?$|uniform|multinomial|poisson|gumbel|rrelu|dropout")


def _spellings(name: str) -> Iterator[tuple[Any, str]]:
    """Each function and method of this name, with its full name."""
    owners = [Tensor, Tensor.__base__]
    if not name.startswith("__"):  # a module has such methods too, and they are its own
        owners = [torch, functional, *owners]
    for owner in owners:
        func = getattr(owner, name, None)
        if callable(func) and func is not getattr(object, name, None):
            yield func, f"{owner.__name__}.{name}"


def _each(rules: dict[str, _axes.Rule]) -> list[tuple[str, _axes.Rule]]:
    return [(name, rule) for names, rule in rules.items() for name in names.split()]


def _table() -> dict[Any, Known]:
    table: dict[Any, Known] = {}

    def add(name: str, rule: _axes.Rule | None, views: bool = False, writes: bool = False) -> None:
        for func, full_name in _spellings(name):
            table.setdefault(func, Known(full_name, rule, views, writes))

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
        add(name, _axes.unary, views=True)  # one that is off gives its operand, or a view of it
        add(f"{name}_", _axes.unary, writes=True)
    # This one can only give its first argument itself, which a call sees. So its operand may stay
    # deferred for other frozen layers, as beside an adapter with dropout.
    table[functional.dropout] = table[functional.dropout]._replace(views=False)
    for name in ("view", "reshape", "flatten", "unflatten", "squeeze"):
        add(name, _axes.reshaping(getattr(Tensor, name)), views=True)
    for name in _READERS.split():
        add(name, None)
    for name, rule in _each(_FUNCTIONAL):
        full_name = f"{functional.__name__}.{name}"
        table[getattr(functional, name)] = Known(full_name, rule, False, False)
    table[torch.where] = Known("torch.where", _axes.where, False, False)
    table[Tensor.where] = Known("Tensor.where", _axes.where_method, False, False)
    table[torch.einsum] = Known("torch.einsum", _axes.einsum, True, False)
    table[widened_linear] = Known("widened_linear", _axes.linear, False, False)
    table[Tensor.T.__get__] = Known("Tensor.T", _axes.reverse, True, False)
    table[Tensor.mT.__get__] = Known("Tensor.mT", _axes.transpose, True, False)
    table[Tensor.data.__get__] = Known("Tensor.data", None, True, False)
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
# And these none of their second.
LIKE: dict[Any, Callable[[Any], Any]] = {
    Tensor.view_as: lambda other: (Tensor.view, other.shape),
    Tensor.reshape_as: lambda other: (Tensor.reshape, other.shape),
    Tensor.expand_as: lambda other: (Tensor.expand, other.shape),
    Tensor.type_as: lambda other: (Tensor.to, other.device, other.dtype),
    Tensor.to: lambda other: (Tensor.to, other.device, other.dtype),
}


def spelled_out(func: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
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
def draws(func: Any) -> bool:
    return bool(_RANDOM.search(name_of(func)))
