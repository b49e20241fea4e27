"""Other kernels for layers that no gradient crosses, taken where they were timed to be faster."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

from unifreeze.backend import Kernels

PLAIN = "plain"
# Below these sizes a call is so short that the test for which kernel to take would show.
_SMALLEST_MATRIX, _SMALLEST_MAP = 2**17, 2**16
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


def check_bfloat16(kernels: Kernels, model: nn.Module, device: torch.device) -> None:
    """Times one layer of the kind that takes this model's time, in both types."""
    if why_plain(kernels):
        return
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    scale = 1 if device.type == "cpu" else 16
    shapes: Any = (256 * scale, 512), (512 * scale, 512)
    kernel = nn.functional.conv2d if convolves else nn.functional.linear
    if convolves:
        shapes = (2 * scale, 64, 28, 28), (64 * scale, 64, 3, 3)

    def trial(dtype: torch.dtype) -> Any:
        return trial_of(
            device, kernel, *(torch.ones(s, dtype=dtype, device=device) for s in shapes)
        )

    task = f"{platform_of(device)}: {kernel.__name__} in each precision"
    trials = {name: trial(getattr(torch, name)) for name in ("float32", "bfloat16")}
    kernels.check_precision(task, trials)


class LayerKernels:
    """While active, a model's frozen linear layers and its poolings take the faster kernel."""

    def __init__(self, model: nn.Module, kernels: Kernels) -> None:
        self._kernels = kernels
        self._chosen: dict[Any, str] = {}  # for each kind of layer and shapes of its arguments
        self._forwards: dict[nn.Module, Any] = {}
        self._idle: set[Any] = set()
        modules = list(model.modules())
        if any(m._compiled_call_impl or "_orig_mod" in m._modules for m in modules):
            return
        for module in modules:
            # Pruning and weight norm compute a weight anew at each call, frozen or not.
            stored = type(module) is nn.Linear and module._parameters.keys() == {"weight", "bias"}
            if stored and _suits(module.weight, module.bias):
                self._forwards[module] = partial(self._linear_layer, module)
            elif type(module) is nn.MaxPool2d:
                self._forwards[module] = partial(self._pooling_layer, module)

    @contextmanager
    def active(self, sizes: Any = None) -> Iterator[None]:
        """Asking costs a small step 2%, so inputs of `sizes` that took no other kernel don't."""
        self._on = bool(self._forwards) and sizes not in self._idle and not why_plain(self._kernels)
        self._used, forwards = False, self._forwards.items() if self._on else ()
        for layer, forward in forwards:
            vars(layer).setdefault("forward", forward)
        try:
            yield
        finally:
            for layer, forward in forwards:
                if vars(layer).get("forward") is forward:
                    del vars(layer)["forward"]
        if self._on and sizes and not self._used:
            self._idle.add(sizes)

    def rewrite(self, graph: fx.Graph, constants: Mapping[fx.Node, Any]) -> None:
        """Does the same for the linear maps of an exported graph, which calls no layers."""

        def linear(x: Any, weight: Any, bias: Any = None) -> Any:
            return (self._linear if self._on else nn.functional.linear)(x, weight, bias)

        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
            held = [arg for arg in node.args[1:] if arg is not None]
            if all(arg in constants for arg in held) and _suits(*map(constants.get, held)):
                node.target = linear

    def notes(self) -> list[str]:
        taken = set(self._chosen.values())
        return [sentence for name, sentence in _NOTES.items() if name in taken]

    def _linear_layer(self, layer: nn.Linear, input: Any) -> Any:
        return self._linear(input, layer.weight, layer.bias)

    def _linear(self, x: Any, weight: Any, bias: Any) -> Any:
        if not (_is_constant(x) and x.ndim > 1):
            return nn.functional.linear(x, weight, bias)
        key = x.shape, weight.shape
        if self._chosen.get(key) == PLAIN or not _onednn_takes(x):
            return nn.functional.linear(x, weight, bias)
        if key not in self._chosen:
            rows = math.prod(x.shape[1:-1])
            task = f"linear {tuple(weight.shape)} on about {Kernels.roughly(rows)} rows an example"
            sample = x[: max(_TRIAL_ROWS // rows, 1)]
            self._choose(key, task, _LINEAR, sample, weight, bias)
        return self._run(key, _LINEAR, x, weight, bias)

    def _pooling_layer(self, layer: nn.MaxPool2d, input: Any) -> Any:
        x = input
        usual = _is_constant(x) and x.ndim == 4 and x.is_contiguous() and not layer.return_indices
        if not usual or x.numel() < _SMALLEST_MAP:
            return _POOLING[PLAIN](x, layer)
        if (key := (x.shape, x.dtype, layer)) not in self._chosen:
            task = f"{layer} on {x.dtype} of about {list(map(Kernels.roughly, x.shape[1:]))}"
            self._choose(key, task, _POOLING, x[:8], layer)
        return self._run(key, _POOLING, x, layer)

    def _choose(self, key: Any, task: str, kernels: Mapping[str, Any], x: Any, *rest: Any) -> None:
        trials = {name: trial_of(x.device, kernel, x, *rest) for name, kernel in kernels.items()}
        task = f"{platform_of(x.device)}: {task}"
        self._chosen[key] = self._kernels.choose(
            task, Kernels.roughly(len(x)), trials, margin=_MARGIN
        )

    def _run(self, key: Any, kernels: Mapping[str, Any], *args: Any) -> Any:
        if (name := self._chosen[key]) != PLAIN:
            self._used = True
            try:
                return kernels[name](*args)
            except Exception:  # a private operator may be missing, or fail in any way
                self._chosen[key] = PLAIN
        return kernels[PLAIN](*args)


def _is_constant(x: Any) -> bool:
    """Whether this is an ordinary tensor that nothing differentiates, batches or traces."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.requires_grad
        or x.layout is not torch.strided
        or x.is_nested
        # These differentiate and batch without setting requires_grad.
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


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
    return bool(full and x.is_cpu and x.numel() and torch.backends.mkldnn.enabled)


def _onednn_linear(x: Any, weight: Any, bias: Any) -> Any:
    if x.shape[-1] != weight.shape[1]:
        raise ValueError("the input does not fit")  # torch's own kernel says so better
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _pool_channels_last(x: Any, layer: nn.MaxPool2d) -> Any:
    return nn.MaxPool2d.forward(layer, x.contiguous(memory_format=torch.channels_last)).contiguous()


_LINEAR = {PLAIN: nn.functional.linear, "oneDNN": _onednn_linear}
_POOLING = {PLAIN: lambda x, layer: type(layer).forward(layer, x), "pooled": _pool_channels_last}
_NOTES = {
    "oneDNN": "Large frozen linear layers run on oneDNN, which was timed as faster here.",
    "pooled": "Max pooling runs channels-last, which was timed as faster here.",
}
