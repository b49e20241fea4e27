"""Follows the masked positions of a padded batch through one call, and says what may be skipped.

The token ids get a mark, `Tokens`, which each operation passes on by its rule. Until the first
product, masked positions hold the plain loop's numbers, and an operation without a rule only loses
the mark. After it the tensor is `skipped`, and such an operation may read padding.
"""

import gc
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple
from weakref import ReferenceType, WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from unifreeze import UnifreezeError
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._internals import base_of, has_storage
from unifreeze_torch._prefix._graph import Node, unobserved
from unifreeze_torch._prefix._kept import is_any_kept
from unifreeze_torch._prefix._lazy_tensor import forwarded, is_lazy, is_pending
from unifreeze_torch._prefix._model_info import ModelInfo
from unifreeze_torch._prefix._op_table import LINEAR_MAPS, MAKERS, name_of
from unifreeze_torch._prefix._packed import PackedRows
from unifreeze_torch._prefix._positions import Layout, Positions, Skip
from unifreeze_torch._prefix._provenance import SETS_FLAG, storage_of
from unifreeze_torch._prefix._spared import Spared
from unifreeze_torch._prefix._token_rules import Carries, Marks, Operation, TokenRules
from unifreeze_torch._prefix._tokens import Carry, Step, Tokens

# Gathering rows pays if it spares so many multiplications for each element that it copies. An
# accelerator multiplies far faster than it copies.
_WORTH = {"cpu": 32}
_WORTH_ELSEWHERE = 512
# In a step, the gathered rows are a copy beside all that the backward pass keeps. Sparing fewer
# than these is not worth that memory.
_FEWEST_ROWS = 48
# Following the operations around one linear map takes as long as copying so many elements. It is
# where skipping broke even on a CPU, for encoders of width 128 and 384, frozen and trainable.
_FOLLOWING = 2**21
_IN_PLACE = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"


class Why(Enum):
    """How masked positions could change a result."""

    READ = auto()  # by an operation without a rule, or whose rule does not hold
    UNSEEN = auto()  # by code whose operations cannot be watched
    KEPT = auto()  # the model or a hook keeps a tensor that has them
    RETURNED = auto()
    UNGUARDED = auto()  # a loss on the next token may read them, and no gradient would show that
    LOST = auto()  # they could not be followed as far as a product


class Outputs(Enum):
    """What the caller does with the masked positions of what the model returns."""

    READ = auto()  # perhaps
    IGNORED = auto()  # it says so, and a gradient that arrives there shows that to be untrue
    UNREAD = auto()  # it takes nothing but the loss


class Reading(NamedTuple):
    """Why padding cannot be skipped, with the operation and the layer where that showed."""

    why: Why
    operation: str = ""
    layer: str = ""

    def __str__(self) -> str:
        layer = f' in "{self.layer}"' if self.layer else ""
        return {
            Why.READ: f"{self.operation}{layer} may read masked positions",
            Why.UNSEEN: f"code{layer} whose operations cannot be watched may read masked positions",
            Why.KEPT: "the model or a hook keeps a tensor that has masked positions",
            Why.UNGUARDED: "it comes before a text, where a loss on the next token may read it",
            Why.LOST: f"its tokens cannot be followed through {self.operation or 'the model'}",
            Why.RETURNED: "the output has masked positions",
        }[self.why]


@dataclass
class _Memory:
    """The marks of the tensors that share a storage, by their offset, shape and strides."""

    marks: dict[object, Tokens | None] = field(default_factory=dict)
    skipped: bool = False


class SkipLog:
    """What each linear map has skipped, since a checkpointed segment must do the same again."""

    def __init__(self, skips: list[Skip | None], at: int = 0) -> None:
        self._skips = skips
        self._at = at

    def add(self, skip: Skip | None) -> None:
        self._skips.append(skip)
        self._at += 1

    def next(self) -> Skip | None:
        self._at += 1
        return self._skips[self._at - 1] if self._at <= len(self._skips) else None

    def from_here(self) -> Callable[[], "SkipLog"]:
        """Makes logs that give what is added to this one from now on."""
        return partial(SkipLog, self._skips, self._at)


class PaddingTracker:
    """Applies the rule that padding is unread to one call.

    Args:
        positions: The batch's real positions.
        trial: It is the first call of its kind, which only finds out whether the rule holds.
        info: The model.
        carries: What earlier calls have worked out about operations.
        thresholds: Whether small linear maps are left as they are.
        packed: Where the rows behind the call's results are kept.

    Attributes:
        reading: Why the rule does not hold, once that has shown. Nothing is skipped from then on.
        lost: Where a mark was last lost before any product.
        altered: The model's code has been given a tensor with other numbers at masked positions.
        spoiled: The nodes whose values hold such numbers.
        pays: Some linear map is large enough to gain from skipping.
        reached_product: Some tensor is `skipped`.
        spared: What the linear maps have left out.
        missed_by_width: A text has missed the cache, whose entries for it name the batch's width.
    """

    def __init__(
        self,
        positions: Positions,
        trial: bool,
        info: ModelInfo,
        carries: Carries,
        thresholds: bool,
        packed: PackedRows,
    ) -> None:
        self.positions = positions
        self.trial = trial
        self.packed = packed
        self.reading: Reading | None = None
        self.lost = Reading(Why.LOST)
        self.altered = False
        self.spoiled: list[Node] = []
        self.pays = False
        self.reached_product = self.missed_by_width = False
        self.spared = Spared()
        self.log = SkipLog([])
        self._info = info
        self._thresholds = thresholds
        self._rules = TokenRules(carries, _elements)
        # Every storage that the call has been seen to make or to be given.
        self._memories: WeakKeyDictionary[UntypedStorage, _Memory | None] = WeakKeyDictionary()
        self._skipped: dict[int, ReferenceType[Tensor]] = {}
        self._steps: dict[Hashable, Step] = {}  # since each layer repeats the first one's work
        self._unshared_at = ""  # the last operation that made something unshared of what was shared
        self._graph_is_exact = True  # no lazy tensor comes from one that was skipped

    @property
    def skips(self) -> bool:
        return not (self.trial or self.reading)

    def begin(self, ids: Tensor, inputs: Iterable[Tensor]) -> None:
        """Marks the tensor that the mask belongs to, among the inputs of the call."""
        for tensor in inputs:
            self.note(tensor, None)
        shared = bool(self.positions.shared)
        self.note(ids, Tokens(self.positions, Layout(0, (1,)), skipped=False, shared=shared))

    def follow(self, op: Operation) -> Step | None:
        """What an operation that is about to run does with tokens, if it has any and may."""
        tensors = op.tensors
        if self.reading or op.func in MAKERS:
            return None
        key = self._key_of(op)
        if step := self._steps.get(key):
            return step
        marks = [self.mark_of(tensor) for tensor in tensors]
        if self.reading or not any(marks):
            return None
        skipped = any(mark.skipped for mark in marks if mark)
        step = self._rules.follow(op, marks) if all(map(_is_plain, tensors)) else None
        if step is None and skipped:
            self.stop(Why.READ, name_of(op.func))
        if step is None or not (step.carry or skipped):
            if self.trial and any(tensor.is_floating_point() for tensor in tensors):
                self.lost = Reading(Why.LOST, name_of(op.func))
            return None
        if step.result and step.result.skipped:
            self.reached_product = True
        if self.positions.shared and not self.spared.sharing_end:
            self._follow_sharing(op, marks, step.result)
        if key and step.carry and step.carry.by_position and _reads_no_mask(step.carry, marks):
            self._steps[key] = step
        return step

    def _follow_sharing(self, op: Operation, marks: Marks, result: Tokens | None) -> None:
        """Finds the operation to blame for the first linear map that cannot share the beginning."""
        if result is None or result.shared:
            return
        if any(mark and mark.shared for mark in marks):
            layer = self._info.running()
            self._unshared_at = name_of(op.func) + (f' in "{layer}"' if layer else "")
        if op.func in LINEAR_MAPS and op.tensors[-1].ndim <= 2:
            self.spared.sharing_end = self._unshared_at

    def _key_of(self, op: Operation) -> Hashable:
        """What tells an operation on lazy tensors and the model's values from others, or None."""
        if op.words is None or op.draws:
            return None
        key = [op.func, *op.words]
        for tensor in op.tensors:
            if is_pending(tensor):
                key += tensor._node.meta.shape, tensor._node.tokens
            elif id(tensor) in self._info.tensors:
                key += tensor.shape, type(tensor), tensor.layout
            else:
                return None
        return tuple(key)

    def recorded(self, op: Operation) -> None:
        """Notes an operation that has gone into the lazy graph."""
        if op.func in LINEAR_MAPS:
            self.log.add(None)
        if self._skipped and any(id(tensor) in self._skipped for tensor in op.tensors):
            self._graph_is_exact = False

    def skip_now(self, op: Operation, step: Step | None) -> Skip | None:
        """The rows for an operation that is about to run, if it gains by leaving out others."""
        if op.func not in LINEAR_MAPS:
            return self.packed.skip_for(op, step) if step else None
        skip = None
        if step and len(op.arguments[0]) > LINEAR_MAPS[op.func] + 1:
            shapes = [tensor.shape for tensor in op.tensors]
            x = op.tensors[LINEAR_MAPS[op.func]]
            skip = self.skip_for(
                op.func, step, shapes, x.device, step.positions, _FEWEST_ROWS, self.packed.has(x)
            )
        self.log.add(skip)
        if skip:
            self.altered = True
        return skip

    def skip_for(
        self,
        func: object,
        step: Step,
        shapes: Sequence[Sequence[int]],
        device: torch.device,
        positions: Positions,
        fewest: int = 0,
        is_packed: bool = False,
    ) -> Skip | None:
        """The rows of some examples for a linear map on operands of these shapes, if it gains.

        `fewest` is how many rows it must leave out. Any map gains if its input `is_packed`.
        """
        if not (step.carry and step.result and func in LINEAR_MAPS):
            return None
        place = LINEAR_MAPS[func]
        x, weight = shapes[place : place + 2]
        if len(weight) != 2:
            return None
        work = positions.real.numel() * weight[0] * weight[1] if self.skips else 0
        self.spared.work += work
        self.spared.beginning += work if self.positions.shared else 0
        layout = Layout(0, (len(x) - 2,))
        taken = [layout if at == place else Layout(None) for at in range(len(shapes))]
        if list(step.carry.taken) != taken or len(x) > 3:
            return None
        if len(x) == 3 and x[0] != step.positions.batch:
            return None
        spared = weight[0] * weight[1] / (weight[0] + weight[1])
        worth = _WORTH.get(device.type, _WORTH_ELSEWHERE)
        if is_packed or not self._thresholds:
            worth = 0
        if spared <= worth:
            self.spared.too_few += work
            return None
        self.pays = True
        if not self.skips:
            return None
        with unobserved():
            skip = positions.skip(step.result.shared)
        if spared * skip.share <= worth or (worth and skip.share * len(skip.source) < fewest):
            self.spared.too_few += work
            return None
        self.spared.skipping += work
        self.spared.sharing += work if step.result.shared else 0
        return skip

    def ran(self, op: Operation, step: Step | None, results: Iterable[object]) -> None:
        """Marks the results of an operation that has run on ordinary tensors."""
        if self.reading:
            return
        if op.func in SETS_FLAG:
            self._end_sharing(op.tensors[0])
            return
        writes = _may_write(op)
        if writes:
            self._forget(op.tensors[0])
            for written in filter(torch.is_tensor, [op.arguments[1].get("out")]):
                self._forget(written)
        for result in results:
            if isinstance(result, Tensor) and not is_pending(result):
                self.note(result, step.result if step else None)
        # A write through a view lands in its base, which the model may keep.
        if step and step.result and step.result.skipped and writes:
            base = base_of(forwarded(op.tensors[0]))
            if base is not None:
                self._skipped[id(base)] = ref(base)

    def note(self, tensor: Tensor, tokens: Tokens | None) -> None:
        """Records that the call has made an ordinary tensor, and what is known of its tokens."""
        elements = forwarded(tensor)
        storage = storage_of(elements)
        if storage is None:
            return
        memory = self._memories.setdefault(storage)
        if memory is None:
            if tokens is None:
                return
            memory = self._memories[storage] = _Memory()
        memory.marks[_geometry(elements)] = tokens
        if tokens and tokens.skipped:
            memory.skipped = True
            self._skipped[id(tensor)] = ref(tensor)

    def shows_node(self, tensor: Tensor) -> None:
        """For a tensor whose `grad_fn` is read. A hook there could miss what passes by as rows."""
        skipped = self._skipped.get(id(tensor))
        if skipped and skipped() is tensor and tensor.requires_grad:
            self.stop(Why.READ, "grad_fn")

    def stop(self, why: Why, operation: str = "") -> None:
        """Goes on as the plain loop does, since the rule is broken. Raises if it is too late."""
        if self.reading:
            return
        self.reading = Reading(why, operation, self._info.running())
        self.forget_values()
        if self.altered:
            raise UnifreezeError(
                f"This call has skipped padding, as earlier ones of its kind could, but here "
                f"{self.reading}. Pass skip_padding=False."
            )

    def forget_values(self) -> None:
        """Has the graph compute anew whatever it holds without its masked positions."""
        for node in self.spoiled:
            node.value = None
        self.spoiled = []

    def finish(self, outputs: Sequence[Tensor], use: Outputs) -> None:
        """Ends the call, once all else of ours has let go of its tensors."""
        self._rules = TokenRules({}, _elements)
        late = [tensor for tensor in outputs if is_pending(tensor)]
        marked = [(each, self.mark_of(each)) for each in outputs if not is_pending(each)]
        returned = [(tensor, mark) for tensor, mark in marked if mark and mark.skipped]
        if not self.reading and self._is_any_kept(outputs):
            gc.collect()  # a cycle of garbage keeps nothing
            if self._is_any_kept(outputs):
                self.stop(Why.KEPT)
        if use is Outputs.READ and (returned or (late and not self._graph_is_exact)):
            self.stop(Why.RETURNED)
        unguarded = returned and not any(tensor.requires_grad for tensor, _ in returned)
        if use is Outputs.IGNORED and unguarded and not self.positions.is_padded_on_right:
            self.stop(Why.UNGUARDED)
        for pending in late:
            pending._node.tokens = None
        if use is Outputs.IGNORED and not self.reading:
            for tensor, mark in returned:
                _guard(tensor, mark)

    def mark_of(self, tensor: Tensor) -> Tokens | None:
        """What is known of a tensor's tokens, or None if it has none."""
        if id(tensor) in self._info.tensors:
            return None
        if is_pending(tensor):
            return tensor._node.tokens
        tensor = forwarded(tensor)
        storage = storage_of(tensor)
        if storage is None or storage not in self._memories:
            self._meet(tensor, storage)
            return None
        memory = self._memories[storage]
        if memory is None:
            return None
        geometry = _geometry(tensor)
        if memory.skipped and geometry not in memory.marks:
            self.stop(Why.READ, "a view of memory that was written to")
        return memory.marks.get(geometry)

    def _meet(self, tensor: Tensor, storage: UntypedStorage | None) -> None:
        """Meets a tensor that no watched operation has made: TorchScript or a thread may have."""
        is_from_numpy = storage is not None and not storage.resizable()
        if self.reached_product and not (is_from_numpy or self._info.holds(tensor)):
            self.stop(Why.UNSEEN)
        self.note(tensor, None)

    def _memory_of(self, tensor: Tensor) -> _Memory | None:
        storage = storage_of(forwarded(tensor))
        return None if storage is None else self._memories.get(storage)

    def _forget(self, tensor: Tensor) -> None:
        if memory := self._memory_of(tensor):
            memory.marks.clear()

    def _end_sharing(self, tensor: Tensor) -> None:
        """For a tensor whose gradient the model asks for, which must stay each example's own."""
        if memory := self._memory_of(tensor):
            memory.marks = {
                at: mark and mark._replace(shared=False) for at, mark in memory.marks.items()
            }

    def _is_any_kept(self, outputs: Sequence[Tensor]) -> bool:
        """Whether Python still holds a skipped tensor besides the outputs. Autograd may."""
        returned = {id(each) for tensor in outputs for each in (tensor, forwarded(tensor))}
        return is_any_kept([each for at, each in self._skipped.items() if at not in returned])


def is_worth_following(positions: Positions, row_work: float) -> bool:
    """Whether a batch has enough rows to leave out, if each costs a linear map so much work."""
    worth = _WORTH.get(positions.real.device.type, _WORTH_ELSEWHERE)
    repeated = positions.shared * (positions.batch - 1)
    rows = positions.real.numel() - sum(positions.lengths) + repeated
    return not worth or (rows >= _FEWEST_ROWS and rows * row_work >= worth * _FOLLOWING)


def _reads_no_mask(carry: Carry, marks: Sequence[Tokens | None]) -> bool:
    """Whether no operand could be a mask, whose elements the rule would have to look at."""
    pairs = zip(carry.taken, marks, strict=True)
    return all(not taken.axes or (mark and mark.skipped) for taken, mark in pairs)


def _is_plain(tensor: Tensor) -> bool:
    return is_lazy(tensor) or is_ordinary(tensor)


def _elements(tensor: Tensor) -> Tensor:
    return tensor._tracer.peek(tensor) if is_pending(tensor) else forwarded(tensor)


def _geometry(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _may_write(op: Operation) -> bool:
    name, kwargs = name_of(op.func), op.arguments[1]
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    written = in_place or kwargs.get("inplace") or "out" in kwargs or (op.known and op.known.writes)
    return bool(op.tensors and written)


def _guard(output: Tensor, tokens: Tokens) -> None:
    """Has a gradient that arrives at a masked position of an output raise."""
    if output.grad_fn is None or tokens.fill:
        return
    place = output.output_nr

    def check(gradients: Sequence[Tensor | None]) -> None:
        gradient = gradients[place]
        if gradient is None or not has_storage(gradient):
            return
        masked = ~tokens.positions.real.to(gradient.device)
        arrived = tokens.positions.arranged(gradient, tokens.layout)[masked]
        # An overflow under a scaled loss leaves NaN everywhere, and that step is dropped anyway.
        if arrived.any() and arrived.nan_to_num(0, 0, 0).any():
            raise UnifreezeError(
                "A gradient has arrived at a masked position of the model's output, so the loss "
                "reads padding, which was skipped. Mask it in the loss, or pass skip_padding=False."
            )

    output.grad_fn.register_prehook(check)
