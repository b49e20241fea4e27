"""MXNet tracks a biased variance, and PyTorch an unbiased one. Built norms follow PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unifreeze_mxnet._build._layers import BatchNorm
from unifreeze_mxnet._family import blocks_in
from unifreeze_mxnet._step._split_norms import TWIN
from unifreeze_mxnet._view._pins import is_pinned


class Variances:
    def __init__(self, block: Any) -> None:
        norms = (b for b in blocks_in(block) if isinstance(b, BatchNorm))
        self._norms = {norm.running_var.name + TWIN * bool(is_pinned(norm)): norm for norm in norms}

    @contextmanager
    def counting(self) -> Iterator[dict[str, int]]:
        """Finds, in a pass over the block itself, how many numbers each norm averages."""
        counts: dict[str, int] = {}

        def count(norm: Any, inputs: Any) -> None:
            if hasattr(inputs[0], "size"):
                counts[norm.running_var.name] = inputs[0].size // inputs[0].shape[1]

        live = (norm for norm in self._norms.values() if not is_pinned(norm))
        hooks = [norm.register_forward_pre_hook(count) for norm in live]
        try:
            yield counts
        finally:
            for hook in hooks:
                hook.detach()

    @contextmanager
    def unbiased(self, counts: Mapping[str, int], twins: Mapping[str, Any]) -> Iterator[None]:
        """Put this around a backward pass, in which MXNet moves the statistics.

        Dividing the old variance by n / (n - 1), and multiplying the new one, scales just the
        batch's share.
        """
        moving = {name: norm for name, norm in self._norms.items() if name in counts}
        factors = [
            (twins.get(name, norm.running_var.list_data()[0]), n / max(n - 1, 1))
            for name, norm in moving.items()
            for n in [counts[name]]
        ]
        for variance, factor in factors:
            variance /= factor
        try:
            yield
        finally:
            for variance, factor in factors:
                variance *= factor
        for norm in moving.values():
            norm.num_batches_tracked += 1
