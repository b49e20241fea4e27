"""A trainer's steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from unifreeze import EngineError
from unifreeze.backend import Batch, Layer, Scores, Setup, Work, leaves_in, map_leaves
from unifreeze.backend._refusals import require_trained
from unifreeze.backend._stepping import (
    BaseStepper,
    Check,
    Parts,
    ProjectingLoss,
    TargetChecks,
    loss_of,
    scores_of,
)
from unifreeze_torch._arrays import InputCaster, copy_of, host_view, to_numpy, to_tensor
from unifreeze_torch._shards import settle, shaped_like
from unifreeze_torch._step._gradients import Gradients
from unifreeze_torch._step._native import NativeUpdate
from unifreeze_torch._step._update import Update, can_fuse
from unifreeze_torch._view._buffers import Copies
from unifreeze_torch._view._pins import Modes, in_mode
from unifreeze_torch._widened import is_half

_NOTHING = nullcontext()
_UNREAD = 32  # losses. Reading any one of them waits for all that the device has been given.


# Calls a model on its inputs by position and by name. The second argument is another object
# whenever the model or its policy has changed.
Forward = Callable[[nn.Module, object, tuple[object, ...], Mapping[str, object]], object]


def _plain_call(
    model: nn.Module, version: object, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    return model(*args, **kwargs)


class _Evaluated(NamedTuple):
    """The model that was last evaluated. It is made anew whenever that has changed."""

    model: nn.Module
    unchanged: Callable[[], bool]
    no_key_values: "_WithoutKeyValues"


class TorchStepper(BaseStepper):
    """Takes a trainer's steps. A prefix runner hands it a `forward` that skips known work."""

    def __init__(self, setup: Setup) -> None:
        native = setup.native_optimizer
        super().__init__(setup, Update() if native is None else NativeUpdate(native))
        self._evaluated: _Evaluated | None = None
        self._autocast_to = torch.bfloat16 if setup.precision == "bfloat16" else None

    def configure(self, work: Work) -> None:
        self._work = work
        self._model = runnable(work.layer)
        self._caster = InputCaster(self._model)
        self._modes = Modes(self._model)
        self._copies = Copies(self._model)
        self._no_key_values = _WithoutKeyValues(self._model)
        self._gradients = Gradients(self._setup, work)
        self._checks = TargetChecks()
        self._drop_stale_gradients()
        self.synchronous = self._caster.device.type == "cpu"
        self.unread = 0 if self.synchronous else _UNREAD
        self._update.configure(work, self._gradients.tensors)

    def step(
        self, batch: Batch, rates: Sequence[float], seed: int, forward: Forward = _plain_call
    ) -> Tensor:
        gradients, update = self._gradients, self._update
        fed = self._caster(self._selecting(batch))
        backward = partial(self._backward, forward, fed, batch.target, seed)
        self.parts = {}
        with torch.no_grad():
            for side in gradients.sides.values():
                side.pull()
            with update.training(gradients.tensors, gradients.sides):
                if isinstance(update, NativeUpdate) and update.needs_closure:
                    self._refuse_accumulation(update)
                    loss = update.search(gradients.tensors, partial(self._probe, backward))
                else:
                    loss = backward()
                    if self._due:
                        update.apply(gradients.tensors, gradients.last, rates)
            for side in gradients.sides.values():
                side.push()
        return loss

    def evaluate(self, layer: Layer, batch: Batch, forward: Forward = _plain_call) -> Scores:
        model = runnable(layer)
        last = self._evaluated
        if not (last and last.model is model and last.unchanged()):
            last = self._evaluated = _Evaluated(model, layer.watch(), _WithoutKeyValues(model))
        caster = InputCaster(model)
        fed = caster(self._selecting(batch))
        with in_mode(model, False), torch.no_grad(), Copies(model), last.no_key_values:
            output = caster.feed(partial(forward, model, last), fed)
            output = self._for_loss(output, fed)
            check = self._check(batch.target)
            loss, parts, logits = scores_of(self._setup, output, fed.target, check, named_loss)
        self.parts = dict(zip(parts, _means(parts, loss), strict=True))
        for module in model.modules():
            settle(module)
        return float(loss), None if logits is None else to_numpy(logits.float())

    def call_settings(self, layer: Layer) -> AbstractContextManager[None]:
        return _WithoutKeyValues(runnable(layer))

    def seeded(self, layer: Layer, seed: int) -> AbstractContextManager[None]:
        first = next(layer.native.parameters(), None)
        return seeded(torch.device("cpu") if first is None else first.device, seed)

    def notes(self) -> list[str]:
        notes = []
        tensors = list(self._gradients.tensors.values())
        if self._setup.native_optimizer is None and can_fuse(tensors):
            notes.append("Updates run on torch's fused kernels.")
        notes += super().notes()
        if self._autocast_to:
            notes.append("Steps compute in bfloat16 under autocast.")
        return notes

    def grad_norms(self, norm_type: float) -> dict[str, float]:
        return self._gradients.norms(norm_type)

    def _backward(self, forward: Forward, batch: Batch, target: object, seed: int) -> Tensor:
        gradients, share, peers = self._gradients, self._share, self._setup.peers
        seed += peers.rank if peers else 0
        sizes = tuple(getattr(x, "shape", None) for x in (*batch.inputs, *batch.named.values()))
        check = self._checks.begin(sizes, self._check(target))
        random = seeded(self._caster.device, seed)
        with self._modes, self._copies, self._no_key_values, random, gradients:
            with self._autocast():
                output = self._caster.feed(partial(forward, self._model, self._work), batch)
                output = self._for_loss(output, batch)
                loss, parts = loss_of(self._setup, output, batch.target, check, named_loss)
            del output  # which may hold activations that only the backward pass should
            require_trained(loss.requires_grad)
            self._due = gradients.compute(loss, share, self._accumulate_gradients)
        figures = [loss.detach(), *_means(parts, loss)]
        if gradients.parallel and share:
            figures = gradients.parallel.joined(figures, share)
        if parts and not self.parts:  # a line search runs this again, and reports its first loss
            self.parts = dict(zip(parts, figures[1:], strict=True))
        return figures[0]

    def _to_host(self, key: str, array: Tensor) -> NDArray[np.generic]:
        return copy_of(array)

    def _from_host(self, key: str, array: NDArray[np.generic]) -> Tensor:
        return shaped_like(self._gradients.tensors[key], to_tensor(array).to(self._caster.device))

    def _autocast(self) -> AbstractContextManager[object]:
        dtype = self._autocast_to
        return torch.autocast(self._caster.device.type, dtype) if dtype else _NOTHING

    def _selecting(self, batch: Batch) -> Batch:
        """The batch with its target as the loss takes it."""
        loss, y = self._setup.loss, batch.target
        if not isinstance(loss, ProjectingLoss):
            return batch
        return replace(batch, target=loss.select(y, host_view(y), few_sizes=False))

    def _for_loss(self, output: object, batch: Batch) -> object:
        return as_wide_as(batch.target, output) if callable(self._setup.loss) else output

    def _check(self, target: object) -> Check:
        return lambda shape: self._setup.check(shape, host_view(target))

    def _refuse_accumulation(self, update: NativeUpdate) -> None:
        if self._next_weight:
            name = type(update.optimizer).__name__
            raise EngineError(f"{name} needs whole batches. Leave accumulate= out.")

    def _probe(self, backward: Callable[[], Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and the gradients, for an optimizer that asks for them itself."""
        for side in self._gradients.sides.values():
            side.push()
        return backward(), self._gradients.last


def _means(parts: Parts, loss: Tensor) -> list[Tensor]:
    tensors = (torch.as_tensor(part).detach() for part in parts.values())
    return [tensor.float().mean().to(loss.device) for tensor in tensors]


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Gives the body its own random numbers, and leaves the user's where they were."""
    generators: list[torch.Generator | _Generator] = [torch.default_generator]
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    if hasattr(module, "manual_seed"):
        listed = getattr(module, "default_generators", None)
        generators.append(listed[device.index] if listed else _Generator(module, device))
    before = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)


class _Generator:
    """The generator of a device whose module, like `torch.mps`, shows it only as functions."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.manual_seed = module.manual_seed
        self.get_state = partial(module.get_rng_state, device=device)
        self.set_state = partial(module.set_rng_state, device=device)


def runnable(layer: Layer) -> nn.Module:
    """The model without the user's DDP, which would keep to its first policy and wait for peers."""
    wrapped = (isinstance(m, nn.parallel.DistributedDataParallel) for m in layer.native.modules())
    return layer.inner if layer.native is not layer.inner and any(wrapped) else layer.native


class _WithoutKeyValues:
    """Turns transformers' `use_cache` off unless a call passes it, as only generation needs it.

    transformers keeps packed texts apart only in a call that has no cache. The setting is made
    in the configs, so it also reaches a model that lies within one of the user's.
    """

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        stock = (config for config in configs if hasattr(type(config), "from_pretrained"))
        self._configs = list({id(config): config for config in stock}.values())
        self._caching: list[dict[str, object]] = []

    def __enter__(self) -> None:
        if self._configs:
            self._caching = [vars(each) for each in self._configs if vars(each).get("use_cache")]
            self._set(False)

    def __exit__(self, *error: object) -> None:
        if self._caching:
            self._set(True)

    def _set(self, on: bool) -> None:
        for settings in self._caching:
            settings["use_cache"] = on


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
