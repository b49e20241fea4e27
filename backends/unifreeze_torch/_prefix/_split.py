"""A model cut after its frozen prefix, for one `fit`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from unifreeze.backend import Batch, Cut, Request, Split, Work, leaves_in, map_leaves
from unifreeze.backend.bundled import NO_FASTER_KERNEL, NO_PREFIX
from unifreeze_torch._arrays import to_tensor
from unifreeze_torch._prefix._cutting import cut_trace
from unifreeze_torch._prefix._folding import Prefix
from unifreeze_torch._prefix._tracing import Trace, is_stock, tensors_in, trace
from unifreeze_torch._shards import is_fsdp
from unifreeze_torch._step._kernels import PLAIN, why_plain
from unifreeze_torch._step._stepper import TorchStepper
from unifreeze_torch._view._pins import in_mode


def split_model(stepper: TorchStepper, work: Work, batch: Batch, request: Request) -> Split | str:
    model, training = stepper.model, request.purpose != "evaluate"
    plain = why_plain(request.kernels) if request.kernels else "other kernels would not pay"
    if refusal := (not request.needed and plain) or _refusal(model, request):
        return refusal
    # A cut that did not pay is not made again.
    if not request.needed and (_layout(batch), request.examples) in stepper.left_whole:
        return NO_FASTER_KERNEL
    start, fed = time.perf_counter(), stepper.feeder(batch)
    pair = map_leaves(lambda t: t[[0, -1]] if torch.is_tensor(t) and t.ndim else t, fed)
    free = {id(item.value.native) for item in work.items if item.state.free}
    with in_mode(model, training):
        traced = trace(model, pair, stepper.wanted)
        if isinstance(traced, str):
            return traced
        if not is_stock(model) and not _matches(stepper, work, traced, pair):
            return "its traced graph gives other results than its code"
        cut = cut_trace(traced, free, tensors_in(pair), request.purpose == "inference")
    if not any(node in traced.constants or node.op == "call_module" for node in cut.prefix):
        return NO_PREFIX
    split = TorchSplit(
        stepper, traced, cut, fed, replace(request, kernels=None) if plain else request
    )
    overhead = time.perf_counter() - start if is_stock(model) else 0  # the cache pays for an export
    if split.kernel_for(fed, overhead) == PLAIN and not request.needed:
        stepper.left_whole.append((_layout(batch), request.examples))
        return NO_FASTER_KERNEL
    return split


class TorchSplit(Split):
    def __init__(
        self,
        stepper: TorchStepper,
        traced: Trace,
        cut: Cut[Any],
        fed: Batch,
        request: Request,
    ) -> None:
        training = request.purpose != "evaluate"
        self._stepper, self._training = stepper, training
        self._settings = _settings(stepper.model)
        # An exported graph holds every size but the batch's.
        self._any_shape, self._layout = is_stock(stepper.model), _layout(fed)
        self._arguments = _layout(fed, shapes=False)
        stepper.layer_kernels.rewrite(traced.graph, traced.constants)
        rest = traced.compile(cut.rest, cut.edge, traced.outputs)
        self._rest = lambda *features: traced.rebuild(rest(*features))
        self._prefix = Prefix(traced, cut, stepper.half if training else None, request)

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return self._prefix.notes()

    def kernel_for(self, fed: Batch, overhead: float) -> str:
        with torch.no_grad(), self._stepper.computing(self._training):
            return self._prefix.kernel_for(tensors_in(fed), overhead)

    def serves(self, batch: Batch) -> bool:
        if self._any_shape:
            return _layout(batch, shapes=False) == self._arguments
        return _layout(batch) == self._layout

    def current(self) -> bool:
        return _settings(self._stepper.model) == self._settings

    def features(self, batch: Batch) -> list[Any]:
        tensors = tensors_in(self._stepper.feeder(replace(batch, target=None)))
        with torch.no_grad(), self._stepper.computing(self._training):
            # At 1 x 1, contiguous() keeps channels-last strides. The next kernel would then round
            # otherwise than on the cache's copy, and a resumed run would not be the same.
            return [t.contiguous().view(-1).view(t.shape) for t in self._prefix(tensors)]

    def step(self, features: Sequence[Any], target: Any, rates: Sequence[float], seed: int) -> Any:
        return self._stepper.train(self._rest, self._batch(features, target), target, rates, seed)

    def evaluate(self, features: Sequence[Any], target: Any) -> Any:
        with self._stepper.computing(False):
            return self._stepper.score(self._rest, self._batch(features, target), target)

    def _batch(self, features: Sequence[Any], target: Any) -> Batch:
        feeder = self._stepper.feeder
        tensors = (
            to_tensor(f).to(feeder.device) if isinstance(f, np.ndarray) else f for f in features
        )
        return Batch(tuple(tensors), {}, map_leaves(feeder.convert, target))


def _refusal(model: nn.Module, request: Request) -> str:
    for module in model.modules():
        if is_fsdp(module):
            return "FSDP2 gathers each layer's values only while it runs"
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        foreign = (h for h in hooks if not getattr(h, "__module__", "").startswith("unifreeze"))
        if module._backward_hooks or next(foreign, None) is not None:
            return f"{type(module).__name__} has a hook, which must see every batch"
        if vars(module).get("gradient_checkpointing") is True:
            return "a traced graph would lose its gradient checkpointing"
        if getattr(module, "max_norm", None) is not None:
            return "an embedding with max_norm rewrites its rows as it runs"
    if not request.needed:
        if not any(
            isinstance(m, nn.Conv2d) and not m.weight.requires_grad for m in model.modules()
        ):
            return "it has no frozen convolution to fold"
        if not is_stock(model):
            return "exporting its graph takes seconds, which only the cache is sure to repay"
    return ""


def _matches(stepper: TorchStepper, work: Work, traced: Trace, pair: Batch) -> bool:
    """Export drops what it cannot see, such as a custom backward pass, so both are tried."""
    nodes = [node for node in traced.graph.nodes if node.op != "output"]
    graph = traced.compile(nodes, traced.data, traced.outputs)
    by_graph = Batch(tuple(tensors_in(pair)), {}, pair.target)
    moving = [i.value.native for i in work.items if i.state.free and not i.trainable]
    before = [tensor.clone() for tensor in moving]
    try:
        expected = stepper.rehearse(stepper.model, pair)
        got = stepper.rehearse(lambda *x: traced.rebuild(graph(*x)), by_graph)
    finally:
        for tensor, old in zip(moving, before, strict=True):
            tensor.data.copy_(old)
    scale = max(float(tensor.abs().max()) for tensor in expected[1:] or expected if tensor.numel())
    return len(got) == len(expected) and all(
        torch.allclose(a, b, rtol=1e-3, atol=1e-4 * scale)
        for a, b in zip(got, expected, strict=True)
    )


def _layout(batch: Batch, shapes: bool = True) -> Any:
    leaves = leaves_in((batch.inputs, batch.named))
    return *batch.named, *(
        (shapes and tuple(x.shape[1:])) if hasattr(x, "shape") else x for x in leaves
    )


def _settings(model: nn.Module) -> list[Any]:
    plain = bool | int | float | str
    return [
        [len(module._forward_hooks), len(module._forward_pre_hooks)]
        + [
            v
            for k, v in vars(module).items()
            if isinstance(v, plain) and not k.endswith(("training", "mode"))
        ]
        for module in model.modules()
    ]
