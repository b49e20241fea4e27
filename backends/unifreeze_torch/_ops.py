"""What the core's wirings do with tensors. `torch.fx` can trace all of it."""

from typing import Any

import torch
from torch import nn

from unifreeze import EngineError
from unifreeze.backend import Ops


class TorchOps(Ops):
    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def add_update(self, x: Any, update: Any) -> Any:
        total = x + update
        return total if total.dtype is x.dtype else total.type_as(x)

    def scale(self, x: Any, factor: float) -> Any:
        return x * factor

    def flatten(self, x: Any, start: int) -> Any:
        return x.flatten(start)

    def first_token(self, x: Any) -> Any:
        return x[:, 0]

    def mean_token(self, x: Any, mask: Any | None) -> Any:
        if mask is None:
            return x.mean(1)
        weights = mask.unsqueeze(-1).type_as(x)
        return (x * weights).sum(1) / weights.sum(1).clamp(min=1)

    def positions(self, ids: Any) -> Any:
        return torch.ones_like(ids).cumsum(1) - 1

    def attend(
        self, query: Any, key: Any, value: Any, mask: Any | None, heads: int, dropout: Any
    ) -> Any:
        if not isinstance(dropout, nn.Dropout | nn.Identity):
            raise EngineError("The dropout inside attention must be a Dropout or an Identity.")
        split = [torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in (query, key, value)]
        bias = None if mask is None else (mask[:, None, None].type_as(query) - 1) * -self.MASKED
        rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(*split, attn_mask=bias, dropout_p=rate)
        return mixed.transpose(1, 2).flatten(2)
