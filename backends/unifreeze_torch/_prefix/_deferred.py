"""A tensor that holds a recipe in place of elements, until it turns into an ordinary one."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from unifreeze_torch._prefix._operations import METADATA
from unifreeze_torch._prefix._recipes import Handle, Node, ancestry, swapped, unobserved


class Owner(Protocol):
    def realize(self, tensor: "Deferred") -> None: ...

    def value(self, tensor: "Deferred") -> Tensor: ...


class Deferred(Tensor):
    """The model's call handles it. These methods are for code that meets it anywhere else."""

    _node: Node
    _owner: Owner
    _handle: Handle
    _real: Tensor | None = None  # what it forwards to, where torch would not let it turn into that

    @staticmethod
    def of(node: Node, owner: Owner) -> "Deferred":
        shape, strides, dtype, device, _ = node.form
        tensor = Tensor._make_wrapper_subclass(Deferred, shape, strides, dtype=dtype, device=device)
        tensor._owner, tensor._handle = owner, Handle(tensor)
        stand_for(tensor, node)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func in METADATA and type(args[0]) is Deferred and args[0]._real is None):
            args, kwargs = swapped((args, kwargs or {}), Deferred, real)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For TorchScript, `torch.func` and whatever else calls operators from C++."""
        args, kwargs = swapped((args, kwargs or {}), Deferred, _elements)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real(self).__reduce_ex__(protocol)


def stand_for(tensor: Deferred, node: Node) -> None:
    tensor._node, node.holder = node, tensor._handle
    if node.root is not None:
        node.root.views += (tensor._handle,)


def sharers(node: Node) -> list[Deferred]:
    """The deferred tensors that would see a write to this node's memory."""
    root = node.root or node
    tensors = (handle.tensor() for handle in (root.holder, *root.views) if handle)
    return [t for t in tensors if t is not None and (t._node.root or t._node) is root]


def real(tensor: Deferred) -> Tensor:
    """The tensor itself, once it has turned into an ordinary one."""
    elements = _elements(tensor)
    with torch._C.DisableTorchFunction():
        # A custom Function that has written to it has hung its backward pass on the stand-in.
        return tensor if tensor.requires_grad else elements


def _elements(tensor: Deferred) -> Tensor:
    if type(tensor) is Deferred and tensor._real is None:
        tensor._owner.realize(tensor)
    return tensor if type(tensor) is not Deferred else tensor._real


def make_real(tensor: Deferred, value_of: Callable[[Node], Tensor]) -> Tensor:
    """Turns a tensor into an ordinary one, with all that share its memory. Gives their base."""
    node = tensor._node
    root, holders = node.root or node, {each._node: each for each in sharers(node)}
    # A lone view needs only its own elements, since nothing can see the rest any more.
    base = node if len(holders) == 1 and root.step and not node.form.overlaps() else root
    elements = value_of(base) if base.step else base.value
    with unobserved():
        made: dict[Node, Any] = {}
        for each in (n for last in holders for n in ancestry(last, lambda n: n is base)):
            if each in made:
                continue
            if each is base:
                made[each] = each.form.empty().copy_(elements) if each.step else elements
            elif each.step is None:
                made[each] = each.value
            else:
                operands = [made[parent] for parent in each.parents]
                made[each] = (
                    each.step.run(operands) if each.pick is None else operands[0][each.pick]
                )
                del operands
            if each in holders:
                made[each] = _turn(holders[each], made[each])
        return made[base]


def _turn(tensor: Deferred, value: Tensor) -> Tensor:
    """Gives the Python object the value's own tensor, unless C++ or a weak reference holds it."""
    tensor._handle.reference = None
    if tensor._use_count() > 1 or value._use_count() > 1 or weakref.getweakrefs(tensor):
        tensor._real = value
        return value
    attributes = {k: v for k, v in vars(tensor).items() if k not in Deferred.__annotations__}
    torch.utils.swap_tensors(tensor, value)
    tensor.__dict__.update(attributes)
    return tensor
