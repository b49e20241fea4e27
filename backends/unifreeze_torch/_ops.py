"""What the core's wirings do with tensors. `torch.fx` can trace all of it."""

from typing import Any

from unifreeze.backend import Ops


class TorchOps(Ops):
    plain = True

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
