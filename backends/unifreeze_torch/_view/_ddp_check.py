"""In the user's own loop, DDP keeps to the flags that it found. This reports a later change.

Unreported, an unfreeze lets the processes drift apart in silence.
"""

from weakref import WeakKeyDictionary

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from unifreeze import PolicyError
from unifreeze_torch._internals import pre_hooks, rebuild_buckets, reduced_tensors, running_ddp

_reduced: WeakKeyDictionary[DistributedDataParallel, set[int]] = WeakKeyDictionary()


def check_under_ddp(module: nn.Module) -> None:
    """Has a module that is new, or whose flags change, check them against any DDP that runs it."""
    running = distributed.is_available() and distributed.is_initialized()
    if running and _check not in pre_hooks(module).values():
        module.register_forward_pre_hook(_check)


def follow_flags(ddp: DistributedDataParallel) -> None:
    """Makes DDP's buckets again, in place, if they are not those of the trainable values."""
    ignored = ddp.parameters_to_ignore
    wanted = (t for n, t in ddp.module.named_parameters() if t.requires_grad and n not in ignored)
    if set(map(id, wanted)) == _reduced_by(ddp):
        return
    rebuild_buckets(ddp)
    del _reduced[ddp]


def _reduced_by(ddp: DistributedDataParallel) -> set[int]:
    """The ids of the tensors whose gradients it exchanges."""
    if ddp not in _reduced:
        _reduced[ddp] = set(map(id, reduced_tensors(ddp)))
    return _reduced[ddp]


def _check(module: nn.Module, inputs: object) -> None:
    ddp = running_ddp()
    if ddp is None or not (torch.is_grad_enabled() and ddp.require_backward_grad_sync):
        return
    for tensor in module.parameters():
        held = id(tensor) in _reduced_by(ddp)
        if tensor.requires_grad == held or (held and ddp.find_unused_parameters):
            continue
        path = next(name for name, other in ddp.module.named_parameters() if other is tensor)
        if path not in ddp.parameters_to_ignore:
            change = "was frozen" if held else "became trainable"
            raise PolicyError(
                f'"{path}" {change} after the model went into DistributedDataParallel, which '
                "cannot follow that. In every process, wrap it again:\n"
                "    model = DistributedDataParallel(model.module)"
            )
