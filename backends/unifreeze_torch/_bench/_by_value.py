"""Which value each of a step's operations belongs to, and which backward work is needless."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import Node

from unifreeze.backend import Item
from unifreeze.backend._meter import Origin, Tally, value_among
from unifreeze_torch._internals import (
    backward_task,
    gradient_hooks,
    is_transformed,
    sparse_indices,
    sparse_values,
)


@dataclass(eq=False)
class _Visit:
    """What a backward pass did at one node of autograd's graph.

    Attributes:
        wanted: Whether anyone has a use for the gradient that arrives there.
        ran: Whether the pass came to it.
        onward: The nodes that it hands gradients to.
        work: Its FLOPs by value.
        recomputed: The values that it ran forward again, as checkpointing does.
        trains: Whether one of those is trainable.
    """

    wanted: bool = False
    ran: bool = False
    onward: list["_Visit"] = field(default_factory=list)
    work: Counter[str] = field(default_factory=Counter)
    recomputed: set[str] = field(default_factory=set)
    trains: bool = False


@dataclass(eq=False)
class _Mark:
    """Lives as long as a node of autograd's graph, which takes no weak reference itself."""

    path: str


class ValueTracker(Tally):
    """Is told of each operation and each backward pass. It keeps no tensor alive."""

    def __init__(self, items: Sequence[Item]) -> None:
        super().__init__(items)
        self._origins: WeakKeyDictionary[UntypedStorage, Origin] = WeakKeyDictionary()
        for item in items:
            tensor = item.value.native
            if torch.is_tensor(tensor) and item.value.shape is not None:
                for storage in storages_of(tensor):
                    self._origins[storage] = Origin(0, item.path, is_value=True)
        self._marks: WeakSet[_Mark] = WeakSet()
        self._visits: list[_Visit] = []
        self._visit = _Visit()  # the one that is running
        # The gradients of leaves that are no Parameter, such as inputs, until they are read.
        self._unread: WeakKeyDictionary[UntypedStorage, list[_Visit]] = WeakKeyDictionary()

    def path_of(self, storage: UntypedStorage) -> str:
        return self._origins[storage].path if storage in self._origins else ""

    def mark(self, nodes: Sequence[Node], results: Sequence[Tensor]) -> None:
        """Follows the lives of the nodes behind some results, such as a loss."""
        path = next((self.path_of(s) for tensor in results for s in storages_of(tensor)), "")
        for node in nodes:
            notes = cast(dict[str, _Mark], node.metadata)  # which torch annotates as a method
            self._marks.add(notes.setdefault("unifreeze", _Mark(path)))

    def nodes_alive(self) -> Counter[str]:
        return Counter(mark.path for mark in self._marks)

    def note(
        self, name: str, given: Sequence[Tensor], made: Sequence[UntypedStorage], flops: int
    ) -> None:
        """Counts an operation on some tensors, which made new storages for its results."""
        operands = [self._origins.get(s) for tensor in given for s in storages_of(tensor)]
        if backward_task() == -1:
            if name != "zero_":
                self.note_read(given)
            largest = max((storage.nbytes() for storage in made), default=0)
            origin = self.count_forward(operands, flops, largest)
        else:
            origin = self.follow(operands, flops)
            path, visit = self.in_product(value_among(operands)), self._visit
            if path and flops:
                visit.work[path] += flops
            if torch.is_grad_enabled():
                visit.recomputed.add(path)
                visit.trains |= any(isinstance(t, nn.Parameter) and t.requires_grad for t in given)
        self._origins.update(dict.fromkeys(made, origin))

    def note_read(self, tensors: Sequence[Tensor]) -> None:
        """If gradients are among these tensors, the work behind them was wanted."""
        for tensor in tensors if self._unread else ():
            for storage in storages_of(tensor):
                for visit in self._unread.pop(storage, ()):
                    visit.wanted = True

    @contextmanager
    def backward_pass(self, nodes: Sequence[Node]) -> Iterator[None]:
        """Watches a pass over some nodes. A pass within a pass is the work of the outer node."""
        if backward_task() != -1:
            yield
            return
        visits = {node: _Visit() for node in nodes}
        self._visits += visits.values()
        leaves: dict[_Visit, Tensor] = {}
        with ExitStack() as stack:
            for node, visit in visits.items():
                visit.onward = [visits[each] for each, _ in node.next_functions if each is not None]
                leaf = getattr(node, "variable", None)
                if leaf is not None and (isinstance(leaf, nn.Parameter) or gradient_hooks(leaf)):
                    visit.wanted = True
                    continue
                if leaf is not None:
                    leaves[visit] = leaf
                stack.enter_context(node.register_prehook(partial(self._begin, visit)))
            yield
        for visit, leaf in leaves.items():
            if not visit.ran:  # the caller has named the gradients that it wants
                visit.wanted = True
            elif leaf.grad is not None:
                for storage in storages_of(leaf.grad):
                    self._unread.setdefault(storage, []).append(visit)

    def count_backward(self) -> None:
        """Counts the passes so far. A checkpointed segment that trains is needed as a whole."""
        feeding: dict[_Visit, list[_Visit]] = {visit: [] for visit in self._visits}
        for visit in self._visits:
            for following in visit.onward:
                feeding[following].append(visit)
        needed = set()
        waiting = [visit for visit in self._visits if visit.wanted or visit.trains]
        while waiting:
            visit = waiting.pop()
            if visit not in needed:
                needed.add(visit)
                waiting += feeding[visit]
        excused = {path for visit in self._visits if visit.trains for path in visit.recomputed}
        for visit in self._visits:
            self.counts.backward_work.update(visit.work)
            if visit not in needed:
                idle = {path: flops for path, flops in visit.work.items() if path not in excused}
                self.counts.needless_work.update(idle)

    def _begin(self, visit: _Visit, gradients: object) -> None:
        self._visit = visit
        visit.ran = True


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    if tensor.is_sparse:
        return [sparse_indices(tensor).untyped_storage(), sparse_values(tensor).untyped_storage()]
    dense = tensor.layout == torch.strided and not is_transformed(tensor)
    return [tensor.untyped_storage()] if dense else []
