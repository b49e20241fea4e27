"""Keeps the rows from which a padded result was spread, so that the next operation works on them.

The model's code still gets a whole tensor from every operation. But a chain of linear maps,
activations, norms, sums and dropout computes real tokens only, autograd saves only those, and the
backward pass goes from rows to rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard
from weakref import ReferenceType, ref

from torch import Tensor
from torch.nn import functional

from unifreeze_torch._internals import version_of
from unifreeze_torch._prefix._dropout import dropout_factors
from unifreeze_torch._prefix._graph import swapped, unobserved
from unifreeze_torch._prefix._op_table import BY_ROW, LINEAR_MAPS, Func
from unifreeze_torch._prefix._positions import Layout, Skip
from unifreeze_torch._prefix._token_rules import Operation
from unifreeze_torch._prefix._tokens import Step
from unifreeze_torch._step._segments import segments


class _Behind(NamedTuple):
    whole: ReferenceType[Tensor]  # its end drops the entry
    version: int
    skip: Skip
    rows: Tensor


class PackedRows:
    """The rows behind the padded results of one call.

    They are kept only where a gradient passes, since they spare little else, and only on the CPU,
    since an accelerator takes longer to spread a result than to compute it whole.

    Args:
        wanted: Whether to keep any. The gradient passes by a whole tensor whose rows are used, so
            the caller must be unable to ask for it.
    """

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._behind: dict[int, _Behind] = {}

    def has(self, tensor: Tensor) -> bool:
        """Whether a tensor's rows are kept, and may be used here."""
        behind = self._behind.get(id(tensor))
        # A segment's second run has no rows, and must save what the first saved.
        return behind is not None and behind.version == version_of(tensor) and not segments.depth

    def skip_for(self, op: Operation, step: Step) -> Skip | None:
        """The rows for an operation other than a linear map, if it can go on with kept ones."""
        lead = next(filter(self.has, op.tensors), None) if op.func in BY_ROW else None
        if lead is None or not (step.carry and step.carry.by_position and step.result):
            return None
        # Spreading would overwrite what a mask has put at the masked positions.
        if step.result.fill or step.result.layout != Layout(0, (lead.ndim - 2,)):
            return None
        if op.arguments[1].get("inplace") or (op.func is functional.dropout and not op.draws):
            return None  # these give their operand back
        for each in op.tensors:
            is_alike = each.shape[:-1] == lead.shape[:-1] and each.is_contiguous()
            if _has_rows(each) and not is_alike:
                return None
        with unobserved():
            return step.positions.skip(step.result.shared)

    def run(
        self, call: Callable[..., Tensor], func: Func, args: Any, kwargs: Any, skip: Skip
    ) -> Tensor:
        """Has `call(func, args, kwargs)` compute an operation's rows. Gives the whole result."""
        place = LINEAR_MAPS.get(func, 0)
        x = next(filter(_has_rows, (*args[place:], *kwargs.values())))

        def packed(operand: Tensor) -> Tensor:
            if self.has(operand) and self._behind[id(operand)].skip is skip:
                return self._behind[id(operand)].rows
            return skip.gather(operand) if _has_rows(operand) else operand

        if func in LINEAR_MAPS:
            rows = call(func, (*args[:place], packed(x), *args[place + 1 :]), kwargs)
        elif func is functional.dropout:
            rows = packed(x) * dropout_factors(x.shape, x.dtype, kwargs["p"], skip.gather)
        else:
            rows = call(func, *swapped((args, kwargs), Tensor, packed))
        whole = skip.spread(rows, x)
        if self._wanted and rows.requires_grad and rows.is_cpu and not segments.depth:
            key = id(whole)
            reference = ref(whole, lambda _: self._behind.pop(key, None))
            self._behind[key] = _Behind(reference, version_of(whole), skip, rows)
        return whole

    def forget(self, op: Operation, result: object) -> None:
        """Lets go of the rows of operands that were read whole, since autograd may keep those."""
        for tensor in op.tensors:
            if tensor is not result:
                self._behind.pop(id(tensor), None)

    def clear(self) -> None:
        self._behind.clear()


def _has_rows(given: object) -> TypeGuard[Tensor]:
    return isinstance(given, Tensor) and given.ndim > 1
