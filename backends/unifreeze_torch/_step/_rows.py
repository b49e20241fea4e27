"""Training some rows of a value through a small side table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unifreeze_torch._internals import sparse_indices, sparse_values
from unifreeze_torch._shards import shaped_like, whole


class SideTable:
    """A copy of a unit's rows, so that optimizer state and time follow their number."""

    def __init__(self, tensor: Tensor, rows: Sequence[int], axis: int) -> None:
        self.tensor = tensor
        self._axis = axis
        self._rows = torch.tensor(rows, device=tensor.device)
        self.table = torch.nn.Parameter(self._rows_of(whole(tensor.detach())))
        # Each row's place in the side table; frozen rows go to a spare last one.
        self._places = torch.full((tensor.shape[axis],), len(rows), device=tensor.device)
        self._places[self._rows] = torch.arange(len(rows), device=tensor.device)

    def pull(self) -> None:
        self.table.copy_(self._rows_of(whole(self.tensor)))

    def push(self) -> None:
        full = whole(self.tensor)
        full.index_copy_(self._axis, self._rows, self.table)
        if full is not self.tensor:
            self.tensor.copy_(shaped_like(self.tensor, full))

    def gradient(self, grad: Tensor) -> Tensor:
        if not grad.is_sparse or self._axis:
            return self._rows_of(grad.to_dense())
        values = sparse_values(grad).to(torch.promote_types(grad.dtype, torch.float32))
        sums = values.new_zeros((len(self._rows) + 1, *grad.shape[1:]))
        return sums.index_add_(0, self._places[sparse_indices(grad)[0]], values)[:-1]

    def _rows_of(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(self._axis, self._rows).contiguous()
