"""The operations that are known to be pure. Any other one runs at once, on real tensors."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unifreeze_torch._internals import set_grad_enabled
from unifreeze_torch._prefix import _axes
from unifreeze_torch._widened import widened_linear


class Known(NamedTuple):
    name: str  # which tells it from every other operation, in every process
    rule: Callable[..., Any] | None  # None if it only reads its operands, and is never deferred
    views: bool  # its result may share its first operand's memory
    writes: bool  # it overwrites its first operand, as it does too under `inplace=True`


_ARITHMETIC = """add sub mul div truediv floordiv mod pow and or xor neg invert abs
    eq ne lt le gt ge subtract multiply divide true_divide floor_divide remainder fmod
    maximum minimum clamp clip
    clamp_min clamp_max where masked_fill lerp addcmul addcdiv sqrt rsqrt square reciprocal exp exp2
    expm1 log log2 log10 log1p sin cos tan atan atan2 erf sign floor ceil round trunc nan_to_num
    isnan isinf isfinite logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not
    sigmoid tanh relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign hardtanh
    hardswish hardsigmoid logsigmoid threshold clone"""
_CASTS = "to float double half bfloat16 long int bool byte cpu cuda contiguous type"
DROPOUTS = (
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
)
_COMPUTED = {
    f"{_ARITHMETIC} {_CASTS} {DROPOUTS}": _axes.pointwise,
    "sum mean prod amax amin var std any all argmax argmin logsumexp": _axes.reduction(),
    "norm": _axes.reduction(1),
    "max min": _axes.extreme,
    "softmax log_softmax cumsum cumprod index_select": _axes.across(0),
    "glu": _axes.across(0, -1),
    "normalize": _axes.across(1, 1),
    "roll": _axes.by_numbers(_axes.across(1, name="dims")),
    "repeat_interleave": _axes.by_numbers(_axes.across(1)),
    "flip": _axes.flip,
    "gather": _axes.gather,
    "repeat": _axes.repeat,
    "cat concat concatenate": _axes.concatenation,
    "stack": _axes.stack,
    "matmul mm bmm": _axes.matmul,
    "addmm baddbmm": _axes.added_matmul,
    "scaled_dot_product_attention": _axes.attention,
    "multi_head_attention_forward": _axes.multi_head_attention,
    "lstm gru rnn_tanh rnn_relu": _axes.recurrent,
    "linear max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d": _axes.last(1),
    "tril triu max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d": _axes.last(2),
    "max_pool3d avg_pool3d adaptive_avg_pool3d pixel_shuffle pixel_unshuffle": _axes.last(3),
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": _axes.convolution,
    "group_norm prelu interpolate local_response_norm": _axes.first,
    "layer_norm rms_norm": _axes.layer_norm,
    "pad": _axes.pad,
    "one_hot": _axes.one_hot,
    "bool item tolist len repr format float int index equal allclose isin nonzero unique sort "
    "argsort topk median cosine_similarity cdist cross_entropy nll_loss mse_loss l1_loss kl_div "
    "binary_cross_entropy binary_cross_entropy_with_logits": None,
}
_VIEWS = {
    "getitem": _axes.index,
    "detach": _axes.pointwise,
    "permute": _axes.permute,
    "transpose swapaxes swapdims t": _axes.transpose,
    "movedim moveaxis": _axes.movedim,
    "unsqueeze": _axes.unsqueeze,
    "expand broadcast_to": _axes.expand,
    "chunk split": _axes.by_numbers(_axes.across(1, 0)),
    "narrow": _axes.by_numbers(_axes.across(0)),
    "select unbind": _axes.by_numbers(_axes.reduction(0, 0)),
}
# torch's functions of these names take other operands than the functional ones.
_FUNCTIONAL = {
    "batch_norm": _axes.batch_norm,
    "instance_norm": _axes.instance_norm,
    "embedding": _axes.embedding,
    "unfold": _axes.last(3),
}
_RANDOM = re.compile(r"rand|bernoulli|normal_?$|uniform|multinomial|poisson|gumbel|rrelu|dropout")


def _table() -> dict[Any, Known]:
    table: dict[Any, Known] = {}

    def add(owner: Any, name: str, rule: Any, views: bool = False, writes: bool = False) -> None:
        if (func := getattr(owner, name, None)) is not None and callable(func):
            table.setdefault(func, Known(f"{owner.__name__}.{name}", rule, views, writes))

    for views, rules in ((False, _COMPUTED), (True, _VIEWS)):
        for names, rule in rules.items():
            for name in names.split():
                for owner in (torch, functional, Tensor, torch._C.TensorBase):
                    add(owner, name, rule, views)
                    if rule is _axes.pointwise and not views:
                        add(owner, f"{name}_", rule, writes=True)
                    if name in _ARITHMETIC.split():
                        add(owner, f"__r{name}__", rule)
                        add(owner, f"__i{name}__", rule, writes=True)
                    if name not in _CASTS.split() or rule is None:
                        add(owner, f"__{name}__", rule, views)
    for name in ("view", "reshape", "flatten", "unflatten", "squeeze"):
        for owner in (torch, Tensor):
            add(owner, name, _axes.reshaping(getattr(Tensor, name)), views=True)
    for name, rule in _FUNCTIONAL.items():
        add(functional, name, rule)
    add(torch, "einsum", _axes.einsum, views=True)
    table[widened_linear] = Known("widened_linear", _axes.last(1), False, False)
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
