"""Other kernels for layers that no gradient crosses, taken where they were timed to be faster."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unifreeze.backend import Kernels
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._widened import wide, widened_linear

PLAIN = "plain"
# Below these sizes a call is so short that the test for which kernel to take would show.
_SMALLEST_MATRIX = 2**17
_TRIAL_ROWS = 2048
# Timed alone, a layer finds its weights in the CPU's cache, which flatters a kernel that copies.
_MARGIN = 1.3


def why_plain(kernels: Kernels) -> str:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return "torch is in its deterministic mode" if deterministic else kernels.off


def platform_of(device: torch.device) -> str:
    """What a timing depends on, besides the host."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    onednn = "" if torch.backends.mkldnn.enabled else " without oneDNN"
    return f"torch {torch.__version__}{onednn} on {name} with {torch.get_num_threads()} threads"


def trial_of(device: torch.device, kernel: Callable[..., Any], *args: Any) -> Any:
    """The trial of a kernel that needs nothing made ready."""

    def run() -> None:
        kernel(*args)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    return lambda: run


class LayerKernels:
    """Takes the faster kernel for frozen linear maps and for poolings."""

    FUNCTIONS = frozenset([nn.functional.linear, widened_linear])

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._chosen: dict[Any, str] = {}  # for each kind of layer and shapes of its arguments
        self.uses = 0  # of any but the plain kernel

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args and is_constant(args[0]) and not why_plain(self._kernels):
            if func is nn.functional.linear:
                return self._linear(*args, **kwargs)
            if func is widened_linear:
                return self._linear(*map(wide, args))
        return func(*args, **kwargs)

    def notes(self) -> list[str]:
        taken = set(self._chosen.values())
        return [sentence for name, sentence in _NOTES.items() if name in taken]

    def _linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        key = x.shape, weight.shape
        if self._chosen.get(key) == PLAIN or not (_suits(weight, bias) and _onednn_takes(x)):
            return nn.functional.linear(x, weight, bias)
        if key not in self._chosen:
            rows = math.prod(x.shape[1:-1])
            task = f"linear {tuple(weight.shape)} on about {Kernels.roughly(rows)} rows an example"
            sample = x[: max(_TRIAL_ROWS // rows, 1)]
            self._choose(key, task, _LINEAR, sample, weight, bias)
        return self._run(key, _LINEAR, x, weight, bias)

    def _choose(self, key: Any, task: str, kernels: Mapping[str, Any], x: Any, *rest: Any) -> None:
        trials = {name: trial_of(x.device, kernel, x, *rest) for name, kernel in kernels.items()}
        task = f"{platform_of(x.device)}: {task}"
        self._chosen[key] = self._kernels.choose(
            task, Kernels.roughly(len(x)), trials, margin=_MARGIN
        )

    def _run(self, key: Any, kernels: Mapping[str, Any], *args: Any) -> Any:
        if (name := self._chosen[key]) != PLAIN:
            self.uses += 1
            try:
                return kernels[name](*args)
            except Exception:  # a private operator may be missing, or fail in any way
                self._chosen[key] = PLAIN
        return kernels[PLAIN](*args)


def is_constant(x: Any) -> bool:
    """Whether this is an ordinary tensor that nothing differentiates."""
    return is_ordinary(x) and not x.requires_grad


def _suits(weight: Any, bias: Any = None) -> bool:
    return (
        type(weight) in (nn.Parameter, Tensor)
        and not (weight.requires_grad or (bias is not None and bias.requires_grad))
        and weight.layout is torch.strided
        and weight.is_cpu
        and weight.dtype is torch.float32
        and weight.numel() >= _SMALLEST_MATRIX
        and weight.is_contiguous()
    )


def _onednn_takes(x: Any) -> bool:
    full = x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    return bool(full and x.ndim > 1 and x.is_cpu and x.numel() and torch.backends.mkldnn.enabled)


def _onednn_linear(x: Any, weight: Any, bias: Any) -> Any:
    if x.shape[-1] != weight.shape[1]:
        raise ValueError("the input does not fit")  # torch's own kernel says so better
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


_LINEAR = {PLAIN: nn.functional.linear, "oneDNN": _onednn_linear}
_NOTES = {
    "oneDNN": "Large frozen linear layers run on oneDNN, which was timed as faster here.",
}
