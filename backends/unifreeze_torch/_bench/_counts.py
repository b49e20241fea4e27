"""What a step costs, seen from inside autograd and the dispatcher."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, saved_tensors_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from unifreeze.backend import Cost, Held, Meter, Profile, Value, leaves_in
from unifreeze_torch._bench._operations import Operations, storages_of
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


class TorchMeter(Meter):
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
        operations = Operations()
        kept = _Kept(native)
        # A compiled graph hides its operations, so the model runs as it is written.
        compiling = compiler_is_loaded()
        with (
            torch.compiler.set_stance("force_eager") if compiling else nullcontext(),
            _around_backward(lambda outputs: kept.counted(operations)),
            operations,
        ):
            seen = kept.during(step)
        why = "torch.func does not show what it keeps for the backward pass."
        activations, notes = (kept.most, ()) if seen else (None, (why,))
        return Profile(operations.forward_flops, activations, operations.peak_bytes, notes)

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

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.most = 0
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

    @contextmanager
    def counted(self, operations: Operations) -> Iterator[None]:
        self.most = max(self.most, self._bytes(operations))
        yield

    def _bytes(self, operations: Operations) -> int:
        own = itertools.chain(self._model.parameters(), self._model.buffers())
        weights = {id(storage) for tensor in own for storage in storages_of(tensor)}
        sizes: dict[int, int] = {}
        for saved in [saved for saved in self._saved if not saved.is_weight]:
            for storage in storages_of(saved.tensor):
                if id(storage) not in weights:
                    # A batch may be a view of a whole data set, which the step did not make.
                    whole = operations.made(storage) or saved.tensor.layout != torch.strided
                    size = storage.nbytes() if whole else saved.tensor.nbytes
                    sizes[id(storage)] = max(sizes.get(id(storage), 0), size)
        return sum(sizes.values())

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


def _leaves(outputs: Outputs) -> list[Tensor]:
    """Every tensor that the graph behind the outputs would give a gradient."""
    roots = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
    variables = (getattr(node, "variable", None) for node in backward_graph(roots))
    return [tensor for tensor in variables if tensor is not None and tensor.requires_grad]


def _held(owner: object, tensor: Tensor) -> Held:
    return Held(id(owner), tuple(tensor.shape), tensor.numel() * tensor.element_size())
