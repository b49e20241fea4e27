"""How an operation carries axes of tokens from its operands to its result, judged by shapes alone.

Most operations treat tokens as they treat examples, so their rule in `_batch_rules.py` is asked a
second time, for the axis of tokens. The rules here are for the few that may work across tokens.
Whether those leave masked positions unread depends on values, and `_token_rules.py` decides it.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unifreeze._digests import digest_of
from unifreeze_torch._prefix import _batch_rules as rules
from unifreeze_torch._prefix._batch_rules import Dims, Mixes, Operand, Respelled, require
from unifreeze_torch._prefix._graph import Arguments, swapped, unobserved
from unifreeze_torch._prefix._op_table import Func, KnownOp, name_of
from unifreeze_torch._prefix._positions import Layout, Positions
from unifreeze_torch._prefix._tokens import Carry


class Across(NamedTuple):
    """What a rule gives if the operation works across tokens: the result's axis, if it has one."""

    axis: int | None


@lru_cache(1024)
def short_name(func: Func) -> str:
    """An operation's name, which its operator and its form in place share."""
    return name_of(func).strip("_")


def carry_of(
    func: Func,
    known: KnownOp,
    arguments: Arguments,
    shapes: Sequence[Sequence[int]],
    layouts: Mapping[int, Layout],
    positions: Positions,
) -> Carry | None:
    """Follows the tokens of some operands, given by their places. None if no rule knows how."""
    try:
        with unobserved():
            return _Call(func, known, arguments, shapes).carry(layouts, positions)
    except Exception:  # the real call then raises what the user should see, if anything
        return None


class _Call(NamedTuple):
    func: Func
    known: KnownOp
    arguments: Arguments
    shapes: Sequence[Sequence[int]]

    def carry(self, layouts: Mapping[int, Layout], positions: Positions) -> Carry:
        given = {place: layout.examples for place, layout in layouts.items()}
        found, by_example = self._apply(self.known.rule, given, positions.batch)
        examples = self._axis(found)
        assert examples is not None
        moves: dict[tuple[int, int], int | None] = {}
        across = []
        as_examples = True
        for place, layout in layouts.items():
            for axis in (axis for axis in layout.axes if (place, axis) not in moves):
                if isinstance(found, Respelled) and found.func is torch.reshape:
                    moves[place, axis] = _reshaped(self.shapes[0], layout, axis, found, positions)
                    continue
                try:
                    moved, taken = self._apply(self.known.rule, {place: axis}, 1)
                except Mixes:
                    as_examples = False
                    moved, taken = self._apply(_ACROSS.get(short_name(self.func)), {place: axis}, 1)
                pairs = [(at, each) for at, each in enumerate(taken) if each is not None]
                moves |= dict.fromkeys(pairs, self._axis(moved))
                if isinstance(moved, Across):
                    across += pairs
        axes = tuple(sorted({axis for axis in moves.values() if axis is not None}))
        taken_as = tuple(
            Layout(axis, tuple(sorted(each for at, each in moves if at == place)))
            for place, axis in enumerate(by_example)
        )
        require(len(axes) <= 2 and all(len(each.axes) <= 2 for each in taken_as))
        sizes = None
        if isinstance(found, Respelled):
            asked: Any = found.args[1]
            own = set(axes) - {examples}
            sizes = tuple(None if axis in own else size for axis, size in enumerate(asked))
        digest = digest_of(repr((self.known.name, taken_as, examples, axes, sizes)).encode())
        counts = {len(each.axes) for each in taken_as if each != Layout(None)}
        by_position = as_examples and counts == {len(axes)} == {1}
        layout = Layout(examples, axes)
        return Carry(taken_as, layout, moves, tuple(across), by_position, sizes, digest)

    def _apply(
        self, rule: Any, axes: Mapping[int, int | None], size: int
    ) -> tuple[object, list[int | None]]:
        """What a rule finds for these axes of operands, and on which axis it takes each operand."""
        require(rule is not None)
        operands = [
            Operand(shape, axes.get(at), size, False) for at, shape in enumerate(self.shapes)
        ]
        given = iter(operands)
        args, kwargs = swapped(self.arguments, Tensor, lambda _: next(given))
        found = rules.apply_rule(rule, args, kwargs)
        require(all(operands[place].taken == axis for place, axis in axes.items()))
        return found, [each.taken for each in operands]

    def _axis(self, found: object) -> int | None:
        if isinstance(found, Respelled | Across):
            return found.axis
        if callable(found):
            return int(found(self._reduced_rank()))
        assert isinstance(found, int)
        return found

    def _reduced_rank(self) -> int:
        """How many axes the result of a reduction has."""
        rank = len(self.shapes[0])
        if self.known.views:
            return rank - 1
        args, kwargs = swapped(self.arguments, Tensor, lambda _: torch.ones([2] * rank))
        result: Any = self.func(*args, **kwargs)
        return int((result if isinstance(result, Tensor) else result[0]).ndim)


def _reshaped(
    old: Sequence[int], layout: Layout, axis: int, found: Respelled, positions: Positions
) -> int:
    """Where an axis of tokens lies after a reshape: alone, or flattened with the examples."""
    asked: Any = found.args[1]
    new = [prod(old) // -prod(asked) if size == -1 else size for size in asked]
    before = prod(old[:axis]) * (positions.batch if axis == layout.examples else 1)
    for at, size in enumerate(new):
        if at != found.axis and size == positions.width and prod(new[:at]) == before:
            return at
    require(new[found.axis] == positions.batch * positions.width)
    require(prod(new[: found.axis]) * positions.batch == before)
    return found.axis


def index_at(given: object, ndim: int, axis: int) -> tuple[object, tuple[object, ...]]:
    """The part of a plain index that applies to an axis, and the index with ":" in its place."""
    parts = rules.spelled_index(given, ndim)
    place = [place for place, part in enumerate(parts) if part is not None][axis]
    return parts[place], (*parts[:place], slice(None), *parts[place + 1 :])


def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    *settings: object,
    enable_gqa: bool = False,
) -> int | Across:
    require(query.ndim == key.ndim == value.ndim)
    tokens = query.ndim - 2
    if query.axis is not None:
        _along_from_end(attn_mask, 2)
        return query.along(tokens)
    _along_from_end(attn_mask, 1)
    key.along(tokens)
    value.along(tokens)
    return Across(None)


def _along_from_end(operand: Operand | None, place: int) -> None:
    """Takes an operand by token, unless it is broadcast there."""
    if operand is not None and operand.ndim >= place and operand.shape[-place] != 1:
        operand.along(operand.ndim - place)


def _matmul(input: Operand, other: Operand) -> int | Across:
    if other.axis == other.ndim - 1:
        other.along()
        return max(input.ndim, other.ndim) - 1
    input.along(input.ndim - 1)
    other.along(other.ndim - 2)
    return Across(None)


def _bmm(input: Operand, mat2: Operand) -> int | Across:
    return _matmul(input, mat2)


def _baddbmm(input: Operand, batch1: Operand, batch2: Operand) -> int | Across:
    require(batch2.axis == 2)
    _along_from_end(input, 1)
    return _matmul(batch1, batch2)


def _softmax(input: Operand, dim: int, *settings: object) -> Across:
    return Across(input.along())


def _ending(input: Operand, dim: Dims, *settings: object) -> Across:
    input.along()
    return Across(None)


def _gathering(input: Operand, dim: int, index: Operand) -> Across:
    return _ending(input, dim)


def _index(input: Operand, given: object) -> int | Across:
    part, others = index_at(given, input.ndim, input.along())
    if not isinstance(part, slice):
        return Across(None)
    axis = rules.index(input, others)
    positions = range(input.shape[input.along()])
    return axis if positions[part] == positions else Across(axis)


def _concatenation(tensors: Sequence[Operand], dim: int = 0) -> int:
    """For the first keys or values of a decoder's cache, which are joined to an empty vector."""
    filled = [each for each in tensors if each.shape != (0,)]
    require(len(filled) == 1)
    return filled[0].along()


_ACROSS: dict[str, object] = {
    "scaled_dot_product_attention": _attention,
    "matmul": _matmul,
    "bmm": _bmm,
    "baddbmm": _baddbmm,
    "softmax": _softmax,
    **dict.fromkeys(("sum", "mean", "amax", "max", "select", "narrow"), _ending),
    **dict.fromkeys(("gather", "index_select"), _gathering),
    "getitem": _index,
    "cat": _concatenation,
}
