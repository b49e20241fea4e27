"""Data-parallel steps: DDP over the trainable values alone, or the user's FSDP2."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed, nn

from unifreeze.backend import Peers, Share, Work
from unifreeze_torch._internals import backward_graph, unsynced_ddp
from unifreeze_torch._peers import group_for
from unifreeze_torch._shards import is_sharded


class Parallel:
    """Exchanges gradients under one policy, as DDP cannot follow a change of `requires_grad`."""

    def __init__(self, peers: Peers, work: Work) -> None:
        self._size = peers.size
        whole = (unit.item.value.native for unit in work.units if not unit.rows)
        self._tensors = [tensor for tensor in whole if not is_sharded(tensor)]
        statistics = (i for i in work.items if i.state.free and i.value.nature == "statistic")
        floats = [i for i in statistics if i.value.native.is_floating_point()]
        self._statistics = [item.value.native for item in floats]
        self._rows = [list(item.state.rows) if item.state.rows else ... for item in floats]
        self._tolerant = bool(getattr(work.layer.native, "find_unused_parameters", False))
        self._ddp: nn.Module | None = None

    def weighted(self, loss: Tensor, share: Share) -> Tensor:
        """The loss whose backward pass gives every process the gradient of the joined batch."""
        if self._tensors and self._ddp is None:
            unused = torch.tensor([float(not _reaches(loss, self._tensors))], device=loss.device)
            distributed.all_reduce(unused, group=group_for(unused))
            # The values are equal already, and a copy would spoil the pending backward pass.
            self._ddp = unsynced_ddp(
                _Holder(self._tensors),
                process_group=group_for(loss),
                find_unused_parameters=self._tolerant or bool(unused),
            )
        scaled = loss * (share.weight * self._size)  # DDP and FSDP2 divide by the size
        return self._ddp(scaled) if self._ddp else scaled

    def average(self, grads: Iterable[Tensor]) -> None:
        """Averages the gradients of side tables, so that those of frozen rows are not sent."""
        for grad in grads:
            distributed.all_reduce(grad.div_(self._size), group=group_for(grad))

    def joined(self, losses: Sequence[Tensor], share: Share) -> list[Tensor]:
        """The joined batch's loss and its parts. The same message averages moving statistics."""
        part = share.sizes[distributed.get_rank()] / sum(share.sizes)
        own = torch.stack([loss.float() for loss in losses]) * share.weight
        parts = [own, *(t.flatten() * part for t in self._statistics)]
        flat = torch.cat([each.float() for each in parts])
        distributed.all_reduce(flat, group=group_for(flat))
        total, *means = flat.split([len(each) for each in parts])
        for tensor, rows, mean in zip(self._statistics, self._rows, means, strict=True):
            tensor[rows] = mean.view_as(tensor)[rows].to(tensor.dtype)
        return list(total)


class _Holder(nn.Module):
    """Shows DDP the values to keep equal, whichever function computed the loss from them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(tensors)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


def _reaches(loss: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether the backward pass will reach all of these tensors."""
    seen = backward_graph([loss.grad_fn])
    if any(node.name() == "CheckpointFunctionBackward" for node in seen):
        return True  # it hides its segment, and DDP's search for unused values would fail on it
    return {id(t) for t in tensors} <= {id(getattr(node, "variable", None)) for node in seen}
