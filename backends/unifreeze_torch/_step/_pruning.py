"""A backward pass that starts at the first trainable value.

A model may ask for the gradient of an activation, as transformers does of its embeddings under
gradient checkpointing. No flag is cleared here. But once nobody holds that tensor, and nothing
listens on the way to it, its gradient can never be seen, and `backward` leaves it out.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from unifreeze_torch._patches import Patch
from unifreeze_torch._step._lean import Lean
from unifreeze_torch._step._segments import segments, watching_segments

_HEARD = "unifreeze.heard"
_open: list["Pruning"] = []


class Pruning:
    def __init__(self) -> None:
        self.pruned = False
        self._unwinding = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """Around both passes."""
        before, segments.unwinder = segments.unwinder, self._unwinds
        _open.append(self)
        try:
            with watching_segments(), _BACKWARD, _HOOKS, _RETAINED:
                yield
        finally:
            _open.remove(self)
            segments.unwinder = before

    def notes(self) -> list[str]:
        sentence = "The backward pass leaves out the gradient of an activation that nothing reads."
        return [sentence] * self.pruned

    def _unwinds(self, inputs: Sequence[Any]) -> bool:
        """One reentrant segment would forbid leaving anything out, so none may follow a flag."""
        roots = [t for t in inputs if torch.is_tensor(t) and t.requires_grad]
        if roots and not self._unwinding and torch.is_grad_enabled():
            leaves = (n.variable for n in _graph(roots) if hasattr(n, "variable"))
            self._unwinding = not all(isinstance(leaf, nn.Parameter) for leaf in leaves)
        return self._unwinding and torch.is_grad_enabled()


class Occasional(Pruning):
    """For a trainer, in whose smallest steps a look at the graph would show."""

    _hooks = -1

    def now(self) -> AbstractContextManager[None]:
        """It looks at first, for as long as it finds something, and after any hook is added."""
        hooks, self._hooks = self._hooks, RemovableHandle.next_id
        return self.active() if self.pruned or hooks != self._hooks else nullcontext()


def _graph(roots: Sequence[Any]) -> dict[Any, list[Any]]:
    """Each node of a backward pass, with those that hand it gradients."""
    edges = (torch.autograd.graph.get_gradient_edge(root).node for root in roots)
    graph: dict[Any, list[Any]] = {node: [] for node in edges}
    waiting = list(graph)
    while waiting:
        for below, _ in (node := waiting.pop()).next_functions:
            if below is not None:
                waiting += [below] * (below not in graph)
                graph.setdefault(below, []).append(node)
    return graph


def _holders(node: Any) -> int:
    return sys.getrefcount(node.variable)


@cache
def _graph_alone() -> int:
    with torch.inference_mode(False):
        total = torch.zeros(()).requires_grad_() + 1
    return _holders(total.grad_fn.next_functions[0][0])


def _unseen(node: Any) -> bool:
    if isinstance(node.variable, nn.Parameter) or _holders(node) > _graph_alone():
        return False
    return not (node.variable._backward_hooks or node.variable._post_accumulate_grad_hooks)


def _wanted(roots: Sequence[Any]) -> list[Tensor] | None:
    """The leaves whose gradients matter, or None if the whole pass must run."""
    graph = _graph(roots)
    leaves = [node for node in graph if hasattr(node, "variable")]
    waiting = [node for node in leaves if not _unseen(node)]
    if len(waiting) == len(leaves) or any("Checkpoint" in node.name() for node in graph):
        return None
    wanted = [node.variable for node in waiting if node.variable.requires_grad]
    while waiting:
        waiting += graph.pop(waiting.pop(), ())
    return None if any(map(_has_effects, graph)) else wanted or None


def _has_effects(node: Any) -> bool:
    """A custom Function may do anything, such as train a layer that it runs again."""
    custom = getattr(node, "_forward_cls", None)
    return _HEARD in node.metadata or bool(custom and custom.__module__ != Lean.__module__)


def _backward(backward: Any) -> Any:
    def pruned(tensors: Any, *args: Any, **options: Any) -> Any:
        roots = list(tensors) if isinstance(tensors, tuple | list) else [tensors]
        whole = (
            len(args) < 4 and options.get("inputs") is None and not torch.compiler.is_compiling()
        )
        if _open and whole and all(type(t) is Tensor and t.requires_grad for t in roots):
            if wanted := _wanted(roots):
                options["inputs"] = wanted
            for each in _open:
                each.pruned, each._unwinding = each.pruned or bool(wanted), False
        return backward(tensors, *args, **options)

    return pruned


def _hearing(method: Any) -> Any:
    def heard(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and tensor.grad_fn is not None:
            tensor.grad_fn.metadata[_HEARD] = True
        return method(tensor, *args, **kwargs)

    return heard


_BACKWARD = Patch(torch.autograd, "backward", _backward)
_HOOKS, _RETAINED = (Patch(Tensor, name, _hearing) for name in ("register_hook", "retain_grad"))
