"""A trainer's gradients: taken off the model, narrowed to rows, joined and clipped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from unifreeze.backend import Setup, Share, Work
from unifreeze_torch._internals import own_parameters
from unifreeze_torch._shards import is_sharded, whole
from unifreeze_torch._step._parallel import Parallel
from unifreeze_torch._step._rows import SideTable
from unifreeze_torch._widened import is_half


class Gradients:
    """`tensors` is what the optimizer updates, and `last` the gradients for them, by key."""

    def __init__(self, setup: Setup, work: Work) -> None:
        self._setup = setup
        self._sources = {unit.key: unit.item.value.native for unit in work.units}
        self.sides = {
            u.key: SideTable(self._sources[u.key], u.rows, u.axis) for u in work.units if u.rows
        }
        self.tensors = self._sources | {key: side.table for key, side in self.sides.items()}
        self.parallel = Parallel(setup.peers, work) if setup.peers else None
        self.last: dict[str, Any] = {}
        self._clipped_by: Any = 1.0
        lookups = [(unit, unit.item.layer.inner) for unit in work.units]
        lookups = [(unit, layer) for unit, layer in lookups if isinstance(layer, nn.Embedding)]
        # A sparse gradient costs only the rows that were looked up, but DDP and FSDP2 take none.
        self._flipped = {
            layer
            for unit, layer in lookups
            if (layer.sparse and self.parallel and not unit.rows)
            or (
                unit.rows
                and not unit.axis
                and "weight" in own_parameters(layer)
                and (layer.weight.is_cpu or layer.weight.is_cuda)  # others lack sparse tensors
                and not (layer.sparse or layer.scale_grad_by_freq or is_sharded(layer.weight))
            )
        }

    def __enter__(self) -> None:
        """Around the forward pass, which a trainer otherwise runs without gradients."""
        self.last = {}
        self._record(True)

    def __exit__(self, *error: object) -> None:
        self._record(False)

    def _record(self, on: bool) -> None:
        torch.set_grad_enabled(on)
        for layer in self._flipped:
            layer.sparse = not layer.sparse

    def of(self, loss: Any) -> dict[str, Any]:
        """The whole gradients. None is left on the model, where another loop would find it."""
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

    def compute(self, loss: Any, share: Share | None, pile: Callable[[Any], Any]) -> bool:
        """Whether an update is due. `pile` joins the gradients with those of earlier batches."""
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
        (grads, final), self._clipped_by = pile(grads), 1.0
        if self._setup.clip_norm is not None and grads and final:
            self._clip(list(grads.values()), self._setup.clip_norm)
        self.last = grads
        return final

    def norms(self, order: float) -> dict[str, float]:
        return {key: norm(grad, order) / float(self._clipped_by) for key, grad in self.last.items()}

    def _clip(self, grads: list[Any], limit: float) -> None:
        sharded = [grad for grad in grads if is_sharded(grad)]
        plain = [
            grad.coalesce().values() if grad.is_sparse else grad
            for grad in grads
            if not is_sharded(grad)
        ]
        totals = [whole(nn.utils.get_total_norm(some)) for some in (sharded, plain) if some]
        self._clipped_by = (limit / (torch.stack(totals).norm() + 1e-6)).clamp(max=1.0)
        for grad in grads:
            (grad.to_local() if is_sharded(grad) else grad).mul_(self._clipped_by)


def norm(grad: Any, order: float) -> float:
    dense = grad.coalesce().values() if grad.is_sparse else whole(grad)
    return float(torch.linalg.vector_norm(dense.abs().float(), order))
