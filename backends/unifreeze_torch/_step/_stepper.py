"""A trainer's steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from unifreeze.backend import Batch, Layer, Setup, Split, Work, logits_of, own_loss, scored_logits
from unifreeze.backend.bundled import BundledStepper, Check, TargetChecks, loss_of, require_trained
from unifreeze_torch._arrays import Feeder, host_view, to_numpy
from unifreeze_torch._shards import settle
from unifreeze_torch._step._gradients import Gradients
from unifreeze_torch._step._kernels import LayerKernels, check_bfloat16
from unifreeze_torch._step._losses import named_loss
from unifreeze_torch._step._update import NativeUpdate, Update, can_fuse
from unifreeze_torch._view._pins import Modes, in_mode

Forward = Callable[..., Any]
_NOTHING = nullcontext()


class TorchStepper(BundledStepper):
    def __init__(self, setup: Setup, cut: Callable[..., Split | str]) -> None:
        native = setup.native_optimizer
        super().__init__(setup, cut, Update() if native is None else NativeUpdate(native))
        self._evaluated: Any = None  # a model, a test that it is unchanged, and its kernels
        self.half = torch.bfloat16 if setup.precision == "bfloat16" else None

    def configure(self, work: Work) -> None:
        self._work, self.model = work, runnable(work.layer)
        self.feeder, self._modes = Feeder(self.model), Modes(self.model)
        self._gradients = Gradients(self._setup, work)
        self.layer_kernels = LayerKernels(self.model, self._setup.kernels)
        if self.half:
            check_bfloat16(self._setup.kernels, self.model, self.feeder.device)
        self.left_whole: list[Any] = []
        self._checks = TargetChecks()
        self._update.configure(work, self._gradients.tensors)

    def step(self, batch: Batch, rates: Sequence[float], seed: int) -> Any:
        return self.train(self.model, self.feeder(batch), batch.target, rates, seed)

    def train(
        self, forward: Forward, batch: Batch, target: Any, rates: Sequence[float], seed: int
    ) -> Any:
        """One step of any function that computes the model's output from tensors."""
        gradients, update = self._gradients, self._update
        with torch.no_grad():
            for side in gradients.sides.values():
                side.pull()
            if isinstance(update, NativeUpdate) and update.needs_closure:
                backward = partial(self._backward, forward, batch, target, seed)
                loss = self._search(update.optimizer, backward)
            else:
                loss = self._backward(forward, batch, target, seed)
                update.apply(gradients.tensors, gradients.last, rates)
            for side in gradients.sides.values():
                side.push()
        return loss

    def evaluate(self, layer: Layer, batch: Batch) -> tuple[float, NDArray[Any] | None]:
        model = runnable(layer)
        if not (self._evaluated and self._evaluated[0] is model and self._evaluated[1]()):
            self._evaluated = model, layer.watch(), LayerKernels(model, self._setup.kernels)
        with in_mode(model, False), self._evaluated[2].active():
            scored = self.score(model, Feeder(model)(batch), batch.target)
        for module in model.modules():
            settle(module)
        return scored

    def score(self, forward: Forward, batch: Batch, target: Any) -> tuple[float, Any]:
        with torch.no_grad():
            output = forward(*batch.inputs, **batch.named)
            loss, logits = self._loss(output, batch, self._check(target)), scored_logits(output)
        return float(loss), None if logits is None else to_numpy(logits.float())

    def notes(self) -> list[str]:
        notes = ["Autograd keeps no graph for the frozen prefix."]
        if self._setup.native_optimizer is None and can_fuse(
            list(self._gradients.tensors.values())
        ):
            notes.append("Updates run on torch's fused kernels.")
        notes += self.layer_kernels.notes()
        notes += super().notes()
        return notes + ["Steps compute in bfloat16 under autocast."] * bool(self.half)

    def wanted(self, output: Any) -> Any:
        """The parts of an output that a traced graph must give. Others may not be tensors."""
        if callable(self._setup.loss):
            return output
        if self._setup.named:
            return logits_of(output)
        return {"loss": own_loss(output), "logits": scored_logits(output)}

    def computing(self, training: bool) -> ExitStack:
        """The mode and precision in which half of a cut model runs."""
        stack = ExitStack()
        stack.enter_context(self.layer_kernels.active())
        if not training:
            stack.enter_context(in_mode(self.model, False))
            return stack
        stack.enter_context(self._modes)
        stack.enter_context(self._autocast())
        return stack

    def rehearse(self, forward: Forward, batch: Batch) -> list[Any]:
        """A loss and its gradients in the model's present mode, with no update."""
        with seeded(self.feeder.device, 0), torch.enable_grad():
            loss = self._loss(
                forward(*batch.inputs, **batch.named), batch, self._check(batch.target)
            )
            grads = self._gradients.of(loss) if loss.requires_grad else {}
        return [loss.detach(), *(grad.to_dense() for grad in grads.values())]

    def grad_norms(self, norm_type: float) -> dict[str, float]:
        return self._gradients.norms(norm_type)

    def _backward(self, forward: Forward, batch: Batch, target: Any, seed: int) -> Any:
        gradients, share, peers = self._gradients, self._share, self._setup.peers
        seed += peers.rank if peers else 0
        sizes = tuple(getattr(x, "shape", None) for x in (*batch.inputs, *batch.named.values()))
        check = self._checks.begin(sizes, self._check(target))
        kernels = self.layer_kernels.active(sizes)
        with self._modes, kernels, seeded(self.feeder.device, seed), gradients:
            with self._autocast():
                loss = self._loss(forward(*batch.inputs, **batch.named), batch, check)
            require_trained(loss.requires_grad)
            gradients.compute(loss, share)
        parallel = gradients.parallel
        return parallel.joined_loss(loss, share) if parallel and share else loss.detach()

    def _autocast(self) -> Any:
        return torch.autocast(self.feeder.device.type, self.half) if self.half else _NOTHING

    def _loss(self, output: Any, batch: Batch, check: Check) -> Any:
        return loss_of(self._setup, output, batch.target, check, named_loss)

    def _check(self, target: Any) -> Check:
        return lambda shape: self._setup.check(shape, host_view(target))

    def _search(self, optimizer: Any, backward: Callable[[], Any]) -> Any:
        """A step of an optimizer that evaluates the loss several times."""

        def closure() -> Any:
            with torch.no_grad():
                for side in self._gradients.sides.values():
                    side.push()
                loss = backward()
            for key, tensor in self._gradients.tensors.items():
                tensor.grad = self._gradients.last.get(key)
            return loss

        loss = optimizer.step(closure)
        optimizer.zero_grad()
        return loss


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Gives the body its own random numbers, and leaves the user's where they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    before = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)


def runnable(layer: Layer) -> Any:
    """The model without the user's DDP, which would keep to its first policy and wait for peers."""
    wrapped = (isinstance(m, nn.parallel.DistributedDataParallel) for m in layer.native.modules())
    return layer.inner if layer.native is not layer.inner and any(wrapped) else layer.native
