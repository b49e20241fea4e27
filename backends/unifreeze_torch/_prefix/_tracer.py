"""Records the frozen work of one call as a graph, and has it done when its result is needed."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, UntypedStorage

from unifreeze import UnifreezeError
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._devices import seconds_waiting
from unifreeze_torch._internals import unwatched, version_of
from unifreeze_torch._prefix._boundary import BoundaryTracker
from unifreeze_torch._prefix._graph import (
    Arguments,
    Autocast,
    Handle,
    Keys,
    Node,
    Op,
    Tape,
    TensorMeta,
    ancestry,
    plan_op,
    unobserved,
)
from unifreeze_torch._prefix._keys import key_constants
from unifreeze_torch._prefix._lazy_tensor import (
    LazyTensor,
    is_lazy,
    is_pending,
    lazy_tensor,
    materialize,
    materialize_group,
    sharers,
    stand_for,
)
from unifreeze_torch._prefix._lookup import Lookup
from unifreeze_torch._prefix._model_info import ModelInfo
from unifreeze_torch._prefix._op_table import Func, KnownOp
from unifreeze_torch._prefix._padding import Why
from unifreeze_torch._prefix._provenance import CONSTANT, DATA, Provenance, storage_of
from unifreeze_torch._prefix._serialize import content_digest
from unifreeze_torch._prefix._settings import Settings
from unifreeze_torch._prefix._tokens import Step

_REMEMBERED = 20_000  # ops
_MOST_HELD = 2**29  # bytes of tensors that eager code would have let go, and graphs still read
_LIGHT = 1  # multiplications for each element of a result, as in an outer product
_EMBEDDING = torch.nn.functional.embedding


class OpPlans:
    """The ops that have been planned, by their function, arguments and operands' metas."""

    def __init__(self) -> None:
        self.planned: dict[Hashable, Op | None] = {}
        self.numbers: dict[Hashable, int] = {}

    def make_room(self) -> None:
        if len(self.planned) >= _REMEMBERED:
            self.planned, self.numbers = {}, {}


@dataclass(eq=False)
class Tracer:
    """Makes the lazy tensors of one call of a model, and materializes them."""

    info: ModelInfo
    provenance: Provenance
    lookup: Lookup
    plans: OpPlans
    boundary: BoundaryTracker
    replays: bool = False  # `_stock_layers.py` may stand in for the calls of layers

    def __post_init__(self) -> None:
        self._batch = self.provenance.batch
        self._settings = Settings.now()
        self._finished = False
        self._leaves: dict[tuple[int, int | None], Node] = {}
        self._read: set[UntypedStorage] = set()  # the memory of those
        self._exposed = False  # one of those is an input that NumPy may write to
        self._handles: list[Handle] = []
        self._held = 0
        self._lock = threading.RLock()  # the model may hand a tensor to another thread

    def record(
        self,
        func: Func,
        known: KnownOp,
        arguments: Arguments,
        tensors: Sequence[Tensor],
        words: list[object],
        step: Step | None,
    ) -> object:
        """Adds an operation to the graph, and gives its lazy result. None if it must run now.

        `tensors` and `words` are its arguments as `take_apart` lists them. `step` is what it
        does with the tokens of a padded call.
        """
        data: list[int] = []  # the places of the operands that depend on the batch
        parents: list[Node] = []
        kept = self.info.leaves
        for place, tensor in enumerate(tensors):
            if node := kept.get(id(tensor)):
                words += (node.meta, CONSTANT)
            elif is_lazy(tensor):
                if tensor._tracer is not self or tensor._elements is not None:
                    return None
                node = tensor._node
                assert node.op is not None
                data.append(place)
                words += (node.op.number, node.pick)
            else:
                origin = self.provenance.of(tensor)
                if origin > DATA or not is_ordinary(tensor):
                    return None
                if origin is DATA:
                    data.append(place)
                node = Node(TensorMeta.of(tensor, None), None, ())
                words += (node.meta, origin)
            parents.append(node)
        if not data or self._held > _MOST_HELD:
            return None
        if self._exposed and any(map(self._was_written, tensors)):
            self.flush()
            return None
        if torch.get_default_dtype() is not self._settings.default_dtype:
            return None
        autocast = _autocast_for(tensors[data[0]])
        key = func, self._batch, autocast, self._settings.default_dtype, *words
        plans = self.plans
        op = plans.planned.get(key)
        if op is None and key not in plans.planned:
            plans.make_room()
            self.lookup.booked -= seconds_waiting(tensors[data[0]].device)  # as a trial may have to
            metas = list(map(self._meta_of, tensors))
            op = plan_op(
                func, known, arguments, metas, tensors, self._batch, autocast, plans.numbers
            )
            if op and any(op.axes[place] is None for place in data):
                op = None
            plans.planned[key] = op
        if op is None or (op.work and Settings.now() != self._settings):
            return None
        first = tensors[0]
        if op.same:
            return first
        if op.writes and not self._may_rewrite(first):
            return None
        for place, node in enumerate(parents):
            axis = op.axes[place]
            if node.op is None and (node.value is None or axis is not None):
                parents[place] = self._leaf(tensors[place], node, axis)
        return self._results(op, parents, first, step)

    def circumstances(self, x: LazyTensor) -> Hashable:
        """All that decides how an operation on a lazy tensor and frozen values is recorded."""
        return x._node.meta, self._batch, _autocast_for(x), self._settings

    def replay(self, tape: Tape, source: Node) -> LazyTensor:
        """Adds a tape's ops to the graph, and gives the last one's lazy result."""
        nodes = [source]
        for op, operands in tape:
            parents = [nodes[each] if isinstance(each, int) else each for each in operands]
            nodes.append(self._node(op, parents))
        return self._lazy(nodes[-1])

    def value(self, tensor: LazyTensor) -> Tensor:
        """A lazy tensor's elements, only to be read. It stays lazy where that is safe."""
        root = tensor._node.root
        if root and root.source is not None:
            return materialize(tensor)
        return self._value(tensor._node)

    def peek(self, tensor: LazyTensor) -> Tensor:
        """A lazy tensor's elements for a rule to look at. That is no end of the prefix."""
        with self._lock, unobserved(), torch.no_grad(), self._settings.applied():
            return self.lookup.executor.value(tensor._node, self._batch)

    def materialize(self, tensor: Tensor) -> None:
        with self._lock:
            if not is_pending(tensor):
                return
            padding = self.lookup.padding
            marks = [(each, each._node.tokens) for each in sharers(tensor._node) if padding]
            base = materialize_group(tensor, self._value)
            with unwatched():
                self.provenance.mark(base, DATA)
                for each, tokens in marks:
                    assert padding is not None
                    padding.note(each, tokens)

    def reads(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the graph reads the memory of any of these."""
        return bool(self._read) and not self._read.isdisjoint(map(storage_of, tensors))

    def flush(self, spared: Sequence[Tensor] = ()) -> None:
        """Materializes every lazy tensor, since what they read may now change."""
        spared_ids = set(map(id, spared))
        for handle in self._handles:
            tensor = handle.tensor()
            if tensor is not None and id(tensor) not in spared_ids:
                self.materialize(tensor)
        self._handles = []
        self._leaves = {}
        self._read = set()
        self._held = 0
        self._exposed = False

    def regroup(self, batch: int) -> None:
        """Goes on with another size of batch, as after two were joined for a siamese model."""
        if self.lookup.padding:
            self.lookup.padding.stop(Why.READ, "a join of two batches")
        self.flush()
        self._batch = self.provenance.batch = batch
        self.lookup.regroup(batch)

    def finish(self, spared: Sequence[Tensor]) -> None:
        """Ends the call. `spared` tensors are seldom read, and stay lazy on copied inputs."""
        self.flush(spared)
        self.lookup.finish()
        self._finished = True
        done: set[Node] = set()
        with unobserved():
            for tensor in filter(is_pending, spared):
                tensor.__class__ = LazyTensor
                order = ancestry(tensor._node, done.__contains__)
                for leaf in (node for node in order if node.op is None and node not in done):
                    if not leaf.weight:
                        leaf.value = leaf.value.clone()
                        leaf.source = None
                    leaf.version = None
                done.update(order)
            key_constants(node for node in done if node.weight)

    def _value(self, node: Node) -> Tensor:
        with self._lock, unobserved(), torch.no_grad(), self._settings.applied():
            if self._finished:
                _require_unchanged(node)
            elif node.worth_caching:
                self.boundary.ended(node.weight)
            return self.lookup.value(node)

    def _was_written(self, tensor: Tensor) -> bool:
        """Whether it is or views an input that NumPy has written to since its first use."""
        if is_lazy(tensor):
            leaf = tensor._node.root
        else:
            axes = range(tensor.ndim)
            leaf = next(filter(None, (self._leaves.get((id(tensor), a)) for a in axes)), None)
        if leaf is None or leaf.source is None:
            return False
        return content_digest(leaf.source.contiguous()) != content_digest(leaf.value.contiguous())

    def _may_rewrite(self, tensor: Tensor) -> bool:
        """Whether a write in place can be recorded, as no other tensor could see it."""
        if not is_lazy(tensor):
            return False
        node = tensor._node
        return (node.root or node).op is not None and len(sharers(node)) == 1

    def _meta_of(self, tensor: Tensor) -> tuple[TensorMeta, bool]:
        if is_lazy(tensor):
            return tensor._node.meta, True
        by_example = self.provenance.of(tensor) is DATA and self.provenance.has_examples(tensor)
        return TensorMeta.of(tensor, 0 if by_example else None), False

    def _leaf(self, tensor: Tensor, node: Node, axis: int | None) -> Node:
        """The node for an ordinary tensor, whose examples are taken on this axis.

        `node` has its meta without an axis, and becomes that leaf if there is none yet.
        """
        info = self.info
        key = id(tensor), axis
        if key in self._leaves:
            return self._leaves[key]
        if axis is not None:
            node = Node(node.meta._replace(axis=axis), None, ())
        node.value = tensor
        node.weight = info.path_of(tensor)
        node.when = len(self._handles) + 1 if node.weight else 0
        if info.keeps_leaves and axis is None and id(tensor) in info.tensors:
            return info.leaves.setdefault(id(tensor), node)
        storage = tensor.untyped_storage()
        if not node.weight and self._leaves:
            self._held += tensor.nbytes
        if not (node.weight or storage.resizable() or info.keeps_leaves):
            node.value = tensor.clone()  # NumPy holds it too, and writes unseen
            if self.provenance.of(tensor) is not DATA:
                return node
            node.source = tensor
            self._exposed = True
        elif not tensor.is_inference():
            node.version = version_of(tensor)
        self._leaves[key] = node
        self._read.add(storage)
        return node

    def _node(self, op: Op, parents: list[Node]) -> Node:
        self.boundary.traced += op.work
        assert op.results[0] is not None
        node = Node(op.results[0], op, parents)
        if op.work > _LIGHT * prod(node.meta.shape):
            node.heavy = True
        if op.views:
            node.root = parents[0].root or parents[0]
        elif node.weight and op.func is not _EMBEDDING:  # a table is no slower than the cache
            node.worth_caching = True
        return node

    def _results(self, op: Op, parents: list[Node], first: Tensor, step: Step | None) -> object:
        """Makes an op's node, and gives its lazy tensor, or a container of several."""
        node = self._node(op, parents)
        if step:
            self._follow_tokens(node, step)
        if op.writes:
            assert is_lazy(first)
            first._node.holder = None
            stand_for(first, node)
            return first
        if op.pack is None:
            return self._lazy(node)
        node.several = True
        return op.pack(
            [self._pick(node, at, meta) if meta else None for at, meta in enumerate(op.results)]
        )

    def _follow_tokens(self, node: Node, step: Step) -> None:
        assert step.carry is not None and self.lookup.padding is not None
        node.step = step
        node.tokens = step.result
        if step.result and step.result.skipped:
            node.by_token = True
        if step.keeps_width or step.positions is not self.lookup.padding.positions:
            node.keeps_width = True
        for parent, taken in zip(node.parents, step.carry.taken, strict=True):
            # Its graph has worked on all of an axis that only now turns out to hold tokens.
            if parent.by_token and taken.axes != (
                parent.tokens.layout.axes if parent.tokens else ()
            ):
                node.keeps_width = True

    def _pick(self, several: Node, place: int, meta: TensorMeta) -> LazyTensor:
        node = Node(meta, several.op, [several])
        node.root = several.root
        node.pick = place
        node.tokens = several.tokens
        return self._lazy(node)

    def _lazy(self, node: Node) -> LazyTensor:
        tensor = lazy_tensor(node, self)
        self._handles.append(tensor._handle)
        return tensor


def _autocast_for(tensor: Tensor) -> Autocast:
    device = "cpu" if tensor.is_cpu else tensor.device.type
    is_available = device == "cpu" or torch.amp.is_autocast_available(device)
    if is_available and torch.is_autocast_enabled(device):
        return device, torch.get_autocast_dtype(device)
    return None


def _require_unchanged(node: Node) -> None:
    for leaf in ancestry(node, lambda each: each.value is not None and each.rows is None):
        if leaf.op is None and leaf.weight and leaf.keys != Keys(content_digest(leaf.value)):
            raise UnifreezeError(
                "The keys and values that an earlier call returned were never computed, and "
                f'"{leaf.weight}" has changed since. Read them before that, or pass cache="off".'
            )
