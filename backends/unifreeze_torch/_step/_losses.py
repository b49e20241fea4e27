"""The named losses."""

import torch
from torch import Tensor
from torch.nn import functional

from unifreeze.backend import leaves_in, map_leaves
from unifreeze_torch._widened import is_half


def as_wide_as(target: object, output: object) -> object:
    """A 16-bit output in float32 if its targets are, since some of torch's losses take one type."""
    if not any(getattr(leaf, "dtype", None) is torch.float32 for leaf in leaves_in(target)):
        return output
    if not any(torch.is_tensor(leaf) and is_half(leaf) for leaf in leaves_in(output)):
        return output
    return map_leaves(lambda x: x.float() if torch.is_tensor(x) and is_half(x) else x, output)


def named_loss(name: str, logits: Tensor, target: Tensor) -> Tensor:
    if logits.itemsize < 4:
        logits = logits.float()
    if name == "cross_entropy":
        classes = (target if target.ndim == 1 else target.reshape(-1)).long()
        if logits.ndim != 2:
            logits = logits.reshape(-1, logits.shape[-1])
        if classes.is_cpu and classes.numpy()[0] != -100:
            return functional.cross_entropy(logits, classes)
        # torch's own mean is NaN when every target is ignored.
        total = functional.cross_entropy(logits, classes, reduction="sum")
        return total / (classes != -100).sum().clamp(min=1)
    target = target.reshape(logits.shape).to(logits.dtype)
    if name == "mse":
        return functional.mse_loss(logits, target)
    return functional.binary_cross_entropy_with_logits(logits, target)
