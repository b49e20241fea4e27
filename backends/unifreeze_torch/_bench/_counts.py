"""What a step costs, seen from inside autograd and the dispatcher."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import GradientEdge, Node, saved_tensors_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from unifreeze.backend import ByValue, Cost, Held, Item, Meter, Profile, Value, leaves_in
from unifreeze.backend._meter import growth
from unifreeze_torch._bench._by_value import ValueTracker, storages_of
from unifreeze_torch._bench._operations import Operations, tensors_in
from unifreeze_torch._devices import wait_for
from unifreeze_torch._internals import (
    BACKWARD_PASS,
    REFUSAL_OF_HOOKS,
    Patch,
    backward_graph,
    base_of,
    compiler_is_loaded,
    graphs_compiled,
    sparse_values,
)

Outputs = Sequence[Tensor | GradientEdge]  # from which a backward pass begins

_STRAY_FLAG = (
    "An input or an activation requires a gradient that the step never reads. Take out its "
    "requires_grad_(), or call disable_input_require_grads() on a transformers model. If you need "
    "that gradient, return it from the step."
)


class TorchMeter(Meter):
    def __init__(self, items: Sequence[Item] = ()) -> None:
        self._items = items

    def knowing(self, items: Sequence[Item]) -> Meter:
        return TorchMeter(items)

    def observe(self, native: nn.Module, step: Callable[[], object]) -> Cost:
        sizes: list[int] = []
        reached: set[int] = set()
        optimizers: set[Optimizer] = set()
        operations = Operations()

        def note(leaf: Tensor, grad: Tensor | None) -> None:
            if grad is not None:
                sizes.append((sparse_values(grad) if grad.is_sparse else grad).nbytes)
                reached.add(id(leaf))

        def watching(outputs: Outputs) -> ExitStack:
            stack = ExitStack()
            for leaf in _leaves(outputs):
                stack.enter_context(leaf.register_hook(partial(note, leaf)))
            stack.enter_context(operations)
            return stack

        before = graphs_compiled()
        with (
            _around_backward(watching),
            register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.add(optimizer)),
        ):
            step()
        gradients = [_held(p, p) for p in native.parameters() if id(p) in reached]
        state = [
            # LBFGS files the state of all its values under the first.
            _held(owner if tensor.shape == getattr(owner, "shape", None) else optimizer, tensor)
            for optimizer in optimizers
            for owner, slots in optimizer.state.items()
            for tensor in filter(torch.is_tensor, leaves_in(slots))
        ]
        return Cost(
            operations.backward_flops,
            "backward FLOPs",
            sum(sizes),
            graphs_compiled() - before,
            gradients,
            state if optimizers else None,
        )

    def profile(self, native: nn.Module, step: Callable[[], object]) -> Profile:
        tracker = ValueTracker(self._items)
        operations = Operations(tracker)
        kept = _Kept(native, tracker.path_of)

        def watching(outputs: Outputs) -> AbstractContextManager[None]:
            kept.count(operations)
            nodes = _nodes(outputs)
            tracker.mark(nodes, tensors_in(outputs))
            return tracker.backward_pass(nodes)

        @contextmanager
        def watched() -> Iterator[None]:
            # A compiled graph hides its operations, so the model runs as it is written.
            eager = torch.compiler.set_stance("force_eager") if compiling else nullcontext()
            with eager, _around_backward(watching), operations:
                yield

        def alive() -> Counter[tuple[str, str]]:
            found = Counter({("nodes", path): n for path, n in tracker.nodes_alive().items()})
            for storage in operations.alive():
                found["bytes", tracker.path_of(storage)] += storage.nbytes()
            return found

        compiling = compiler_is_loaded()
        with watched():
            seen = kept.during(lambda: tracker.note_read(tensors_in(step())))
        why = "torch.func does not show what it keeps for the backward pass."
        activations, notes = (kept.most.total(), ()) if seen else (None, (why,))
        profile = Profile(operations.forward_flops, activations, operations.peak_bytes, notes)
        if not self._items:
            return profile
        tracker.count_backward()
        counts, tracker.counts = tracker.counts, ByValue()  # the further steps add nothing to them
        counts.activation_bytes.update(kept.most)
        with watched():
            grown = +growth(step, alive)
        for (kind, path), number in grown.items():
            (counts.retained_nodes if kind == "nodes" else counts.retained_bytes)[path] = number
        return replace(
            profile,
            notes=(*notes, _STRAY_FLAG) if counts.needless_work else notes,
            retained_bytes=counts.retained_bytes.total(),
            retained_nodes=counts.retained_nodes.total(),
            by_value=counts,
        )

    def wait(self, values: Sequence[Value]) -> None:
        wait_for(values[0].native.device)


class _Saved:
    """A tensor that autograd has saved. It lives as long as the graph that holds it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()  # a saved output would else keep its own graph alive
        base = tensor if base_of(tensor) is None else base_of(tensor)
        self.is_weight = isinstance(base, torch.nn.Parameter)


class _Kept:
    """What autograd holds when a backward pass begins, other than the model's own tensors."""

    def __init__(self, model: nn.Module, path_of: Callable[[UntypedStorage], str]) -> None:
        self._model = model
        self._path_of = path_of
        self.most: Counter[str] = Counter()  # by the path of the last value on each one's way
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def during(self, step: Callable[[], object]) -> bool:
        """Runs a step, and says whether it could be watched."""
        hooks = saved_tensors_hooks(self._pack, lambda saved: saved.tensor)
        refused = False
        disable = torch.autograd.graph.disable_saved_tensors_hooks

        def stepping_aside(message: str) -> object:  # torch.func raises under such hooks
            nonlocal refused
            refused = True
            stack.close()
            return disable(message)

        with ExitStack() as stack:
            stack.enter_context(hooks)
            with Patch(REFUSAL_OF_HOOKS, lambda _: stepping_aside):
                step()
        return not refused

    def count(self, operations: Operations) -> None:
        own = itertools.chain(self._model.parameters(), self._model.buffers())
        weights = {id(storage) for tensor in own for storage in storages_of(tensor)}
        sizes: dict[UntypedStorage, int] = {}
        for saved in [saved for saved in self._saved if not saved.is_weight]:
            for storage in storages_of(saved.tensor):
                if id(storage) not in weights:
                    # A batch may be a view of a whole data set, which the step did not make.
                    whole = operations.made(storage) or saved.tensor.layout != torch.strided
                    size = storage.nbytes() if whole else saved.tensor.nbytes
                    sizes[storage] = max(sizes.get(storage, 0), size)
        if sum(sizes.values()) > self.most.total():
            self.most = Counter()
            for storage, size in sizes.items():
                self.most[self._path_of(storage)] += size

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        self._saved.add(saved)
        return saved


def _around_backward(context: Callable[[Outputs], AbstractContextManager[object]]) -> Patch:
    """Runs each backward pass in a context that is made from its outputs."""

    def wrap(run: Callable[..., object]) -> Callable[..., object]:
        def watched(outputs: Outputs, *args: object, **options: object) -> object:
            with context(outputs):
                return run(outputs, *args, **options)

        return watched

    return Patch(BACKWARD_PASS, wrap)  # which is behind `backward` and `grad`, however imported


def _nodes(outputs: Outputs) -> list[Node]:
    return backward_graph(out.grad_fn if isinstance(out, Tensor) else out.node for out in outputs)


def _leaves(outputs: Outputs) -> list[Tensor]:
    """Every tensor that the graph behind the outputs would give a gradient."""
    variables = (getattr(node, "variable", None) for node in _nodes(outputs))
    return [tensor for tensor in variables if tensor is not None and tensor.requires_grad]


def _held(owner: object, tensor: Tensor) -> Held:
    return Held(id(owner), tuple(tensor.shape), tensor.numel() * tensor.element_size())
