"""How an operation carries the batch's axis from its operands to its result.

The cache stores a result example by example, so an operation may be lazy only if its rule shows
that it keeps examples apart. `_op_table.py` gives each operation its rule, and lists the steps for
adding one. Most take a rule that is here: `unary`, `pointwise`, `across`, `reduction` or `last`.

A new rule has the signature of its operation, with torch's names for the parameters, and gets
`Operand`s in place of tensors. It calls `along` on those that it takes example by example, and
gives the result's axis. It must `require` that the result for one example cannot depend on another
example, on its place in the batch, or on the batch's size. See `pad` for a short one.

A rule's annotations count: `apply_rule` lets a tensor in only where they say `Operand`. A keyword
that is neither a parameter of the rule nor in `_SETTINGS` makes the operation run at once.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import TypeAlias, get_args

import torch

from unifreeze.backend import leaves_in

# torch takes NumPy's names for these keywords too.
_ALIASES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}
# Keywords that choose no axis in any operation, so that a rule need not name them.
_SETTINGS = """_stacklevel align_corners alpha antialias approximate average_attn_weights beta
    ceil_mode chunks copy correction count_include_pad cudnn_enable cudnn_enabled decimals device
    diagonal dilation divisor_override downscale_factor dropout_p dtype eps groups index inplace
    is_causal k keepdim kernel_size length max_val memory_format min_val mode momentum nan
    need_weights negative_slope neginf non_blocking norm_type out output_padding output_size p
    padding padding_idx posinf recompute_scale_factor return_indices rounding_mode scale
    scale_factor scale_grad_by_freq sparse sparse_grad split_size start stride threshold train
    training unbiased upscale_factor use_separate_proj_weight value"""


class Mixes(Exception):
    """The operation does not keep examples apart, or not in a way that is known here."""


class Operand:
    """What a rule sees of a tensor. `axis` is where its examples lie, if that is known already."""

    def __init__(self, shape: Sequence[int], axis: int | None, batch: int, lazy: bool) -> None:
        self.shape = tuple(shape)
        self.ndim = len(shape)
        self.axis = axis
        self.batch = batch
        self.lazy = lazy
        self.taken: int | None = None  # the axis on which the rule takes its examples

    def along(self, axis: int | None = None) -> int:
        """Marks it as taken by example on this axis, by default its own, and gives that axis."""
        if axis is None:
            axis = self.axis
        if axis is None or self.shape[axis] % self.batch:
            raise Mixes
        self.taken = axis
        return axis

    def dims(self, dim: object, ndim: int | None = None) -> list[int]:
        """The axes that an argument names, counted from the front."""
        given = leaves_in(dim)
        require(bool(given) and all(type(each) is int for each in given))
        return [each % (ndim or self.ndim) for each in given]


@dataclass(frozen=True)
class Respelled:
    """The same operation in words that do not name the batch's size."""

    axis: int
    func: Callable[..., object]
    args: tuple[object, ...]


Dims: TypeAlias = int | Sequence[int] | None
Value: TypeAlias = Operand | float | None
AxisByRank: TypeAlias = Callable[[int], int]
# The result's axis, a function from its rank to that, or one axis for each result.
Found: TypeAlias = int | AxisByRank | tuple[int, ...] | Respelled
Rule: TypeAlias = Callable[..., Found]


def apply_rule(rule: Rule, args: Sequence[object], kwargs: Mapping[str, object]) -> Found:
    """Gives what a rule finds for a call, or raises `Mixes` if the call could mislead it.

    What it finds is remembered by the operands' shapes. So a tensor is refused wherever torch may
    read it as a number, which could decide a shape or an axis. So is any unknown keyword.
    """
    signature = _signature(rule)
    keywords = {}
    for keyword, value in kwargs.items():
        name = _ALIASES.get(keyword, keyword)
        if name in signature.parameters or name not in _SETTINGS.split():
            keywords[name] = value
        else:
            require(not _holds_operand(value))
    if not args:
        # The first tensor of a call is taken for the one that it may view or overwrite.
        require(next(iter(keywords), None) == next(iter(signature.parameters)))
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError:
        raise Mixes from None
    for name, value in bound.arguments.items():
        if not _admits_operand(signature.parameters[name].annotation):
            require(not _holds_operand(value))
    return rule(*args, **keywords)


@cache
def _signature(rule: Rule) -> inspect.Signature:
    return inspect.signature(rule)


def _admits_operand(annotation: object) -> bool:
    return annotation is Operand or any(map(_admits_operand, get_args(annotation)))


def _holds_operand(argument: object) -> bool:
    for leaf in leaves_in(argument):
        if isinstance(leaf, Operand):
            return True
        if isinstance(leaf, slice) and _holds_operand((leaf.start, leaf.stop, leaf.step)):
            return True
    return False


def require(holds: bool) -> None:
    if not holds:
        raise Mixes


def _lead(operands: Sequence[Operand]) -> Operand:
    """The operand whose axis of examples the others must follow."""
    known = [each for each in operands if each.axis is not None]
    require(bool(known))
    return max(known, key=lambda each: each.lazy)


def _broadcast(values: Sequence[Value], inner: int = 0) -> int:
    """The axis after broadcasting. The last `inner` axes are the operation's own."""
    operands = [each for each in values if isinstance(each, Operand)]
    lead = _lead(operands)
    behind = lead.ndim - lead.along()
    require(behind > inner)
    for each in operands:
        axis = each.ndim - behind
        if axis >= 0 and (each.shape[axis] != 1 or each.axis == axis):
            require(each.shape[each.along(axis)] == lead.shape[-behind])
    return max(each.ndim for each in operands) - behind


# Element by element


def unary(input: Operand, *settings: object) -> int:
    return input.along()


def pointwise(
    input: Value,
    *others: Value,
    other: Value = None,
    exponent: Value = None,
    min: Value = None,
    max: Value = None,
    mask: Value = None,
    value: Value = None,
    end: Value = None,
    weight: Value = None,
    tensor1: Value = None,
    tensor2: Value = None,
) -> int:
    """For arithmetic on operands that broadcast, under any of the names that torch gives them."""
    named = other, exponent, min, max, mask, value, end, weight, tensor1, tensor2
    return _broadcast([input, *others, *named])


def where(condition: Operand, input: Value, other: Value) -> int:
    """For `where` of three operands. With a condition alone, its values decide the shape."""
    return _broadcast([condition, input, other])


def where_method(input: Operand, condition: Operand, other: Value) -> int:
    return where(condition, input, other)


# Along given axes


def across(input: Operand, dim: Dims, *settings: object) -> int:
    """For an operation along some axes, which it keeps."""
    require(input.along() not in input.dims(dim))
    return input.along()


def index_select(input: Operand, dim: int, index: Operand) -> int:
    return across(input, dim)


def normalize(input: Operand, p: float = 2, dim: Dims = 1) -> int:
    return across(input, dim)


def argsort(
    input: Operand, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> int:
    require(stable)  # or the order of equal elements may depend on the size of the batch
    return across(input, dim)


def split(input: Operand, sizes: object = None, dim: int = 0) -> int:
    return across(input, dim)


def roll(input: Operand, shifts: Dims, dims: Dims = None) -> int:
    return across(input, dims)


def repeat_interleave(input: Operand, repeats: int, dim: int | None = None) -> int:
    return across(input, dim)


def flip(input: Operand, *given: Dims, dims: Dims = ()) -> int:
    return across(input, leaves_in((given, dims)))


def gather(input: Operand, dim: int, index: Operand) -> int:
    axis = _lead([input, index]).along()
    require(axis not in input.dims(dim))
    require(input.shape[input.along(axis)] == index.shape[index.along(axis)])
    return axis


def reduction(input: Operand, dim: Dims, *settings: object) -> AxisByRank:
    """For an operation along some axes, which it may drop."""
    axis = across(input, dim)
    dropped = sum(each < axis for each in input.dims(dim))
    return lambda ndim: axis if ndim == input.ndim else axis - dropped


def norm(input: Operand, p: object = None, dim: Dims = None, *settings: object) -> AxisByRank:
    return reduction(input, dim)


def unbind(input: Operand, dim: int = 0) -> AxisByRank:
    return reduction(input, dim)


def extreme(
    input: Operand, other: Value = None, keepdim: bool | None = None, *, dim: int | None = None
) -> int | AxisByRank:
    """For `max` and `min`, whose second argument is another tensor or an axis."""
    if isinstance(other, Operand):
        require(keepdim is None)  # or torch reads that tensor as the axis
        return _broadcast([input, other])
    if isinstance(other, int):
        return reduction(input, other)
    return reduction(input, dim)


# Layers


def last(count: int) -> Rule:
    """For an operation on the last `count` axes of its only operand."""

    def rule(input: Operand, *settings: object) -> int:
        return _before_last(input, count)

    return rule


def _before_last(input: Operand, count: int) -> int:
    require(input.along() < input.ndim - count)
    return input.along()


def first(input: Operand, *settings: object, size: Dims = None) -> int:
    """For an operation that takes its first axis for the batch's."""
    require(input.along() == 0 and input.ndim > 1)
    return 0


def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> int:
    # A bias broadcasts, so one with more axes could differ by the place in the batch.
    require(bias is None or bias.ndim < weight.ndim)
    return _before_last(input, 1)


def convolution(
    input: Operand, /, weight: Operand, bias: Operand | None = None, *settings: object
) -> int:
    """For convolutions. The input must come by position: the folded kernels know no alias."""
    require(input.ndim == weight.ndim)
    return first(input)


def prelu(input: Operand, weight: Operand) -> int:
    return first(input)


def batch_norm(
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    training: bool,
) -> int:
    require(not training)
    return first(input)


def instance_norm(
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    use_input_stats: bool,
) -> int:
    require(running_mean is None or not use_input_stats)
    return first(input)


def group_norm(
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *settings: object,
) -> int:
    # torch refuses groups of one value in a batch of one, as when a single example has missed.
    require(prod(input.shape[1:]) > num_groups)
    return first(input)


def layer_norm(
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    *settings: object,
) -> int:
    return _before_last(input, len(normalized_shape))


def rms_norm(
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    *settings: object,
) -> int:
    return _before_last(input, len(normalized_shape))


def embedding(input: Operand, weight: Operand, *, max_norm: float | None) -> int:
    require(max_norm is None)
    return input.along()


def one_hot(input: Operand, num_classes: int = -1) -> int:
    require(num_classes > 0)
    return input.along()


def pad(input: Operand, pad: Sequence[int], *settings: object) -> int:
    return _before_last(input, len(pad) // 2)


# Other shapes


def permute(input: Operand, *given: Dims, dims: Dims = ()) -> int:
    return input.dims(leaves_in((given, dims))).index(input.along())


def transpose(input: Operand, dim0: int = -2, dim1: int = -1) -> int:
    one, other = input.dims([dim0, dim1])
    return {one: other, other: one}.get(input.along(), input.along())


def swapaxes(input: Operand, axis0: int, axis1: int) -> int:
    return transpose(input, axis0, axis1)


def reverse(input: Operand) -> int:
    return input.ndim - 1 - input.along()


def movedim(input: Operand, source: int, destination: int) -> int:
    source, destination = input.dims([source, destination])
    order = list(range(input.ndim))
    order.insert(destination, order.pop(source))
    return order.index(input.along())


def unsqueeze(input: Operand, dim: int) -> int:
    return _after_new_axis(input.along(), input, dim)


def _after_new_axis(axis: int, input: Operand, dim: int) -> int:
    (new,) = input.dims(dim, input.ndim + 1)
    return axis + 1 if new <= axis else axis


def reshaping(func: Callable[..., torch.Tensor]) -> Rule:
    """For an operation that only gives the elements another shape."""

    # This one rule may take any keyword, since it has torch itself read them.
    def rule(input: Operand, *args: Dims, **kwargs: Dims) -> Respelled:
        require(all(type(size) is int for size in leaves_in((args, kwargs))))
        shape = list(func(torch.empty(input.shape, device="meta"), *args, **kwargs).shape)
        before = prod(input.shape[: input.along()])
        for axis, size in enumerate(shape):
            if size % input.batch == 0 and prod(shape[:axis]) == before:
                shape[axis] = -1
                return Respelled(axis, torch.reshape, (input, shape))
        raise Mixes

    return rule


def expand(input: Operand, *given: Dims, size: Dims = ()) -> Respelled:
    shape = leaves_in((given, size))
    require(all(type(each) is int for each in shape))
    axis = input.along() + len(shape) - input.ndim
    require(shape[axis] in (-1, input.shape[input.along()]))
    shape[axis] = -1
    return Respelled(axis, torch.Tensor.expand, (input, shape))


def repeat(input: Operand, *given: Dims, repeats: Dims = ()) -> int:
    counts = leaves_in((given, repeats))
    axis = input.along() + len(counts) - input.ndim
    require(counts[axis] == 1)
    return axis


def spelled_index(given: object, ndim: int) -> list[object]:
    """A plain index with a part for every axis, and None for each new one."""
    parts = list(given) if type(given) is tuple else [given]
    require(all(part in (None, ...) or type(part) in (int, slice) for part in parts))
    ellipsis = parts.index(...) if ... in parts else len(parts)
    unnamed = ndim - sum(part not in (None, ...) for part in parts)
    parts[ellipsis : ellipsis + 1] = [slice(None)] * unnamed
    return parts


def index(input: Operand, given: object) -> int:
    parts = spelled_index(given, input.ndim)
    places = [place for place, part in enumerate(parts) if part is not None]
    place = places[input.along()]
    require(parts[place] == slice(None))
    return sum(type(part) is not int for part in parts[:place])


# Several operands


def concatenation(tensors: Sequence[Operand], dim: int = 0) -> int:
    # torch passes over an empty vector, with which a cache of keys and values begins.
    filled = [each for each in tensors if each.shape != (0,)]
    axis = _broadcast(filled)
    require(axis not in filled[0].dims(dim))
    for each in filled:  # nothing broadcasts here, so even a batch of one is taken by example
        each.along(axis)
    return axis


def stack(tensors: Sequence[Operand], dim: int = 0) -> int:
    axis = _broadcast(tensors)
    for each in tensors:
        each.along(axis)
    return _after_new_axis(axis, tensors[0], dim)


def matmul(input: Operand, other: Operand) -> int:
    require(input.ndim > 1 and other.ndim > 1)
    if _lead([input, other]) is input and input.along() == input.ndim - 2:
        return max(input.ndim, other.ndim) - 2
    return _broadcast([input, other], 2)


def mm(input: Operand, mat2: Operand) -> int:
    return matmul(input, mat2)


def addmm(input: Operand, mat1: Operand, mat2: Operand) -> int:
    axis = matmul(mat1, mat2)
    own = axis - max(mat1.ndim, mat2.ndim) + input.ndim
    if own >= 0 and input.shape[own] != 1:
        input.along(own)
    return axis


def baddbmm(input: Operand, batch1: Operand, batch2: Operand) -> int:
    return addmm(input, batch1, batch2)


def einsum(equation: str, *given: Operand | Sequence[Operand]) -> int:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    require(bool(arrow) and "." not in equation)
    operands = leaves_in(given)
    terms = dict(zip(operands, inputs.split(","), strict=True))
    lead = _lead(operands)
    letter = terms[lead][lead.along()]
    require(letter in output)
    for each, term in terms.items():
        require(term.count(letter) < 2)
        if letter in term:
            require(each.shape[each.along(term.index(letter))] == lead.shape[lead.along()])
    return output.index(letter)


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    *settings: object,
    enable_gqa: bool = False,
) -> int:
    return _broadcast([query, key, value, attn_mask], 3 if enable_gqa else 2)


def multi_head_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Operand | None,
    in_proj_bias: Operand | None,
    bias_k: Operand | None,
    bias_v: Operand | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Operand,
    out_proj_bias: Operand | None,
    *,
    key_padding_mask: Operand | None,
    attn_mask: Operand | None,
    q_proj_weight: Operand | None,
    k_proj_weight: Operand | None,
    v_proj_weight: Operand | None,
    static_k: None,
    static_v: None,
) -> tuple[int, int]:
    require(query.ndim == 3)
    for bias in (in_proj_bias, out_proj_bias):
        require(bias is None or bias.ndim <= 1)  # as for `linear`
    for each in (query, key, value):
        require(each.shape[each.along(1)] == query.shape[1])
    if key_padding_mask is not None:
        key_padding_mask.along(0)
    if attn_mask is not None and attn_mask.ndim == 3:
        attn_mask.along(0)
    return 1, 0


def recurrent(
    input: Operand,
    hx: Operand | Sequence[Operand],
    params: Sequence[Operand],
    has_biases: bool,  # a packed sequence has its weights here, and is refused for that
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[int, ...]:
    require(input.ndim == 3)
    axis = input.along(0 if batch_first else 1)
    return axis, *(each.along(1) for each in leaves_in(hx))
