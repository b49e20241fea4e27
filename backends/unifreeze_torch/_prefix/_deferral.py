"""Writing down the frozen work of one call, and doing it when its result is needed."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unifreeze import UnifreezeError
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._prefix._contents import content_digest
from unifreeze_torch._prefix._deferred import (
    Deferred,
    deferred,
    is_deferred,
    is_waiting,
    make_real,
    sharers,
    stand_for,
)
from unifreeze_torch._prefix._lookup import Lookup
from unifreeze_torch._prefix._operations import Known
from unifreeze_torch._prefix._origins import CONSTANT, DATA, Origins, storage_of
from unifreeze_torch._prefix._recipes import (
    Form,
    Handle,
    Node,
    Step,
    ancestry,
    plan_step,
    unobserved,
)
from unifreeze_torch._prefix._survey import Survey

_REMEMBERED = 20_000  # steps
_MOST_HELD = 2**29  # bytes of tensors that eager code would have let go, and recipes still read
_EMBEDDING = torch.nn.functional.embedding
_steps: dict[Any, Step | None] = {}


class Deferral:
    """`ended` is told of each node with frozen work in it that something needs."""

    def __init__(
        self,
        survey: Survey,
        origins: Origins,
        lookup: Lookup,
        batch: int,
        ended: Callable[[Node], None],
    ) -> None:
        self._survey, self._origins, self._lookup, self._batch = survey, origins, lookup, batch
        self._ended: Callable[[Node], None] | None = ended
        self._leaves: dict[Any, Node] = {}
        self._read: set[Any] = set()  # the memory of those
        self._versions: list[tuple[Any, int]] = []
        self._handles: list[Handle] = []
        self._held = 0
        self._lock = threading.RLock()  # the model may hand a tensor to another thread

    def defer(
        self, func: Any, known: Known, arguments: Any, tensors: Sequence[Any], words: list[Any]
    ) -> Any:
        """The result as deferred tensors, or None if the operation must run now."""
        data: list[int] = []  # the places of the operands that depend on the batch
        kept = self._survey.leaves
        for place, tensor in enumerate(tensors):
            if id(tensor) in kept:
                words += (*kept[id(tensor)].form[:4], CONSTANT)
            elif is_deferred(tensor):
                if tensor._owner is not self or tensor._real is not None:
                    return None
                data.append(place)
                node = tensor._node
                words += (node.step.number, node.pick)
            elif (origin := self._origins.of(tensor)) > DATA or not is_ordinary(tensor):
                return None
            else:
                data += [place] * origin
                words += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, origin)
        if not data or self._held > _MOST_HELD:
            return None
        autocast = torch._C._is_any_autocast_enabled() and _autocast_for(tensors[data[0]])
        key = func, self._batch, autocast, torch.get_default_dtype(), *words
        if (step := _steps.get(key, _steps)) is _steps:
            if len(_steps) >= _REMEMBERED:
                _steps.clear()
            forms = list(map(self._form_of, tensors))
            step = plan_step(func, known, arguments, forms, tensors, self._batch, autocast or None)
            step = _steps[key] = None if step and None in map(step.axes.__getitem__, data) else step
        if not isinstance(step, Step):
            return None
        first = tensors[0]
        if step.same or (step.writes and not self._may_rewrite(first)):
            return first if step.same else None
        parents = [
            tensor._node if is_deferred(tensor) else self._leaf(tensor, step.axes[place])
            for place, tensor in enumerate(tensors)
        ]
        return self._results(step, parents, first)

    def value(self, tensor: Any) -> Tensor:
        """Its elements, only to be read."""
        return self._value(tensor._node)

    def realize(self, tensor: Any) -> None:
        with self._lock:
            if is_waiting(tensor):
                base = make_real(tensor, self._value)
                with torch._C.DisableTorchFunction():
                    self._origins.mark(base, DATA)

    def reads(self, tensors: Sequence[Any]) -> bool:
        return bool(self._read) and not self._read.isdisjoint(map(storage_of, tensors))

    def settle(self, spared: Sequence[Any] = ()) -> None:
        """Makes every deferred tensor real, since what they read may now change."""
        spared_ids = set(map(id, spared))
        for handle in self._handles:
            if (tensor := handle.tensor()) is not None and id(tensor) not in spared_ids:
                self.realize(tensor)
        self._handles, self._leaves, self._read, self._held = [], {}, set(), 0
        self._versions = []

    def regroup(self, batch: int) -> None:
        """From here on the batch has another size, as after two were joined for a siamese model."""
        self.settle()
        self._batch = self._origins.batch = batch
        self._lookup.regroup(batch)

    def finish(self, spared: Sequence[Any]) -> None:
        """`spared` tensors are seldom read, so they stay deferred, on copies of the inputs."""
        self.settle(spared)
        self._lookup.finish()
        self._ended, done = None, set[Node]()
        with unobserved():
            for tensor in filter(is_waiting, spared):
                tensor.__class__ = Deferred
                order = ancestry(tensor._node, done.__contains__)
                for leaf in (node for node in order if node.step is None and node not in done):
                    if leaf.weight:
                        leaf.digest = leaf.digest or content_digest(leaf.value)
                    else:
                        leaf.value = leaf.value.clone()
                done.update(order)

    def _value(self, node: Node) -> Tensor:
        with self._lock, unobserved(), torch.no_grad():
            if self._ended is None:
                _require_unchanged(node)
            elif any(tensor._version != version for tensor, version in self._versions):
                raise UnifreezeError(
                    "Another thread, or TorchScript, wrote to a frozen tensor in the middle of a "
                    'call that had used it. Pass cache="off", and set UNIFREEZE_KERNELS=plain.'
                )
            elif node.worth:
                self._ended(node)
            return self._lookup.value(node)

    def _may_rewrite(self, tensor: Any) -> bool:
        """A write in place is a new recipe for the same tensor, if no other could see it."""
        if not is_deferred(tensor):
            return False
        node = tensor._node
        return (node.root or node).step is not None and len(sharers(node)) == 1

    def _form_of(self, tensor: Any) -> tuple[Form, bool]:
        if is_deferred(tensor):
            return tensor._node.form, True
        by_example = self._origins.of(tensor) is DATA and self._origins.has_examples(tensor)
        return Form.of(tensor, 0 if by_example else None), False

    def _leaf(self, tensor: Any, axis: int | None) -> Node:
        node = self._survey.leaves.get(id(tensor)) if axis is None else None
        if (node := node or self._leaves.get((id(tensor), axis))) is None:
            node = Node(Form.of(tensor, axis), None, ())
            node.value, node.weight = tensor, self._survey.path_of(tensor)
            node.when = len(self._handles) + 1 if node.weight else 0
            if self._survey.keeps_leaves and axis is None and id(tensor) in self._survey.tensors:
                self._survey.leaves[id(tensor)] = node
                return node
            storage = tensor.untyped_storage()
            if not node.weight:
                self._held += tensor.nbytes * bool(self._leaves)
                if not storage.resizable() and self._origins.of(tensor) is not DATA:
                    node.value = tensor.clone()  # NumPy holds it too, and writes unseen
                    return node
            self._leaves[id(tensor), axis] = node
            self._read.add(storage)
            if not tensor.is_inference():
                self._versions.append((tensor, tensor._version))
        return node

    def _results(self, step: Step, parents: list[Node], first: Any) -> Any:
        node = Node(None if step.pack else step.results[0], step, parents)
        if step.views:
            node.root = parents[0].root or parents[0]
        elif node.weight and step.func is not _EMBEDDING:  # a table is no slower than the cache
            node.worth = True
        if step.writes:
            first._node.holder = None
            stand_for(first, node)
            return first
        if step.pack is None:
            return self._deferred(node)
        picks = []
        for place, form in enumerate(step.results):
            picks.append(pick := form and Node(form, step, [node]))
            if pick:
                pick.root, pick.pick = node.root, place
        return step.pack([pick and self._deferred(pick) for pick in picks])

    def _deferred(self, node: Node) -> Any:
        tensor = deferred(node, self)
        self._handles.append(tensor._handle)
        return tensor


def _autocast_for(tensor: Tensor) -> Any:
    device = tensor.device.type
    return torch.is_autocast_enabled(device) and (device, torch.get_autocast_dtype(device))


def _require_unchanged(node: Node) -> None:
    for leaf in ancestry(node, lambda each: each.value is not None and each.rows is None):
        if leaf.step is None and leaf.weight and leaf.digest != content_digest(leaf.value):
            raise UnifreezeError(
                "The keys and values that an earlier call returned were never computed, and "
                f'"{leaf.weight}" has changed since. Read them before that, or pass cache="off".'
            )
