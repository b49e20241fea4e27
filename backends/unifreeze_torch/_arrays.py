"""Converting between NumPy arrays and tensors, and casting a batch for a model."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from unifreeze import EngineError
from unifreeze._dtypes import numpy_type
from unifreeze.backend import Batch, leaves_in, map_leaves
from unifreeze.backend._refusals import lone_example
from unifreeze_torch._internals import (
    differentiates_forward,
    own_buffer,
    own_parameters,
    transforms_active,
)
from unifreeze_torch._shards import is_sharded, whole
from unifreeze_torch._widened import WIDENS, wide

T = TypeVar("T")

_TYPE_FAULT = re.compile("dtype|scalar type|Input type|not implemented for")
_COUNT = "num_batches_tracked"  # a batch norm raises it before it looks at its input
BRIDGE = "_unifreeze_bridge"  # marks a module that has another type than its model
# NumPy has none of these of its own, so they cross over as integers of their size.
_CARRIERS = {"bfloat16": "int16"} | {n: "uint8" for n in dir(torch) if n.startswith("float8_")}


def type_name(tensor: Tensor) -> str:
    """The name of a tensor's type. A type that `ml_dtypes` adds is made known to NumPy first."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name in _CARRIERS:
        numpy_type(name)
    return name


def to_numpy(tensor: Tensor) -> NDArray[np.generic]:
    """The tensor's data, shared where it is on the CPU."""
    tensor = whole(tensor.detach()).cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if (name := type_name(tensor)) in _CARRIERS:
        return tensor.view(getattr(torch, _CARRIERS[name])).numpy().view(name)
    return tensor.numpy()


def copy_of(tensor: Tensor) -> NDArray[np.generic]:
    """A tensor's data in a new array.

    `numpy()` on the tensor itself would forbid resizing it ever after, as observers do.
    """
    tensor = whole(tensor.detach())
    if _is_packed(tensor):
        tensor = _unpacked(tensor)
    dense = tensor.to_dense()
    return to_numpy(dense.to("cpu", memory_format=torch.contiguous_format, copy=True))


def contents_of(tensor: Tensor) -> NDArray[np.generic]:
    """A copy of a tensor, or of a packed one the bytes of all its parts."""
    if not _is_packed(tensor):
        return copy_of(tensor)
    parts = map(contents_of, inner_tensors(tensor))
    return np.concatenate([part.reshape(-1).view(np.uint8) for part in parts])


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors that a wrapper subclass keeps its elements in. A plain tensor has none."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    names, _ = tensor.__tensor_flatten__()
    parts = (getattr(tensor, name) for name in names)
    return [part for part in parts if isinstance(part, Tensor)]


def _is_packed(tensor: Tensor) -> bool:
    """Whether other tensors hold its elements, as integers and scales do for torchao's weights."""
    return hasattr(tensor, "__tensor_flatten__") and not is_sharded(tensor)


def _unpacked(tensor: Tensor) -> Tensor:
    with suppress(RuntimeError, TypeError):  # its class may lack the operation
        plain = tensor.dequantize()
        if not _is_packed(plain):
            return plain
    raise EngineError(
        f"A tensor of the class {type(tensor).__name__} cannot be read as an array, since it has "
        "no dequantize(). Save such a model with torch.save(model.state_dict(), path)."
    )


def to_tensor(array: NDArray[np.generic]) -> Tensor:
    """A CPU tensor that shares the array's data where torch can."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    of_another_library = array.dtype.isbuiltin == 2  # asked first, since `name` is slow
    if of_another_library and (name := array.dtype.name) in _CARRIERS:
        return torch.from_numpy(array.view(_CARRIERS[name])).view(getattr(torch, name))
    return torch.from_numpy(array)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense tensor of torch's own, which no transform batches or differentiates."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        # These two set no requires_grad.
        and not transforms_active()
        and not differentiates_forward()
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, which fused kernels take for granted."""
    if is_lazy(tensor) or tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.layout is torch.strided and tensor.permute(order).is_contiguous()


class InputCaster:
    """Brings batches to a model's device, and inputs to its type. Targets are never rounded."""

    def __init__(self, module: nn.Module) -> None:
        # Matrices come first, because a 16-bit model often keeps wider norms.
        matrices = (t for t in _typed_parameters(module) if is_lazy(t) or t.ndim > 1)
        tensors = chain(matrices, _typed_parameters(module), module.parameters(), module.buffers())
        floats = (t for t in tensors if t.is_floating_point() and t.itemsize > 1)
        self._like = next(floats, torch.empty(0))
        self._is_half = self._like.itemsize < 4
        self._module = module
        self._wants_floats = False  # the model has refused whole numbers, and taken them as floats
        self._called = False

    @property
    def device(self) -> torch.device:
        return self._like.device

    def convert(self, leaf: Any, dtype: torch.dtype | None = None) -> Any:
        """An array as a tensor on the model's device. Floats get `dtype`, or the model's type."""
        if not isinstance(leaf, Tensor):
            if not hasattr(leaf, "__array__"):
                return leaf
            leaf = to_tensor(np.asarray(leaf))
        like = self._like
        dtype = (dtype or like.dtype) if leaf.is_floating_point() else None
        # CUDA orders such a copy before the kernels that follow, so the host need not wait for it.
        return leaf.to(like.device, dtype, like.is_cuda)

    def __call__(self, batch: Batch) -> Batch:
        named = {
            name: map_leaves(self._target if name == "labels" else self.convert, part)
            for name, part in batch.named.items()
        }
        inputs = tuple([map_leaves(self.convert, part) for part in batch.inputs])
        return Batch(inputs, named, map_leaves(self._target, batch.target))

    def feed(self, call: Callable[[tuple[Any, ...], Mapping[str, Any]], T], batch: Batch) -> T:
        """Gives `call(inputs, named)`, with integer inputs as floats if the model needs that.

        Only a model's refusal tells whole numbers, such as pixels, from indices.
        """
        if self._wants_floats:
            return call(*self._with_floats(batch))
        counts = () if self._called else self._batch_counts()
        self._called = True
        try:
            return call(batch.inputs, batch.named)
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                raise lone_example() from error
            raise
        except RuntimeError as error:
            if not (_TYPE_FAULT.search(str(error)) and any(map(_is_pixels, leaves_in(batch)))):
                raise
            refusal = error
        for count, before in counts:
            count.copy_(before)
        try:
            output = call(*self._with_floats(batch))
        except RuntimeError:
            raise refusal from None
        self._wants_floats = True
        return output

    def _batch_counts(self) -> list[tuple[Tensor, Tensor]]:
        """Each batch norm's count with a copy of it, to undo a call that the model refuses."""
        modules = self._module.modules() if self._module.training else ()
        counts = (own_buffer(module, _COUNT) for module in modules)
        return [(count, count.clone()) for count in counts if count is not None]

    def _with_floats(self, batch: Batch) -> tuple[tuple[object, ...], dict[str, object]]:
        def cast(leaf: Tensor) -> Tensor:
            return leaf.to(self._like.dtype) if _is_pixels(leaf) else leaf

        named = {n: x if n == "labels" else map_leaves(cast, x) for n, x in batch.named.items()}
        return map_leaves(cast, batch.inputs), named

    def _target(self, leaf: object) -> object:
        exact = not self._is_half or getattr(leaf, "dtype", None) is self._like.dtype
        return self.convert(leaf, None if exact else torch.float32)


def _is_pixels(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 1 and "int" in str(leaf.dtype)


def _typed_parameters(module: nn.Module) -> Iterator[Tensor]:
    """The parameters that tell a model's type: not those of layers that cast their own inputs."""
    if WIDENS in vars(module):  # these stand for the type in which it computes
        yield from (wide(tensor.new_empty([0] * tensor.ndim)) for tensor in module.parameters())
    elif BRIDGE not in vars(module):
        yield from (tensor for tensor in own_parameters(module).values() if tensor is not None)
        for child in module.children():
            yield from _typed_parameters(child)


def host_view(target: object) -> Tensor | NDArray[np.generic]:
    """A target as NumPy, unless reading it would stall a device."""
    if isinstance(target, Tensor):
        return to_numpy(target) if target.is_cpu else target
    return np.asarray(target)
