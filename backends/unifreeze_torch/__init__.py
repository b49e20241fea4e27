"""unifreeze on PyTorch, through `requires_grad`."""

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError(
        f'{error}. Install unifreeze with its "torch" extra, or run: pip install torch'
    ) from error

from unifreeze._pickles import alias_for_pickles as _alias_for_pickles
from unifreeze.backend._arrays import array_owners as _array_owners
from unifreeze_torch._backend import TorchBackend as _TorchBackend

backend = _TorchBackend()
# torch.compile could not follow the search for these arrays' backend.
for _cls in (torch.Tensor, torch.nn.Parameter):
    _array_owners[_cls] = backend.name, backend.arrays

# Where release 0.1 had the modules that its pickles name, and where they are now.
_MOVED = {
    "_hosting": "_external",
    "_step._own_loop": "_own_loop._optimizer",
    "_view": "_view._view",
    "_pins": "_view._pins",
    "_guards": "_view._guards",
    "_ddp_check": "_view._ddp_check",
    "_group": "_build._group",
    "_linears": "_build._linears",
}
_alias_for_pickles(__name__, _MOVED)

__all__ = ["backend"]
