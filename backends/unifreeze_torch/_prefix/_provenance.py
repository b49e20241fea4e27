"""What each ordinary tensor of a call depends on. A mark lies on its memory, so views share it."""

from collections.abc import Mapping
from enum import IntEnum
from inspect import getattr_static
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn import functional

from unifreeze.backend import leaves_in
from unifreeze_torch._internals import has_storage, unwatched
from unifreeze_torch._prefix._lazy_tensor import is_lazy, materialize
from unifreeze_torch._prefix._op_table import Func
from unifreeze_torch._step._segments import segments


class Origin(IntEnum):
    """What a tensor depends on. A result takes the highest among its operands."""

    CONSTANT = 0
    DATA = 1
    MIXED = 2  # several examples of the batch
    DROPPED = 3
    RANDOM = 4  # any other draw
    FLAGGED = 5  # the model has asked for the gradient of an activation
    MOVING = 6  # a norm's statistics that move
    UNFROZEN = 7  # a value that is not frozen, in a part that training runs without gradients
    TRAINED = 8


CONSTANT, DATA, MIXED = Origin.CONSTANT, Origin.DATA, Origin.MIXED
FLAGGED, TRAINED = Origin.FLAGGED, Origin.TRAINED
SETS_FLAG = frozenset([Tensor.requires_grad_, getattr_static(Tensor, "requires_grad").__set__])


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    plain = type(tensor) in (Tensor, nn.Parameter) and has_storage(tensor)
    return tensor.untyped_storage() if plain and not is_lazy(tensor) else None


class Provenance:
    """Follows the origin of each tensor through one call.

    In training, `in_gradients` gathers the ids of the values that are used with gradients on.
    """

    def __init__(self, batch: int, in_gradients: set[int] | None) -> None:
        self.batch = batch
        self._in_gradients = in_gradients
        self._marks: WeakKeyDictionary[UntypedStorage, Origin] = WeakKeyDictionary()
        self._flagged = False
        self.operations = 0  # that have run at once

    def of(self, tensor: Tensor) -> Origin:
        if is_lazy(tensor):
            if tensor._elements is None:
                return DATA
            return TRAINED if materialize(tensor) is tensor else self.of(tensor._elements)
        if not tensor.requires_grad:
            return self._mark_on(tensor)
        if isinstance(tensor, nn.Parameter):
            return self._of_parameter(tensor)
        return FLAGGED if self._flagged and self._mark_on(tensor) is FLAGGED else TRAINED

    def _mark_on(self, tensor: Tensor) -> Origin:
        storage = storage_of(tensor)
        return CONSTANT if storage is None else self._marks.get(storage, CONSTANT)

    def _of_parameter(self, parameter: nn.Parameter) -> Origin:
        if self._in_gradients is None:
            return TRAINED
        if torch.is_grad_enabled() or segments.depth:
            self._in_gradients.add(id(parameter))
        return TRAINED if id(parameter) in self._in_gradients else Origin.UNFROZEN

    def in_prefix(self, arguments: object) -> bool:
        """Whether some arguments come from the data, and from nothing that trains or moves."""
        with unwatched():
            origins = map(self.of, filter(torch.is_tensor, leaves_in(arguments)))
            return CONSTANT < max(origins, default=CONSTANT) < Origin.MOVING

    def has_examples(self, tensor: Tensor) -> bool:
        """Whether its first axis could be the batch's. If it is not, entries simply miss."""
        return not tensor.is_nested and bool(tensor.ndim) and tensor.shape[0] == self.batch

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        if origin is CONSTANT or (tensor.requires_grad and not self._flagged):
            return  # `of` can tell without a mark
        storage = storage_of(tensor)
        if storage is not None:
            self._marks[storage] = max(origin, self._marks.get(storage, CONSTANT))

    def of_result(
        self, func: Func, kwargs: Mapping[str, object], operands: list[Tensor], noise: Origin
    ) -> Origin:
        """The origin of an operation's result. `noise` is what the operation itself brings in."""
        self.operations += 1
        origin = noise
        for tensor in operands:
            own = self.of(tensor)
            origin = max(origin, MIXED if own is DATA and not self.has_examples(tensor) else own)
        if func is functional.batch_norm and kwargs["training"]:
            affine = [kwargs[name] for name in ("weight", "bias") if kwargs[name] is not None]
            moves = len(operands) - len(affine) > 1 and kwargs["momentum"]
            return max(origin, Origin.MOVING if moves else MIXED)
        if origin and func in SETS_FLAG:
            self._flagged = True
            return max(origin, FLAGGED)
        return origin
