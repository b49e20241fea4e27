"""Reentrant gradient checkpointing drops every gradient of a segment whose inputs need none.

That is just what a frozen embedding hands it. In that one case, in which torch would warn and
train nothing, the segment goes to the non-reentrant form. Making frozen outputs require
gradients instead would bring back the backward pass that freezing saves.
"""

from typing import Any

import torch
from torch.utils import checkpoint


def keep_gradients_under_checkpointing() -> None:
    reentrant = checkpoint.CheckpointFunction.apply

    def apply(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        needed = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        if needed or not torch.is_grad_enabled():
            return reentrant(function, preserve_rng_state, *args)
        return checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    checkpoint.CheckpointFunction.apply = staticmethod(apply)
