"""A trainer's gradients: taken off the model, narrowed to rows, joined and clipped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from unifreeze.backend import Setup, Share, Unit, Work
from unifreeze_torch._internals import own_parameters
from unifreeze_torch._shards import is_sharded, whole
from unifreeze_torch._step._parallel import Parallel
from unifreeze_torch._step._rows import SideTable
from unifreeze_torch._widened import is_half

# Joins gradients with those of earlier batches, and says whether an update is due.
Accumulate = Callable[[dict[str, Tensor]], tuple[dict[str, Tensor], bool]]


class Gradients:
    """Computes a step's gradients. `tensors` has what the optimizer updates, and `last` theirs."""

    def __init__(self, setup: Setup, work: Work) -> None:
        self._setup = setup
        self._sources = {unit.key: unit.item.value.native for unit in work.units}
        self.sides = {
            u.key: SideTable(self._sources[u.key], u.rows, u.axis) for u in work.units if u.rows
        }
        self.tensors = self._sources | {key: side.table for key, side in self.sides.items()}
        self.parallel = Parallel(setup.peers, work) if setup.peers else None
        self.last: dict[str, Tensor] = {}
        self._clipped_by: Tensor | float = 1.0
        self._flipped = {unit.item.layer.inner for unit in work.units if self._flips_sparse(unit)}

    def _flips_sparse(self, unit: Unit) -> bool:
        """Whether the unit's layer is an embedding whose `sparse` is reversed during a step.

        A sparse gradient costs only the rows that were looked up, but DDP and FSDP2 take none.
        """
        layer = unit.item.layer.inner
        if not isinstance(layer, nn.Embedding):
            return False
        if not unit.rows:
            return layer.sparse and self.parallel is not None
        if unit.axis or "weight" not in own_parameters(layer):
            return False
        if not (layer.weight.is_cpu or layer.weight.is_cuda):  # others lack sparse tensors
            return False
        return not (layer.sparse or layer.scale_grad_by_freq or is_sharded(layer.weight))

    def __enter__(self) -> None:
        """Turns gradients on for the forward pass. The rest of a step runs without them."""
        self.last = {}
        self._record(True)

    def __exit__(self, *error: object) -> None:
        self._record(False)

    def _record(self, on: bool) -> None:
        torch.set_grad_enabled(on)
        for layer in self._flipped:
            layer.sparse = not layer.sparse

    def of(self, loss: Tensor) -> dict[str, Tensor]:
        """The gradients of whole values. It leaves none on the model for another loop to find."""
        pending = [(tensor, tensor.grad) for tensor in self._sources.values()]
        for tensor, grad in pending:
            if grad is not None:
                tensor.grad = None
        try:
            loss.backward()
            return {key: grad for key, t in self._sources.items() if (grad := t.grad) is not None}
        finally:
            for tensor, grad in pending:
                tensor.grad = grad

    def compute(self, loss: Tensor, share: Share | None, accumulate: Accumulate) -> bool:
        """Sets `last` to the gradients of a loss, and says whether an update is due."""
        parallel = self.parallel
        grads = self.of(parallel.weighted(loss, share) if parallel and share else loss)
        for key, grad in grads.items():
            if key in self.sides:
                grads[key] = self.sides[key].gradient(whole(grad))
            elif grad.is_sparse and self._setup.native_optimizer is None:
                grads[key] = grad.to_dense()
            if is_half(grads[key]):  # norms and sums overflow in float16
                grads[key] = grads[key].float()
        if parallel:
            parallel.average(grads[key] for key in self.sides if key in grads)
        grads, final = accumulate(grads)
        self._clipped_by = 1.0
        if self._setup.clip_norm is not None and grads and final:
            self._clip(list(grads.values()), self._setup.clip_norm)
        self.last = grads
        return final

    def norms(self, order: float) -> dict[str, float]:
        return {key: norm(grad, order) / float(self._clipped_by) for key, grad in self.last.items()}

    def _clip(self, grads: list[Tensor], limit: float) -> None:
        sharded = [grad for grad in grads if is_sharded(grad)]
        plain = [
            grad.coalesce().values() if grad.is_sparse else grad
            for grad in grads
            if not is_sharded(grad)
        ]
        totals = [whole(nn.utils.get_total_norm(some)) for some in (sharded, plain) if some]
        self._clipped_by = (limit / (torch.stack(totals).norm() + 1e-6)).clamp(max=1.0)
        for grad in grads:
            _local(grad).mul_(self._clipped_by)


def _local(grad: Any) -> Tensor:
    return grad.to_local() if is_sharded(grad) else grad


def norm(grad: Tensor, order: float) -> float:
    dense = grad.coalesce().values() if grad.is_sparse else whole(grad)
    return float(torch.linalg.vector_norm(dense.abs().float(), order))
