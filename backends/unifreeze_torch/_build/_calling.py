"""Calling the layers of a built model. `Module.__call__` costs as much as a small layer does."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from unifreeze_torch._view._pins import only_held


def may_skip_dispatch() -> bool:
    """Whether no global hook or compiler must see each call."""
    return not (torch.compiler.is_compiling() or nn.modules.module._has_any_global_hook())


def is_bare(module: nn.Module) -> bool:
    """Whether calling a module would do nothing but run its class's `forward`."""
    own = module.__dict__  # a module's attributes are slow to look up
    return not (
        own["_forward_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or (own["_forward_pre_hooks"] and not only_held(module))
        or "forward" in own
        or "_compiled_call_impl" in own
    )


def _linear(layer: nn.Linear, x: Tensor) -> Any:
    held = layer._parameters
    if "weight" in held and "bias" in held:
        return linear(x, held["weight"], held["bias"])
    return layer.forward(x)


def _dropout(layer: nn.Dropout, x: Tensor) -> Any:
    return layer.forward(x) if layer.p and layer.training else x


_PLAIN = (
    *(nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d),
    *(nn.ReLU, nn.GELU, nn.Tanh, nn.Identity, nn.Flatten, nn.AdaptiveAvgPool2d, nn.MaxPool2d),
)
# For each class that specs are built from, what a call of a bare one comes to.
LEAVES: dict[type, Any] = {cls: cls.forward for cls in _PLAIN} | {
    nn.Linear: _linear,
    nn.Dropout: _dropout,
}
