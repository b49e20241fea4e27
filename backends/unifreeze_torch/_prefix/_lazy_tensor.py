"""A tensor that holds a node of the graph in place of elements, until it is materialized."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any, Protocol, SupportsIndex, TypeGuard

from torch import Tensor, nn

from unifreeze_torch._internals import (
    NEW_PARAMETER,
    TAKERS,
    Patch,
    holders_of,
    swap_contents,
    unwatched,
    without_subclasses,
    wrapper_tensor,
)
from unifreeze_torch._prefix._graph import Handle, Node, ancestry, swapped, unobserved
from unifreeze_torch._prefix._op_table import METADATA, Func

_OWN = "_node", "_tracer", "_handle", "_elements", "__torch_dispatch__"


class Materializer(Protocol):
    def materialize(self, tensor: Tensor) -> None: ...

    def value(self, tensor: "LazyTensor") -> Tensor: ...

    def peek(self, tensor: "LazyTensor") -> Tensor: ...


class LazyTensor(Tensor):
    """A tensor without elements. Test for one with `is_lazy`, and not by its class.

    Within its call it passes for a plain `Tensor`, since code may branch on the exact type, and the
    trace mode handles it. It takes this class only if it must live on after that.
    """

    _node: Node
    _tracer: Materializer
    _handle: Handle
    _elements: Tensor | None  # what it forwards to, if torch does not let it turn into that

    @classmethod
    def __torch_function__(
        cls, func: Func, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if not (func in METADATA and is_pending(args[0])):
            args, kwargs = swapped((args, kwargs or {}), Tensor, materialize)
        with without_subclasses():
            return func(*args, **kwargs or {})

    @staticmethod
    def __torch_dispatch__(func: Func, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override, unused-ignore]
        """For other threads, TorchScript, `torch.func` and whatever else passes the call by."""
        args, kwargs = swapped((args, kwargs or {}), Tensor, _elements_of)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return materialize(self).__reduce_ex__(protocol)


def lazy_tensor(node: Node, tracer: Materializer) -> LazyTensor:
    shape, strides, dtype, device, _ = node.meta
    tensor = wrapper_tensor(LazyTensor, shape, strides, dtype=dtype, device=device)
    tensor.__class__ = Tensor
    tensor.__torch_dispatch__ = LazyTensor.__torch_dispatch__
    tensor._tracer = tracer
    tensor._handle = Handle(tensor)
    tensor._elements = None
    stand_for(tensor, node)
    return tensor


def is_lazy(tensor: Tensor) -> TypeGuard[LazyTensor]:
    return "__torch_dispatch__" in tensor.__dict__


def is_pending(tensor: Tensor) -> TypeGuard[LazyTensor]:
    """Whether it is a lazy tensor that has no elements yet."""
    return is_lazy(tensor) and tensor._elements is None


def forwarded(tensor: Tensor) -> Tensor:
    """The ordinary tensor that a lazy one forwards to. Any other is given as it is."""
    return tensor._elements if is_lazy(tensor) and tensor._elements is not None else tensor


def stand_for(tensor: LazyTensor, node: Node) -> None:
    tensor._node = node
    node.holder = tensor._handle
    if node.root is not None:
        node.root.views += (tensor._handle,)


def sharers(node: Node) -> list[LazyTensor]:
    """The lazy tensors that would see a write to this node's memory."""
    root = node.root or node
    tensors = (handle.tensor() for handle in (root.holder, *root.views) if handle)
    return [t for t in tensors if t is not None and (t._node.root or t._node) is root]


def materialize(tensor: Tensor) -> Tensor:
    """Turns a lazy tensor into an ordinary one, and gives that. Any other is given as it is."""
    elements = _elements_of(tensor)
    if elements is tensor:
        return tensor
    with unwatched():
        # A custom Function that has written to it has hung its backward pass on the stand-in.
        return tensor if tensor.requires_grad else elements


def _elements_of(tensor: Tensor) -> Tensor:
    if is_pending(tensor):
        tensor._tracer.materialize(tensor)
    return forwarded(tensor)


def materialize_group(tensor: LazyTensor, value_of: Callable[[Node], Tensor]) -> Tensor:
    """Turns a tensor into an ordinary one, with all that share its memory. Gives their base."""
    node = tensor._node
    root = node.root or node
    holders = {each._node: each for each in sharers(node)}
    # A lone view needs only its own elements, since nothing can see the rest any more.
    base = node if len(holders) == 1 and root.op and not node.meta.overlaps() else root
    elements = value_of(base) if base.op else _original(base)
    with unobserved():
        made: dict[Node, Tensor] = {}
        for each in (n for last in holders for n in ancestry(last, lambda n: n is base)):
            if each in made:
                continue
            if each is base:
                made[each] = each.meta.empty().copy_(elements) if each.op else elements
            elif each.op is None:
                made[each] = _original(each)
            elif each.pick is not None:
                made[each] = made[each.parents[0]][each.pick]
            else:
                made[each] = each.op.run([made[parent] for parent in each.parents])
            if each in holders:
                made[each] = _turn(holders[each], made[each])
        return made[base]


def _original(leaf: Node) -> Tensor:
    return leaf.value if leaf.source is None else leaf.source


def _turn(tensor: LazyTensor, value: Tensor) -> Tensor:
    """Gives the Python object the value's own tensor, unless C++ or a weak reference holds it."""
    tensor._handle.reference = None
    if holders_of(tensor) == holders_of(value) == 1 and not weakref.getweakrefs(tensor):
        with suppress(RuntimeError):  # a profiler's weak reference shows in no other way
            swap_contents(tensor, value)
            tensor.__class__ = Tensor  # type: ignore[assignment, unused-ignore]
            for name in _OWN:
                del tensor.__dict__[name]
            return tensor
    tensor._elements = value
    del tensor._node
    tensor.__class__ = LazyTensor
    return value


def _computing_first(method: Func) -> Func:
    @wraps(method)
    def taking(tensor: Tensor, *args: object, **kwargs: object) -> object:
        return method(materialize(tensor), *args, **kwargs)

    return taking


def _making_parameter(new: Callable[..., nn.Parameter]) -> Func:
    def make(cls: type, *args: object, **kwargs: object) -> nn.Parameter:
        args, kwargs = swapped((args, kwargs), Tensor, materialize)
        return new(cls, *args, **kwargs)

    return staticmethod(make)


def computed_when_taken() -> ExitStack:
    """Within it, the few functions that take elements without any dispatch materialize them."""
    with ExitStack() as stack:
        for patch in _PATCHES:
            stack.enter_context(patch)
        return stack.pop_all()


def _standing_in(taking: Func, method: Func) -> Func:
    """The one wrapper of torch's own method, or a new one where other code has wrapped that."""
    return taking if TAKEN[taking] is method else _computing_first(method)


# A mode is told of the wrapper, so it must be able to find the method behind it.
TAKEN = {_computing_first(m): m for m in (getattr(Tensor, each.name, None) for each in TAKERS) if m}
_PATCHES = [
    *(Patch(t, partial(_standing_in, taking)) for t, taking in zip(TAKERS, TAKEN, strict=False)),
    Patch(NEW_PARAMETER, _making_parameter),
]
