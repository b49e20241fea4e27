"""The FLOPs of the operations that torch dispatches, and the memory of their results."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from unifreeze.backend import leaves_in
from unifreeze_torch._bench._by_value import ValueTracker, storages_of
from unifreeze_torch._internals import FUSED_OPERATORS, backward_task, dispatch_mode, overloads_of

TorchDispatchMode: Any = dispatch_mode()


class Operations(TorchDispatchMode):
    """Counts FLOPs and peak memory, without kernels' own scratch memory, which varies by CPU."""

    supports_higher_order_operators = True

    def __init__(self, tracker: ValueTracker | None = None) -> None:
        super().__init__()
        self.forward_flops = self.backward_flops = self.peak_bytes = self._bytes = 0
        self._tracker = tracker
        self._live: dict[int, weakref.ref[UntypedStorage]] = {}  # by the storages' ids
        self._sizes: dict[int, int] = {}

    def made(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._live

    def alive(self) -> list[UntypedStorage]:
        """The storages that the operations have made, and that are not yet freed."""
        storages = (reference() for reference in list(self._live.values()))
        return [storage for storage in storages if storage is not None]

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        packet = overloads_of(func)
        if packet is None:
            return func(*args, **kwargs)
        if packet not in flop_registry and func.namespace == "aten":
            with self:  # in inference mode, composite operations such as linear arrive whole
                result = func.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        listed = getattr(torch.ops.aten, packet.__name__.removesuffix("_"), None)  # as not in place
        if packet in flop_registry or listed in flop_registry:
            formula = flop_registry.get(packet) or flop_registry[listed]
            flops = formula(*args, **kwargs, out_val=result)
        else:
            flops = _UNLISTED[packet.__name__](*args) if packet.__name__ in _UNLISTED else 0
        if backward_task() == -1:
            self.forward_flops += flops
        else:
            self.backward_flops += flops
        # A tensor that was made from a list or an array enters through lift_fresh.
        given = [] if packet.__name__ == "lift_fresh" else tensors_in((args, kwargs))
        old = {storage for tensor in given for storage in storages_of(tensor)}
        made = []
        for storage in (
            storage for tensor in tensors_in(result) for storage in storages_of(tensor)
        ):
            if id(storage) not in self._live and storage not in old:
                self._live[id(storage)] = weakref.ref(storage, partial(self._free, id(storage)))
                made.append(storage)
            if id(storage) in self._live:  # an `out=` may have grown
                self._bytes += storage.nbytes() - self._sizes.get(id(storage), 0)
                self._sizes[id(storage)] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self._bytes)
        if self._tracker:
            self._tracker.note(packet.__name__, given, made, flops)
        return result

    def _free(self, key: int, reference: object) -> None:
        del self._live[key]
        self._bytes -= self._sizes.pop(key)


def tensors_in(tree: object) -> list[Tensor]:
    return list(filter(torch.is_tensor, leaves_in(tree)))


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: object) -> int:
    return sdpa_flop_count(query.shape, key.shape, value.shape)


def _attention_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> int:
    return sdpa_backward_flop_count(grad.shape, query.shape, key.shape, value.shape)


def _fused_layer(x: Tensor, *rest: object) -> int:
    """The FLOPs of a layer in which each row of the input meets each matrix among the rest."""
    matrices = [t for t in leaves_in(rest) if torch.is_tensor(t) and t.ndim == 2 and t is not x]
    return 2 * (x.numel() // x.size(-1)) * sum(t.numel() for t in matrices if t.is_floating_point())


def _fused_attention(x: Tensor, keys: Tensor, *rest: object) -> int:
    """The FLOPs of an attention layer, by sequence, since a nested tensor has several lengths."""
    pairs = zip(x.unbind(), keys.unbind(), strict=True)
    return sum(4 * query.numel() * len(key) for query, key in pairs) + _fused_layer(x, *rest)


def _recurrent_layer(x: Tensor, from_input: Tensor, from_state: Tensor, *_: object) -> int:
    return _fused_layer(x, from_input, from_state)


def _quantized_linear(x: Tensor, packed: object, *_: object) -> int:
    weight = torch.ops.quantized.linear_unpack(packed)[0]
    return 2 * x.numel() * len(weight)


# torch's own counter passes over these, and with them over whole frozen backbones.
_UNLISTED: dict[str, Callable[..., int]] = {
    FUSED_OPERATORS["attention"]: _attention,
    FUSED_OPERATORS["attention backward"]: _attention_backward,
    FUSED_OPERATORS["encoder layer"]: lambda x, *rest: _fused_attention(x, x, *rest[:17]),
    FUSED_OPERATORS["multi-head attention"]: lambda x, keys, *rest: _fused_attention(
        x, keys, *rest[:7]
    ),
    FUSED_OPERATORS["bilinear"]: lambda x, weight, *_: 2 * len(x) * weight.numel(),
    "mkldnn_rnn_layer": _recurrent_layer,
    FUSED_OPERATORS["recurrent"]: lambda x, weights, *_: _fused_layer(x, weights),
    "linear_dynamic": _quantized_linear,
    "mv": lambda matrix, vector: 2 * matrix.numel(),
    "addmv": lambda bias, matrix, vector: 2 * matrix.numel(),
}
