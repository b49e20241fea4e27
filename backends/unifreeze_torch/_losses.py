"""The named losses."""

from typing import Any

import torch
from torch.nn import functional


def named_loss(name: str, logits: Any, target: Any) -> Any:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if name == "cross_entropy":
        classes = target.reshape(-1).long()
        if logits.ndim != 2:
            logits = logits.reshape(-1, logits.shape[-1])
        # torch's own mean is NaN when every target is ignored.
        total = functional.cross_entropy(logits, classes, reduction="sum")
        return total / (classes != -100).sum().clamp(min=1)
    target = target.reshape(logits.shape).to(logits.dtype)
    if name == "mse":
        return functional.mse_loss(logits, target)
    return functional.binary_cross_entropy_with_logits(logits, target)
