"""Writing down the frozen work of one call, and doing it when its result is needed."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unifreeze import UnifreezeError
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._internals import unwatched, version_of
from unifreeze_torch._prefix._boundary import Edges
from unifreeze_torch._prefix._graph import (
    Form,
    Handle,
    Node,
    Step,
    ancestry,
    plan_step,
    unobserved,
)
from unifreeze_torch._prefix._lazy_tensor import (
    Deferred,
    deferred,
    is_deferred,
    is_waiting,
    make_real,
    real,
    sharers,
    stand_for,
)
from unifreeze_torch._prefix._lookup import Lookup
from unifreeze_torch._prefix._model_info import Survey
from unifreeze_torch._prefix._op_table import Known
from unifreeze_torch._prefix._provenance import CONSTANT, DATA, Origins, storage_of
from unifreeze_torch._prefix._serialize import content_digest
from unifreeze_torch._prefix._settings import Settings

_REMEMBERED = 20_000  # steps
_MOST_HELD = 2**29  # bytes of tensors that eager code would have let go, and recipes still read
_EMBEDDING = torch.nn.functional.embedding


class Steps:
    """The steps that have been planned, by their operation and the forms of their operands."""

    def __init__(self) -> None:
        self.planned: dict[Any, Step | None] = {}
        self.numbers: dict[Any, int] = {}

    def make_room(self) -> None:
        if len(self.planned) >= _REMEMBERED:
            self.planned, self.numbers = {}, {}


class Deferral:
    """For one call of a model."""

    def __init__(
        self, survey: Survey, origins: Origins, lookup: Lookup, steps: Steps, edges: Edges
    ) -> None:
        self._survey, self._origins, self._lookup = survey, origins, lookup
        self._steps, self._edges = steps, edges
        self._batch, self._settings, self._finished = origins.batch, Settings.now(), False
        self._leaves: dict[Any, Node] = {}
        self._read: set[Any] = set()  # the memory of those
        self._exposed = False  # one of those is an input that NumPy may write to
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
        if self._exposed and any(map(self._was_written, tensors)):
            self.settle()
            return None
        if torch.get_default_dtype() is not self._settings.default_dtype:
            return None
        autocast = _autocast_for(tensors[data[0]])
        key = func, self._batch, autocast, self._settings.default_dtype, *words
        steps = self._steps
        if (step := steps.planned.get(key, steps)) is steps:
            steps.make_room()
            forms = list(map(self._form_of, tensors))
            step = plan_step(
                func, known, arguments, forms, tensors, self._batch, autocast, steps.numbers
            )
            if step and None in map(step.axes.__getitem__, data):
                step = None
            steps.planned[key] = step
        if not isinstance(step, Step) or (step.work and Settings.now() != self._settings):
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
        if (root := tensor._node.root) and root.source is not None:
            return real(tensor)
        return self._value(tensor._node)

    def realize(self, tensor: Any) -> None:
        with self._lock:
            if is_waiting(tensor):
                base = make_real(tensor, self._value)
                with unwatched():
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
        self._exposed = False

    def regroup(self, batch: int) -> None:
        """From here on the batch has another size, as after two were joined for a siamese model."""
        self.settle()
        self._batch = self._origins.batch = batch
        self._lookup.regroup(batch)

    def finish(self, spared: Sequence[Any]) -> None:
        """`spared` tensors are seldom read, so they stay deferred, on copies of the inputs."""
        self.settle(spared)
        self._lookup.finish()
        self._finished, done = True, set[Node]()
        with unobserved():
            for tensor in filter(is_waiting, spared):
                tensor.__class__ = Deferred
                order = ancestry(tensor._node, done.__contains__)
                for leaf in (node for node in order if node.step is None and node not in done):
                    if leaf.weight:
                        leaf.key = leaf.key or content_digest(leaf.value)
                    else:
                        leaf.value, leaf.source = leaf.value.clone(), None
                    leaf.version = None
                done.update(order)

    def _value(self, node: Node) -> Tensor:
        with self._lock, unobserved(), torch.no_grad(), self._settings.applied():
            if self._finished:
                _require_unchanged(node)
            elif node.worth:
                self._edges.ended(node.weight)
            return self._lookup.value(node)

    def _was_written(self, tensor: Any) -> bool:
        """Whether it is or views an input that NumPy has written to since its first use."""
        if is_deferred(tensor):
            leaf = tensor._node.root
        else:
            axes = range(tensor.ndim)
            leaf = next(filter(None, (self._leaves.get((id(tensor), a)) for a in axes)), None)
        if leaf is None or leaf.source is None:
            return False
        return content_digest(leaf.source.contiguous()) != content_digest(leaf.value.contiguous())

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
            if not node.weight and self._leaves:
                self._held += tensor.nbytes
            if not (node.weight or storage.resizable() or self._survey.keeps_leaves):
                node.value = tensor.clone()  # NumPy holds it too, and writes unseen
                if self._origins.of(tensor) is not DATA:
                    return node
                node.source, self._exposed = tensor, True
            elif not tensor.is_inference():
                node.version = version_of(tensor)
            self._leaves[id(tensor), axis] = node
            self._read.add(storage)
        return node

    def _results(self, step: Step, parents: list[Node], first: Any) -> Any:
        self._edges.deferred += step.work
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


def _autocast_for(tensor: Tensor) -> tuple[str, torch.dtype] | None:
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return device, torch.get_autocast_dtype(device)
    return None


def _require_unchanged(node: Node) -> None:
    for leaf in ancestry(node, lambda each: each.value is not None and each.rows is None):
        if leaf.step is None and leaf.weight and leaf.key != content_digest(leaf.value):
            raise UnifreezeError(
                "The keys and values that an earlier call returned were never computed, and "
                f'"{leaf.weight}" has changed since. Read them before that, or pass cache="off".'
            )
