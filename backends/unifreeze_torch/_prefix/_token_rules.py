"""The rule that padding is unread: whether one operation lets masked positions reach real ones.

Masked positions may pass through an operation that works by position, attention whose mask excludes
them, a sum after a product with the mask, a choice of real positions, and a loss that ignores them.
`_token_axes.py` follows the axes. This file adds what depends on the values of masks and labels.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unifreeze.backend import leaves_in
from unifreeze_torch._internals import version_of
from unifreeze_torch._prefix._graph import Arguments, swapped, unobserved
from unifreeze_torch._prefix._lazy_tensor import is_pending
from unifreeze_torch._prefix._op_table import WORK, Func, KnownOp
from unifreeze_torch._prefix._positions import Layout, Positions
from unifreeze_torch._prefix._token_axes import carry_of, index_at, short_name
from unifreeze_torch._prefix._tokens import Carry, Fill, Step, Tokens

_LOW = -9000  # added to a score, it leaves nothing of it in a softmax. Old models add -10000.
_REMEMBERED = 20_000  # carries
_REMEMBERED_MASKS = 8

_ATTENTION = "scaled_dot_product_attention"
_LOSSES = "cross_entropy", "nll_loss"
_PICKS = "getitem", "select", "narrow", "gather", "index_select", "take_along_dim"
_LAST = -1, slice(-1, None)
_FIRST = 0, slice(1), slice(0, 1)
_SUMS = "sum", "mean"
_ADDS = "add", "iadd", "radd"
_PRODUCTS = "mul", "imul", "rmul", "multiply"
_MASKINGS = *_ADDS, *_PRODUCTS, "masked_fill", "where"
_COPIES = "to", "float", "double", "half", "bfloat16", "type", "contiguous", "clone"
_SCALINGS = *_PRODUCTS, "div", "truediv", "itruediv", "dropout"
# What the masked positions must hold for an operation to work across tokens.
_NEEDS = dict.fromkeys((*_SUMS, "matmul", "bmm"), Fill.ZERO)
_NEEDS |= dict.fromkeys(("softmax", "amax", "max"), Fill.LOW)

Carries = dict[Hashable, Carry | None]


class Operation(NamedTuple):
    """A call of torch. `tensors` and `words` are its arguments as `take_apart` lists them."""

    func: Func
    known: KnownOp | None
    arguments: Arguments
    tensors: list[Tensor]
    words: list[object] | None  # None if a graph could not hold them
    draws: bool

    @property
    def name(self) -> str:
        return short_name(self.func)

    def argument(self, place: int, keyword: str, default: object = None) -> Any:
        args, kwargs = self.arguments
        return args[place] if place < len(args) else kwargs.get(keyword, default)


Marks = Sequence[Tokens | None]  # for each tensor of an operation


@dataclass(eq=False)
class TokenRules:
    """Judges the operations of one call. `read` gives the elements of a tensor, lazy or not."""

    carries: Carries
    read: Callable[[Tensor], Tensor]
    # What was found in a mask, with the mask, so that its id stays its own.
    _found: dict[Hashable, tuple[bool, object]] = field(default_factory=dict)

    def follow(self, op: Operation, marks: Marks) -> Step | None:
        """What an operation does with its operands' tokens. None if it may read masked ones."""
        lead = max(filter(None, marks), key=lambda mark: mark.skipped)
        positions = lead.positions
        if any(mark and mark.skipped and mark.positions is not positions for mark in marks):
            return None
        marks = [mark if mark and mark.positions is positions else None for mark in marks]
        carry = self._carry(op, marks, positions)
        if carry is None or (carry.across and op.name in _PICKS):
            return self._ending(op, marks, carry)
        if carry.across and not self._passes_over_masked(op, marks, carry, positions):
            return None
        if not carry.layout.axes:
            return Step(carry, positions, None, keeps_width=op.name == "mean")
        skipped = lead.skipped or op.func in WORK
        shared = lead.shared and self._stays_shared(op, marks, carry, positions, skipped)
        fill = self._fill(op, marks, carry, positions) if lead.skipped else None
        result = Tokens(positions, carry.layout, skipped, shared, fill)
        return Step(carry, positions, result, keeps_width=op.name == "mean" and bool(carry.across))

    def _carry(self, op: Operation, marks: Marks, positions: Positions) -> Carry | None:
        if op.words is None or op.known is None or op.known.rule is None:
            return None
        shapes = [tensor.shape for tensor in op.tensors]
        layouts = {place: mark.layout for place, mark in enumerate(marks) if mark}
        key = op.func, positions.batch, positions.width, *op.words, *shapes, *layouts.items()
        if key not in self.carries:
            if len(self.carries) >= _REMEMBERED:
                self.carries.clear()
            self.carries[key] = carry_of(
                op.func, op.known, op.arguments, shapes, layouts, positions
            )
        return self.carries[key]

    def _ending(self, op: Operation, marks: Marks, carry: Carry | None) -> Step | None:
        """Judges a choice of positions, a loss, or a sum over the whole batch."""
        mark, *others = marks
        args, kwargs = op.arguments
        if not (mark and len(mark.layout.axes) == 1 and args and args[0] is op.tensors[0]):
            return None
        if any(other and other.skipped for other in others) or "out" in kwargs:
            return None
        if op.name in _PICKS:
            return self._picking(op, mark, carry)
        if op.name in _LOSSES:
            return self._loss(op, mark)
        if op.name in _SUMS and mark.fill == (mark.layout.axes[0], Fill.ZERO):
            dims = leaves_in(op.argument(1, "dim", kwargs.get("axis")))
            summed = (dim is None or dim % args[0].ndim == mark.fill[0] for dim in dims)
            return Step(None, mark.positions, None) if any(summed) else None
        return None

    def _picking(self, op: Operation, mark: Tokens, carry: Carry | None) -> Step | None:
        positions, x = mark.positions, op.tensors[0]
        part: object = None
        if carry and op.name == "getitem":
            part, _ = index_at(op.arguments[0][1], x.ndim, mark.layout.axes[0])
        elif carry and op.name in ("select", "narrow"):
            part = _as_index(op)
        if part is None:
            all_real = self._picks_real(op, mark)
        elif part in _FIRST:
            all_real = all(pattern[:1] == b"\1" for pattern in positions.patterns)
        else:  # any other fixed position could be real in this batch and masked in the next
            ends = map(len, positions.patterns)
            all_real = part in _LAST and all(end == positions.width for end in ends)
        if all_real:
            return Step(
                carry, positions, None, keeps_width=part in _LAST, takes_first=part in _FIRST
            )
        if carry is None or op.name != "getitem" or not isinstance(part, slice):
            return None
        result = Tokens(positions.sliced(part), carry.layout, mark.skipped, shared=False)
        return Step(carry, positions, result, keeps_width=True)

    def _picks_real(self, op: Operation, mark: Tokens) -> bool:
        """Whether a choice of positions takes only real ones. It is tried on the mask."""
        x = op.tensors[0]
        (_, *args), kwargs = op.arguments
        indices = swapped((args, kwargs), Tensor, self.read)
        try:
            with unobserved():
                real = mark.positions.like(x, mark.layout).expand(x.shape)
                picked: Any = op.func(real, *indices[0], **indices[1])
                return bool(picked.all())
        except Exception:  # the real call then raises what the user should see, if anything
            return False

    def _loss(self, op: Operation, mark: Tokens) -> Step | None:
        """Judges a cross-entropy, which may ignore masked positions or give a loss for each."""
        logits, target = op.tensors[0], op.argument(1, "target")
        examples, (axis,) = mark.layout
        if examples != 0 or axis == 1 or not isinstance(target, Tensor):
            return None
        if target.shape != (len(logits), *logits.shape[2:]):
            return None
        labels = self.read(target)
        with unobserved():
            real = mark.positions.like(logits, mark.layout).squeeze(1)
            if (real | (labels == op.argument(4, "ignore_index", -100))).all():
                return Step(None, mark.positions, None)
        given = map(op.arguments[1].get, ("reduction", "reduce", "size_average"))
        if list(given) != ["none", None, None]:
            return None
        layout = Layout(0, (max(axis - 1, 0),))
        return Step(None, mark.positions, Tokens(mark.positions, layout, mark.skipped, False))

    def _passes_over_masked(
        self, op: Operation, marks: Marks, carry: Carry, positions: Positions
    ) -> bool:
        """Whether an operation that works across tokens takes nothing from the masked ones."""
        if op.name == _ATTENTION:
            return self._attends_to_real(op, marks, carry, positions)
        need = _NEEDS.get(op.name)
        if len({place for place, _ in carry.across}) < len(carry.across):
            return False  # across two axes, of which one at most has a fill
        for place, axis in carry.across:
            mark = marks[place]
            if mark and mark.fill == (axis, need):
                return True
            weights = not (mark and mark.skipped) and carry.taken[place].axes == (axis,)
            if weights and len(marks) == 2 and not op.tensors[place].requires_grad:
                return self._covers(op.tensors[place], carry.taken[place], positions, _is_zero)
        return False

    def _attends_to_real(
        self, op: Operation, marks: Marks, carry: Carry, positions: Positions
    ) -> bool:
        mask = op.argument(3, "attn_mask")
        if op.argument(5, "is_causal", False):
            return mask is None and bool(carry.layout.axes) and positions.is_padded_on_right
        if mask is None:
            return sum(positions.lengths) == positions.batch * positions.width
        if mask is not op.tensors[-1] or (marks[-1] and marks[-1].skipped):
            return False
        taken = carry.taken[-1]
        return mask.ndim - 1 in taken.axes and self._covers(mask, taken, positions, _is_excluded)

    def _fill(
        self, op: Operation, marks: Marks, carry: Carry, positions: Positions
    ) -> tuple[int, Fill] | None:
        """What the result's masked positions hold, if the operation tells."""
        name = op.name
        if carry.across:
            return (carry.across[0][1], Fill.ZERO) if name == "softmax" else None
        if marks[0] and marks[0].fill:
            axis, fill = marks[0].fill
            assert op.known is not None
            copies = name in _COPIES or (op.known.views and op.func not in WORK)
            if (copies and not op.draws) or (name in _SCALINGS and fill is Fill.ZERO):
                moved = carry.moves[0, axis]
                assert moved is not None
                return moved, fill
        return self._new_fill(op, marks, carry, positions)

    def _new_fill(
        self, op: Operation, marks: Marks, carry: Carry, positions: Positions
    ) -> tuple[int, Fill] | None:
        """The fill of the result's last axis of tokens, if the operation applies a mask to it."""
        name, axis = op.name, carry.layout.axes[-1]
        if name not in _MASKINGS or "alpha" in op.arguments[1]:
            return None
        for place, (mask, mark, taken) in enumerate(
            zip(op.tensors, marks, carry.taken, strict=True)
        ):
            by_example = taken.examples is not None or positions.batch == 1
            if (mark and mark.skipped) or not (by_example and taken.axes):
                continue
            if carry.moves[place, taken.axes[-1]] != axis:
                continue
            for fill, hides in self._ways_to_mask(op, mask, taken):
                if self._covers(mask, taken, positions, hides, leaves_one=fill is Fill.LOW):
                    return axis, fill
        return None

    def _ways_to_mask(
        self, op: Operation, mask: Tensor, taken: Layout
    ) -> list[tuple[Fill, Callable[[Tensor], Tensor]]]:
        """What an operation would leave where a test of this operand holds."""
        args = op.arguments[0]
        # Embeddings and rotary angles are no masks, and would be read at every call for nothing.
        has_features = prod(mask.shape[taken.axes[-1] + 1 :]) > 1
        if op.name in _ADDS:
            return [(Fill.LOW, _is_low)] if mask.is_floating_point() and not has_features else []
        if op.name in _PRODUCTS:
            rotary = has_features and mask.ndim > 3
            return [] if rotary or mask.requires_grad else [(Fill.ZERO, _is_zero)]
        if op.name == "masked_fill":
            choices = (
                [(op.argument(2, "value"), _is_true)] if mask is op.argument(1, "mask") else []
            )
        elif len(args) == 3 and mask.dtype is torch.bool:
            chosen, otherwise = (each for each in args if each is not mask)
            choices = [(chosen, _is_true), (otherwise, _is_zero)]
        else:
            choices = []
        return [(fill, hides) for value, hides in choices if (fill := self._fill_of(value))]

    def _fill_of(self, value: Any) -> Fill | None:
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.requires_grad or is_pending(value):
                return None
            value = value.item()
        if value == 0:
            return Fill.ZERO
        return Fill.LOW if value <= _LOW else None

    def _stays_shared(
        self, op: Operation, marks: Marks, carry: Carry, positions: Positions, skipped: bool
    ) -> bool:
        """Whether all examples still are the same function of the weights where they begin."""
        if op.draws or len(carry.layout.axes) > 1:
            return False
        if carry.across and not (op.name == _ATTENTION and self._is_causal(op, carry, positions)):
            return False
        for tensor, mark, taken in zip(op.tensors, marks, carry.taken, strict=True):
            # The gradient of a tensor that is not skipped may be read, and must not be shared.
            if tensor.requires_grad and not skipped:
                return False
            if (mark and mark.shared) or taken.examples is None:
                continue
            if tensor.requires_grad or not taken.axes or (mark and mark.skipped):
                return False
            if not self._once(tensor, (taken, positions), _begins_alike):
                return False
        return True

    def _is_causal(self, op: Operation, carry: Carry, positions: Positions) -> bool:
        """Whether attention keeps the shared beginning from seeing what follows it."""
        mask = op.argument(3, "attn_mask")
        if mask is None:
            return bool(op.argument(5, "is_causal", False))
        taken = carry.taken[-1]
        return len(taken.axes) == 2 and self._once(mask, (taken, positions), _hides_what_follows)

    def _covers(
        self,
        mask: Tensor,
        layout: Layout,
        positions: Positions,
        hides: Callable[[Tensor], Tensor],
        leaves_one: bool = False,
    ) -> bool:
        settings = layout, positions, hides, leaves_one or hides is _is_excluded
        return self._once(mask, settings, _covers)

    def _once(self, tensor: Tensor, settings: tuple[Any, ...], test: Callable[..., bool]) -> bool:
        """Tests a tensor's elements once, although every layer is given the same mask."""
        holder: object = tensor._node if is_pending(tensor) else tensor
        if holder is tensor and tensor.is_inference():  # which has no version
            holder = object()
        key = id(holder), version_of(tensor) if holder is tensor else 0, test, *settings
        if key not in self._found:
            elements = self.read(tensor)
            with unobserved(), torch.no_grad():
                self._found = dict([*self._found.items()][-_REMEMBERED_MASKS:])
                self._found[key] = test(elements, *settings), holder
        return self._found[key][0]


def _covers(
    mask: Tensor,
    layout: Layout,
    positions: Positions,
    hides: Callable[[Tensor], Tensor],
    leaves_one: bool,
) -> bool:
    return positions.covered_by(hides(mask), layout, leaves_one)


def _begins_alike(x: Tensor, layout: Layout, positions: Positions) -> bool:
    return positions.begin_alike(x, layout)


def _hides_what_follows(mask: Tensor, layout: Layout, positions: Positions) -> bool:
    shared = positions.shared
    return bool(_is_excluded(positions.arranged(mask, layout)[:, :shared, shared:]).all())


def _is_zero(x: Tensor) -> Tensor:
    return x == 0


def _is_true(x: Tensor) -> Tensor:
    return x != 0


def _is_low(x: Tensor) -> Tensor:
    return x <= _LOW


def _is_excluded(mask: Tensor) -> Tensor:
    """The pairs that a mask of attention leaves out."""
    return ~mask if mask.dtype is torch.bool else _is_low(mask)


def _as_index(op: Operation) -> object:
    """What `select` or `narrow` picks, as an index would say it."""
    if op.name == "select":
        return op.argument(2, "index")
    start = op.argument(2, "start")
    return slice(start, start + op.argument(3, "length") or None)
