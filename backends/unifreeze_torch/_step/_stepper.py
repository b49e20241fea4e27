"""A trainer's steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from unifreeze import EngineError
from unifreeze.backend import Batch, Layer, Scores, Setup, Work, scored_logits
from unifreeze.backend._refusals import require_trained
from unifreeze.backend._stepping import BaseStepper, Check, TargetChecks, loss_of
from unifreeze_torch._arrays import InputCaster, copy_of, host_view, to_numpy, to_tensor
from unifreeze_torch._shards import settle, shaped_like
from unifreeze_torch._step._gradients import Gradients
from unifreeze_torch._step._key_values import WithoutKeyValues
from unifreeze_torch._step._losses import as_wide_as, named_loss
from unifreeze_torch._step._native import NativeUpdate
from unifreeze_torch._step._update import Update, can_fuse
from unifreeze_torch._view._buffers import Copies
from unifreeze_torch._view._pins import Modes, in_mode

_NOTHING = nullcontext()
_UNREAD = 32  # losses. Reading any one of them waits for all that the device has been given.


# Calls a model on its inputs by position and by name. The second argument is another object
# whenever the model or its policy has changed.
Forward = Callable[[nn.Module, object, tuple[object, ...], Mapping[str, object]], object]


def _plain_call(
    model: nn.Module, version: object, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    return model(*args, **kwargs)


class TorchStepper(BaseStepper):
    """A prefix runner hands `step` and `evaluate` a `forward` that skips what is known."""

    def __init__(self, setup: Setup) -> None:
        native = setup.native_optimizer
        super().__init__(setup, Update() if native is None else NativeUpdate(native))
        self._evaluated: Any = None  # a model, a test that it is unchanged, and its settings
        self._half = torch.bfloat16 if setup.precision == "bfloat16" else None

    def configure(self, work: Work) -> None:
        self._work, self._model = work, runnable(work.layer)
        self._feeder, self._modes = InputCaster(self._model), Modes(self._model)
        self._copies, self._no_key_values = Copies(self._model), WithoutKeyValues(self._model)
        self._gradients = Gradients(self._setup, work)
        self._checks = TargetChecks()
        self._follow_pile()
        self.synchronous = self._feeder.device.type == "cpu"
        self.unread = 0 if self.synchronous else _UNREAD
        self._update.configure(work, self._gradients.tensors)

    def step(
        self, batch: Batch, rates: Sequence[float], seed: int, forward: Forward = _plain_call
    ) -> Any:
        gradients, update = self._gradients, self._update
        backward = partial(self._backward, forward, self._feeder(batch), batch.target, seed)
        with torch.no_grad():
            for side in gradients.sides.values():
                side.pull()
            with update.training(gradients.tensors, gradients.sides):
                if isinstance(update, NativeUpdate) and update.needs_closure:
                    self._refuse_portions(update)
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
        if not (self._evaluated and self._evaluated[0] is model and self._evaluated[1]()):
            self._evaluated = model, layer.watch(), WithoutKeyValues(model)
        fed = (feeder := InputCaster(model))(batch)
        with in_mode(model, False), torch.no_grad(), Copies(model), self._evaluated[2]:
            output = feeder.feed(partial(forward, model, self._evaluated), fed)
            loss, logits = self._loss(output, fed, self._check(batch.target)), scored_logits(output)
        for module in model.modules():
            settle(module)
        return float(loss), None if logits is None else to_numpy(logits.float())

    def notes(self) -> list[str]:
        notes = []
        if self._setup.native_optimizer is None and can_fuse(
            list(self._gradients.tensors.values())
        ):
            notes.append("Updates run on torch's fused kernels.")
        notes += super().notes()
        return notes + ["Steps compute in bfloat16 under autocast."] * bool(self._half)

    def grad_norms(self, norm_type: float) -> dict[str, float]:
        return self._gradients.norms(norm_type)

    def _backward(self, forward: Forward, batch: Batch, target: Any, seed: int) -> Any:
        gradients, share, peers = self._gradients, self._share, self._setup.peers
        seed += peers.rank if peers else 0
        sizes = tuple(getattr(x, "shape", None) for x in (*batch.inputs, *batch.named.values()))
        check = self._checks.begin(sizes, self._check(target))
        random = seeded(self._feeder.device, seed)
        with self._modes, self._copies, self._no_key_values, random, gradients:
            with self._autocast():
                output = self._feeder.feed(partial(forward, self._model, self._work), batch)
                loss = self._loss(output, batch, check)
            del output  # which may hold activations that only the backward pass should
            require_trained(loss.requires_grad)
            self._due = gradients.compute(loss, share, self._piled)
        parallel = gradients.parallel
        return parallel.joined_loss(loss, share) if parallel and share else loss.detach()

    def _to_host(self, key: str, array: Any) -> NDArray[Any]:
        return copy_of(array)

    def _from_host(self, key: str, array: NDArray[Any]) -> Any:
        return shaped_like(self._gradients.tensors[key], to_tensor(array).to(self._feeder.device))

    def _autocast(self) -> Any:
        return torch.autocast(self._feeder.device.type, self._half) if self._half else _NOTHING

    def _loss(self, output: Any, batch: Batch, check: Check) -> Any:
        if callable(self._setup.loss):
            output = as_wide_as(batch.target, output)
        return loss_of(self._setup, output, batch.target, check, named_loss)

    def _check(self, target: Any) -> Check:
        return lambda shape: self._setup.check(shape, host_view(target))

    def _refuse_portions(self, update: NativeUpdate) -> None:
        if self._portion:
            name = type(update.optimizer).__name__
            raise EngineError(f"{name} needs whole batches. Leave accumulate= out.")

    def _probe(self, backward: Callable[[], Any]) -> tuple[Any, Any]:
        for side in self._gradients.sides.values():
            side.push()
        return backward(), self._gradients.last


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Gives the body its own random numbers, and leaves the user's where they were."""
    generators: list[Any] = [torch.default_generator]
    if device.type != "cpu" and hasattr(module := getattr(torch, device.type, None), "manual_seed"):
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
    """Of a device whose module, like `torch.mps`, shows it only through functions."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.manual_seed = module.manual_seed
        self.get_state = partial(module.get_rng_state, device=device)
        self.set_state = partial(module.set_rng_state, device=device)


def runnable(layer: Layer) -> Any:
    """The model without the user's DDP, which would keep to its first policy and wait for peers."""
    wrapped = (isinstance(m, nn.parallel.DistributedDataParallel) for m in layer.native.modules())
    return layer.inner if layer.native is not layer.inner and any(wrapped) else layer.native
