"""How an operation carries the batch's axis from its operands to its result.

A rule has the signature of its operation, and gets `Operand`s in place of tensors. It marks those
that it takes example by example, and gives the result's axis. It raises where the result for one
example could depend on another example, on its place in the batch, or on the batch's size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from unifreeze.backend import leaves_in


class Mixes(Exception):
    """The operation does not keep examples apart, or not in a way that is known here."""


class Operand:
    """`axis` is where its examples lie, each in one run, if that is known already."""

    def __init__(self, shape: Sequence[int], axis: int | None, batch: int, deferred: bool) -> None:
        self.shape, self.ndim, self.axis = tuple(shape), len(shape), axis
        self.batch, self.deferred = batch, deferred
        self.taken: int | None = None  # the axis on which the rule takes its examples

    def along(self, axis: int | None = None) -> int:
        self.taken = self.axis if axis is None else axis
        require(self.taken is not None and self.shape[self.taken] % self.batch == 0)
        return self.taken or 0

    def dims(self, dim: Any, ndim: int | None = None) -> list[int]:
        given = dim if isinstance(dim, tuple | list) else [dim]
        require(bool(given) and all(type(each) is int for each in given))
        return [each % (ndim or self.ndim) for each in given]


@dataclass(frozen=True)
class Respelled:
    """The same operation in words that do not name the batch's size."""

    axis: int
    func: Callable[..., Any]
    args: tuple[Any, ...]


def require(holds: bool) -> None:
    if not holds:
        raise Mixes


def _lead(operands: Sequence[Operand]) -> Operand:
    known = [each for each in operands if each.axis is not None]
    require(bool(known))
    return max(known, key=lambda each: each.deferred)


def _broadcast(operands: Sequence[Operand], inner: int = 0) -> int:
    """The last `inner` axes are the operation's own."""
    lead = _lead(operands)
    behind = lead.ndim - lead.along()
    require(behind > inner)
    for each in operands:
        axis = each.ndim - behind
        if axis >= 0 and (each.shape[axis] != 1 or each.axis == axis):
            require(each.shape[each.along(axis)] == lead.shape[-behind])
    return max(each.ndim for each in operands) - behind


def pointwise(*args: Any, **options: Any) -> int:
    return _broadcast([leaf for leaf in leaves_in((args, options)) if isinstance(leaf, Operand)])


def last(count: int) -> Callable[..., int]:
    """For an operation on the last `count` axes of its first operand."""

    def rule(input: Operand, *args: Any, **options: Any) -> int:
        require(input.along() < input.ndim - count)
        return input.along()

    return rule


def first(input: Operand, *args: Any, **options: Any) -> int:
    require(input.along() == 0 and input.ndim > 1)
    return 0


def convolution(input: Operand, weight: Operand, *args: Any, **options: Any) -> int:
    require(input.ndim == weight.ndim)
    return first(input)


def batch_norm(
    input: Operand, running_mean: Any, running_var: Any, *, training: bool, **options: Any
) -> int:
    require(not training)
    return first(input)


def instance_norm(
    input: Operand, *, running_mean: Any, use_input_stats: bool, **options: Any
) -> int:
    require(running_mean is None or not use_input_stats)
    return first(input)


def layer_norm(input: Operand, normalized_shape: Any, *args: Any, **options: Any) -> int:
    return last(len(normalized_shape))(input)


def embedding(input: Operand, weight: Operand, *, max_norm: Any, **options: Any) -> int:
    require(max_norm is None)
    return input.along()


def one_hot(input: Operand, num_classes: int = -1) -> int:
    require(type(num_classes) is int and num_classes > 0)
    return input.along()


def pad(input: Operand, pad: Sequence[int], *args: Any, **options: Any) -> int:
    return last(len(pad) // 2)(input)


def across(place: int, default: Any = None, name: str = "dim") -> Callable[..., int]:
    """For an operation along some axes, which it keeps. `place` is where they are given."""

    def rule(input: Operand, *args: Any, **options: Any) -> int:
        dim = args[place] if place < len(args) else options.get(name, default)
        require(input.along() not in input.dims(dim))
        return input.along()

    return rule


def reduction(place: int = 0, default: Any = None) -> Callable[..., Any]:
    """The same for one that may drop those axes. It gives a function of the result's rank."""

    def rule(input: Operand, *args: Any, **options: Any) -> Any:
        dims = input.dims(args[place] if place < len(args) else options.get("dim", default))
        require((axis := input.along()) not in dims)
        return lambda ndim: axis if ndim == input.ndim else axis - sum(d < axis for d in dims)

    return rule


def extreme(input: Operand, *args: Any, **options: Any) -> Any:
    paired = args and isinstance(args[0], Operand)
    return (pointwise if paired else reduction())(input, *args, **options)


def flip(input: Operand, *dims: Any, **options: Any) -> int:
    return across(0)(input, leaves_in((dims, options)))


def gather(input: Operand, dim: int, index: Operand) -> int:
    axis = _lead([input, index]).along()
    require(axis not in input.dims(dim))
    require(input.shape[input.along(axis)] == index.shape[index.along(axis)])
    return axis


def permute(input: Operand, *dims: Any, **options: Any) -> int:
    return input.dims(leaves_in((dims, options))).index(input.along())


def transpose(input: Operand, dim0: int = -2, dim1: int = -1) -> int:
    one, other = input.dims([dim0, dim1])
    return {one: other, other: one}.get(input.along(), input.along())


def reverse(input: Operand) -> int:
    return input.ndim - 1 - input.along()


def movedim(input: Operand, source: int, destination: int) -> int:
    order, (source, destination) = list(range(input.ndim)), input.dims([source, destination])
    order.insert(destination, order.pop(source))
    return order.index(input.along())


def unsqueeze(input: Operand, dim: int) -> int:
    return input.along() + (input.dims(dim, input.ndim + 1)[0] <= input.along())


def reshaping(func: Callable[..., Any]) -> Callable[..., Respelled]:
    """For an operation that only gives the elements another shape."""

    def rule(input: Operand, *args: Any, **options: Any) -> Respelled:
        require(all(type(size) is int for size in leaves_in((args, options))))
        shape = list(func(torch.empty(input.shape, device="meta"), *args, **options).shape)
        before = prod(input.shape[: input.along()])
        places = (a for a, size in enumerate(shape) if size % input.batch == 0)
        axis = next((a for a in places if prod(shape[:a]) == before), None)
        require(axis is not None)
        shape[axis or 0] = -1
        return Respelled(axis or 0, torch.reshape, (input, shape))

    return rule


def expand(input: Operand, *sizes: Any, **options: Any) -> Respelled:
    shape = leaves_in((sizes, options))
    require(all(type(size) is int for size in shape))
    axis = input.along() + len(shape) - input.ndim
    require(shape[axis] in (-1, input.shape[input.along()]))
    shape[axis] = -1
    return Respelled(axis, torch.Tensor.expand, (input, shape))


def repeat(input: Operand, *times: Any) -> int:
    counts = leaves_in(times)
    axis = input.along() + len(counts) - input.ndim
    require(all(type(count) is int for count in counts) and counts[axis] == 1)
    return axis


def by_numbers(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For an operation whose result's shape would depend on what another tensor holds."""

    def checked(input: Operand, *args: Any, **options: Any) -> Any:
        require(not any(isinstance(leaf, Operand) for leaf in leaves_in((args, options))))
        return rule(input, *args, **options)

    return checked


def index(input: Operand, given: Any) -> int:
    parts = list(given) if type(given) is tuple else [given]
    require(all(part in (None, ...) or type(part) in (int, slice) for part in parts))
    bounds = [(part.start, part.stop, part.step) for part in parts if type(part) is slice]
    require(not any(isinstance(bound, Operand) for bound in leaves_in(bounds)))
    at = parts.index(...) if ... in parts else len(parts)
    unnamed = input.ndim - sum(part not in (None, ...) for part in parts)
    parts[at : at + 1] = [slice(None)] * unnamed
    place = [place for place, part in enumerate(parts) if part is not None][input.along()]
    require(parts[place] == slice(None))
    return sum(type(part) is not int for part in parts[:place])


def concatenation(tensors: Sequence[Operand], dim: int = 0, axis: int | None = None) -> int:
    # torch passes over an empty vector, with which a cache of keys and values begins.
    filled = [each for each in tensors if each.shape != (0,)]
    found = _broadcast(filled)
    require(found not in filled[0].dims(dim if axis is None else axis))
    for each in filled:  # nothing broadcasts here, so even a batch of one is taken by example
        each.along(found)
    return found


def stack(tensors: Sequence[Operand], dim: int = 0) -> int:
    axis = _broadcast(tensors)
    for each in tensors:
        each.along(axis)
    return axis + (tensors[0].dims(dim, tensors[0].ndim + 1)[0] <= axis)


def matmul(input: Operand, other: Operand) -> int:
    lead = _lead([input, other])
    require(input.ndim > 1 and other.ndim > 1)
    if lead is input and input.along() == input.ndim - 2:
        return max(input.ndim, other.ndim) - 2
    return _broadcast([input, other], 2)


def added_matmul(input: Operand, one: Operand, other: Operand, **factors: Any) -> int:
    axis, ndim = matmul(one, other), max(one.ndim, other.ndim)
    if (own := axis - ndim + input.ndim) >= 0 and input.shape[own] != 1:
        input.along(own)
    return axis


def einsum(equation: str, *given: Any) -> int:
    operands, (inputs, arrow, output) = leaves_in(given), equation.replace(" ", "").partition("->")
    require(bool(arrow) and "." not in equation)
    terms, lead = dict(zip(operands, inputs.split(","), strict=True)), _lead(operands)
    letter = terms[lead][lead.along()]
    require(letter in output and all(term.count(letter) < 2 for term in terms.values()))
    for each in (each for each, term in terms.items() if letter in term):
        require(each.shape[each.along(terms[each].index(letter))] == lead.shape[lead.along()])
    return output.index(letter)


def attention(
    query: Operand, key: Operand, value: Operand, attn_mask: Any = None, *args: Any, **options: Any
) -> int:
    operands = [query, key, value] + [attn_mask] * (attn_mask is not None)
    return _broadcast(operands, 3 if options.get("enable_gqa") else 2)


def multi_head_attention(
    query: Operand, key: Operand, value: Operand, *args: Any, **options: Any
) -> Any:
    require(query.ndim == 3 and options["static_k"] is None and options["static_v"] is None)
    for each in (query, key, value):
        require(each.shape[each.along(1)] == query.shape[1])
    for mask, ndim in ((options["key_padding_mask"], 2), (options["attn_mask"], 3)):
        if mask is not None and mask.ndim == ndim:
            mask.along(0)
    return 1, 0


def recurrent(input: Operand, state: Any, weights: Any, *options: Any) -> Any:
    require(input.ndim == 3 and type(options[0]) is bool)  # a packed sequence has other operands
    axis = input.along(0 if options[-1] else 1)
    return axis, *(each.along(1) for each in leaves_in(state))
