"""Timing kernels against each other, and oneDNN's for linear layers that no gradient crosses."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unifreeze.backend import Choice, Kernels
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._devices import wait_for
from unifreeze_torch._internals import Feature, onednn_linear
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._widened import wide, widened_linear

PLAIN, _ONEDNN = "plain", "oneDNN"
# Below this size a call is so short that the test for which kernel to take would show.
_SMALLEST_MATRIX = 2**17

Sizes = int | Sequence[int]


class ConvArguments(NamedTuple):
    """The arguments of a convolution after its input, with a size for each spatial axis."""

    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]  # empty if it is given by name
    padding_name: str | None
    dilation: list[int]
    groups: int

    @staticmethod
    def of(
        input: object,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> "ConvArguments":
        """Reads a call of `torch.conv1d`, `conv2d` or `conv3d`."""

        def each(sizes: Sizes) -> list[int]:
            listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
            return listed * (weight.ndim - 2) if len(listed) == 1 else listed

        numbers, name = ([], padding) if isinstance(padding, str) else (each(padding), None)
        return ConvArguments(weight, bias, each(stride), numbers, name, each(dilation), groups)


def why_plain(kernels: Kernels) -> str:
    """Why only torch's own kernels may run, or ""."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    return "torch is in its deterministic mode" if deterministic else kernels.off


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled and torch.backends.mkldnn.is_available())


def platform_of(device: torch.device) -> str:
    """What a timing depends on, besides the host."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    onednn = "" if has_onednn() else " without oneDNN"
    return f"torch {torch.__version__}{onednn} on {name} with {torch.get_num_threads()} threads"


@contextmanager
def turn(choice: Choice, size: int, device: torch.device) -> Iterator[str]:
    """Gives the kernel for a batch of so many examples, and times the body while that is wanted."""
    if settled := choice.settled:
        yield settled
        return
    name = choice.next(size)
    wait_for(device)
    start = time.perf_counter()
    yield name
    wait_for(device)
    choice.record(name, size, time.perf_counter() - start)


class LayerKernels:
    """Takes the faster kernel for frozen linear maps."""

    FUNCTIONS = frozenset([functional.linear, widened_linear])

    def __init__(self, kernels: Kernels, allowed: Allowed) -> None:
        self._kernels = kernels
        self._allowed = allowed
        self._smallest = _SMALLEST_MATRIX if allowed.thresholds else 0
        self._choices: dict[tuple[torch.Size, int], Choice] = {}  # by weight and rows an example
        self.uses = 0  # of the other kernel, or of a timing

    def run(self, func: object, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
        """Calls one of `FUNCTIONS`."""
        assert callable(func)
        if not args or not _is_constant(args[0]) or why_plain(self._kernels):
            return func(*args, **kwargs)
        return self._linear(*map(wide, args) if func is widened_linear else args, **kwargs)

    def notes(self) -> list[str]:
        if any(choice.settled == _ONEDNN for choice in self._choices.values()):
            return ["Large frozen linear layers run on oneDNN, which was timed as faster here."]
        return []

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.numel() < self._smallest or not _onednn_takes(x, weight, bias):
            return functional.linear(x, weight, bias)
        choice = self._choice_for(x, weight)
        if choice.settled == PLAIN:
            return functional.linear(x, weight, bias)
        self.uses += 1
        with turn(choice, x.numel() // x.shape[-1], x.device) as kernel:
            if kernel == _ONEDNN and self._allowed(Feature.LINEAR):
                try:
                    return onednn_linear(x, weight, bias)
                except Exception:  # a private operator may fail in any way
                    choice.settle(PLAIN)
            elif kernel == _ONEDNN:
                choice.settle(PLAIN)
            return functional.linear(x, weight, bias)

    def _choice_for(self, x: Tensor, weight: Tensor) -> Choice:
        rows = Kernels.roughly(math.prod(x.shape[1:-1]))
        if (weight.shape, rows) not in self._choices:
            work = f"linear {tuple(weight.shape)} on about {rows} rows an example"
            task = f"{platform_of(x.device)}: {work}"
            self._choices[weight.shape, rows] = self._kernels.choice(task, len(x), (PLAIN, _ONEDNN))
        return self._choices[weight.shape, rows]


def _is_constant(x: Tensor) -> bool:
    """Whether this is an ordinary tensor that nothing differentiates."""
    return is_ordinary(x) and not x.requires_grad


def _onednn_takes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return False
    dense = type(weight) in (nn.Parameter, Tensor) and weight.layout is torch.strided
    if not (dense and weight.ndim == 2 and weight.is_contiguous()):
        return False
    full = x.dtype is weight.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    fits = x.ndim > 1 and x.numel() > 0 and x.shape[-1] == weight.shape[1]
    return full and fits and x.is_cpu and weight.is_cpu and has_onednn()
