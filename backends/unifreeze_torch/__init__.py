"""unifreeze on PyTorch, through `requires_grad`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f'{error}. Install unifreeze with its "torch" extra, or run: pip install torch'
    ) from error

from unifreeze_torch._backend import TorchBackend as _TorchBackend

backend = _TorchBackend()

__all__ = ["backend"]
