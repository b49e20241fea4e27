"""Training some rows of a value through a small side table."""

from collections.abc import Sequence
from typing import Any

import torch

from unifreeze_torch._shards import shaped_like, whole


class SideTable:
    """A copy of a unit's rows, so that optimizer state and time follow their number."""

    def __init__(self, tensor: Any, rows: Sequence[int]) -> None:
        self.tensor = tensor
        self._rows = torch.tensor(rows, device=tensor.device)
        self.table = torch.nn.Parameter(whole(tensor.detach())[self._rows])
        # Each row's place in the side table; frozen rows go to a spare last one.
        self._places = torch.full((len(tensor),), len(rows), device=tensor.device)
        self._places[self._rows] = torch.arange(len(rows), device=tensor.device)

    def pull(self) -> None:
        self.table.copy_(whole(self.tensor)[self._rows])

    def push(self) -> None:
        full = whole(self.tensor)
        full[self._rows] = self.table
        if full is not self.tensor:
            self.tensor.copy_(shaped_like(self.tensor, full))

    def gradient(self, grad: Any) -> Any:
        if not grad.is_sparse:
            return grad[self._rows]
        sums = grad._values().new_zeros((len(self._rows) + 1, *grad.shape[1:]))
        return sums.index_add_(0, self._places[grad._indices()[0]], grad._values())[:-1]
