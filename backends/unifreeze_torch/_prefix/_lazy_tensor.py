"""A tensor that holds a recipe in place of elements, until it turns into an ordinary one."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any, Protocol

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
from unifreeze_torch._prefix._op_table import METADATA

_OWN = "_node", "_owner", "_handle", "_real", "__torch_dispatch__"


class Owner(Protocol):
    def realize(self, tensor: Any) -> None: ...


class Deferred(Tensor):
    """Within its call it passes for a plain `Tensor`, since code may branch on the exact type.

    The call handles it there. It takes this class if it must live on, where nothing else would.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func in METADATA and is_waiting(args[0])):
            args, kwargs = swapped((args, kwargs or {}), Tensor, real)
        with without_subclasses():
            return func(*args, **kwargs or {})

    @staticmethod
    def __torch_dispatch__(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For other threads, TorchScript, `torch.func` and whatever else passes the call by."""
        args, kwargs = swapped((args, kwargs or {}), Tensor, _elements)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real(self).__reduce_ex__(protocol)


def deferred(node: Node, owner: Owner) -> Any:
    shape, strides, dtype, device, _ = node.form
    tensor = wrapper_tensor(Deferred, shape, strides, dtype=dtype, device=device)
    tensor.__class__, tensor.__torch_dispatch__ = Tensor, Deferred.__torch_dispatch__
    # `_real` is what it forwards to, if torch does not let it turn into that.
    tensor._owner, tensor._handle, tensor._real = owner, Handle(tensor), None
    stand_for(tensor, node)
    return tensor


def is_deferred(tensor: Any) -> bool:
    return "__torch_dispatch__" in tensor.__dict__


def is_waiting(tensor: Any) -> bool:
    return is_deferred(tensor) and tensor._real is None


def stand_for(tensor: Any, node: Node) -> None:
    tensor._node, node.holder = node, tensor._handle
    if node.root is not None:
        node.root.views += (tensor._handle,)


def sharers(node: Node) -> list[Any]:
    """The deferred tensors that would see a write to this node's memory."""
    root = node.root or node
    tensors = (handle.tensor() for handle in (root.holder, *root.views) if handle)
    return [t for t in tensors if t is not None and (t._node.root or t._node) is root]


def real(tensor: Any) -> Tensor:
    """The tensor itself, once it has turned into an ordinary one."""
    if (elements := _elements(tensor)) is tensor:
        return tensor
    with unwatched():
        # A custom Function that has written to it has hung its backward pass on the stand-in.
        return tensor if tensor.requires_grad else elements


def _elements(tensor: Any) -> Tensor:
    if is_waiting(tensor):
        tensor._owner.realize(tensor)
    return tensor._real if is_deferred(tensor) else tensor


def make_real(tensor: Any, value_of: Callable[[Node], Tensor]) -> Tensor:
    """Turns a tensor into an ordinary one, with all that share its memory. Gives their base."""
    node = tensor._node
    root, holders = node.root or node, {each._node: each for each in sharers(node)}
    # A lone view needs only its own elements, since nothing can see the rest any more.
    base = node if len(holders) == 1 and root.step and not node.form.overlaps() else root
    elements = value_of(base) if base.step else _original(base)
    with unobserved():
        made: dict[Node, Any] = {}
        for each in (n for last in holders for n in ancestry(last, lambda n: n is base)):
            if each in made:
                continue
            if each is base:
                made[each] = each.form.empty().copy_(elements) if each.step else elements
            elif each.step is None:
                made[each] = _original(each)
            else:
                operands = [made[parent] for parent in each.parents]
                made[each] = (
                    each.step.run(operands) if each.pick is None else operands[0][each.pick]
                )
                del operands
            if each in holders:
                made[each] = _turn(holders[each], made[each])
        return made[base]


def _original(leaf: Node) -> Tensor:
    return leaf.value if leaf.source is None else leaf.source


def _turn(tensor: Any, value: Tensor) -> Tensor:
    """Gives the Python object the value's own tensor, unless C++ or a weak reference holds it."""
    tensor._handle.reference = None
    if holders_of(tensor) == holders_of(value) == 1 and not weakref.getweakrefs(tensor):
        with suppress(RuntimeError):  # a profiler's weak reference shows in no other way
            swap_contents(tensor, value)
            tensor.__class__ = Tensor
            for name in _OWN:
                del tensor.__dict__[name]
            return tensor
    tensor._real, tensor.__class__ = value, Deferred
    return value


def _computing_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def taking(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(real(tensor), *args, **kwargs)

    return taking


def _making_parameter(new: Callable[..., nn.Parameter]) -> Any:
    def make(cls: type, *args: Any, **kwargs: Any) -> nn.Parameter:
        args, kwargs = swapped((args, kwargs), Tensor, real)
        return new(cls, *args, **kwargs)

    return staticmethod(make)


def computed_when_taken() -> ExitStack:
    """Within it, the few functions that take elements without any dispatch get real ones."""
    with ExitStack() as stack:
        for patch in _PATCHES:
            stack.enter_context(patch)
        return stack.pop_all()


def _standing_in(taking: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    """The one wrapper of torch's own method, or a new one where other code has wrapped that."""
    return taking if TAKEN[taking] is method else _computing_first(method)


# A mode is told of the wrapper, so it must be able to find the method behind it.
TAKEN = {_computing_first(m): m for m in (getattr(Tensor, each.name, None) for each in TAKERS) if m}
_PATCHES = [
    *(Patch(t, partial(_standing_in, taking)) for t, taking in zip(TAKERS, TAKEN, strict=False)),
    Patch(NEW_PARAMETER, _making_parameter),
]
