"""A trainer's steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from unifreeze import NothingToTrainError
from unifreeze.backend import Batch, Layer, Setup, Stepper, Work, logits_of, own_loss, scored_logits
from unifreeze_torch._arrays import Feeder, host_view, to_numpy
from unifreeze_torch._losses import named_loss
from unifreeze_torch._pins import Modes, in_mode
from unifreeze_torch._rows import SideTable
from unifreeze_torch._update import NativeUpdate, Update

Forward = Callable[..., Any]


class TorchStepper(Stepper):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        native = setup.native_optimizer
        self._update = Update() if native is None else NativeUpdate(native)
        self._grads: dict[str, Any] = {}
        self._clipped_by: Any = 1.0

    def configure(self, work: Work) -> None:
        self._model = work.layer.native
        self._feeder, self._modes = Feeder(self._model), Modes(self._model)
        self._sources = {unit.key: unit.item.value.native for unit in work.units}
        self._sides = {u.key: SideTable(self._sources[u.key], u.rows) for u in work.units if u.rows}
        self._tensors = self._sources | {key: side.table for key, side in self._sides.items()}
        self._lookups = [
            layer
            for unit in work.units
            if unit.rows and isinstance(layer := unit.item.layer.inner, nn.Embedding)
            if not (layer.sparse or layer.scale_grad_by_freq)
        ]
        self._output_shapes: dict[Any, tuple[int, ...]] = {}
        self._update.configure(work, self._tensors)

    def step(self, batch: Batch, rates: Sequence[float], seed: int) -> Any:
        return self.train(self._model, self._feeder(batch), batch.target, rates, seed)

    def train(
        self, forward: Forward, batch: Batch, target: Any, rates: Sequence[float], seed: int
    ) -> Any:
        """One step of any function that computes the model's output from tensors."""

        def backward() -> Any:
            self._grads = {}
            with self._training(seed), torch.enable_grad():
                loss = self._checked_loss(forward, batch, target)
                if not loss.requires_grad:
                    raise NothingToTrainError(
                        "The loss depends on no trainable value. Unfreeze a layer that it uses."
                    )
                self._grads = self._gradients(loss)
            return loss.detach()

        with torch.no_grad():
            for side in self._sides.values():
                side.pull()
            if isinstance(self._update, NativeUpdate) and self._update.needs_closure:
                loss = self._search(self._update.optimizer, backward)
            else:
                loss = backward()
                self._update.apply(self._tensors, self._grads, rates)
            for side in self._sides.values():
                side.push()
        return loss

    def evaluate(self, layer: Layer, batch: Batch) -> tuple[float, NDArray[Any] | None]:
        with in_mode(layer.native, False):
            return self.score(layer.native, Feeder(layer.native)(batch), batch.target)

    def score(self, forward: Forward, batch: Batch, target: Any) -> tuple[float, Any]:
        with torch.no_grad():
            output = forward(*batch.inputs, **batch.named)
            loss, logits = self._loss(output, batch, target), scored_logits(output)
        return float(loss), None if logits is None else to_numpy(logits.float())

    def grad_norms(self, norm_type: float) -> dict[str, float]:
        return {
            key: norm(grad, norm_type) / float(self._clipped_by)
            for key, grad in self._grads.items()
        }

    def read_state(self, key: str) -> dict[str, NDArray[Any]]:
        return self._update.read(key)

    def write_state(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        self._update.write(key, state)

    @contextmanager
    def _training(self, seed: int) -> Iterator[None]:
        device = self._feeder.device
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        before = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        # A sparse gradient costs only the rows that were looked up. A tied use makes it dense.
        for layer in self._lookups:
            layer.sparse = True
        try:
            with self._modes:
                yield
        finally:
            for layer in self._lookups:
                layer.sparse = False
            for generator, state in zip(generators, before, strict=True):
                generator.set_state(state)

    def _checked_loss(self, forward: Forward, batch: Batch, target: Any) -> Any:
        """Checks the targets before the forward pass, which moves statistics, where it can."""
        if not self._setup.named:
            return self._loss(forward(*batch.inputs, **batch.named), batch, target)
        sizes = tuple(getattr(x, "shape", None) for x in (*batch.inputs, *batch.named.values()))
        if known := self._output_shapes.get(sizes):
            self._setup.check(known, host_view(target))
        logits = logits_of(forward(*batch.inputs, **batch.named))
        if logits.shape != known:
            self._setup.check(tuple(logits.shape), host_view(target))
            self._output_shapes[sizes] = tuple(logits.shape)
        return named_loss(self._setup.named, logits, batch.target)

    def _loss(self, output: Any, batch: Batch, target: Any) -> Any:
        if name := self._setup.named:
            self._setup.check(tuple(logits_of(output).shape), host_view(target))
            return named_loss(name, logits_of(output), batch.target)
        loss = self._setup.loss
        return (loss(output, batch.target) if callable(loss) else own_loss(output)).mean()

    def _gradients(self, loss: Any) -> dict[str, Any]:
        """Takes the gradients off the model, so that none leaks into or out of another loop."""
        sources = self._sources
        pending = [(tensor, tensor.grad) for tensor in sources.values()]
        for tensor, grad in pending:
            if grad is not None:
                tensor.grad = None
        try:
            loss.backward()
            grads = {key: grad for key, t in sources.items() if (grad := t.grad) is not None}
        finally:
            for tensor, grad in pending:
                tensor.grad = grad
        for key, grad in grads.items():
            if key in self._sides:
                grads[key] = self._sides[key].gradient(grad)
            elif grad.is_sparse and self._setup.native_optimizer is None:
                grads[key] = grad.to_dense()
        if self._setup.clip_norm is not None and grads:
            total = torch.nn.utils.get_total_norm(list(grads.values()))
            self._clipped_by = (self._setup.clip_norm / (total + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(list(grads.values()), self._clipped_by)
        return grads

    def _search(self, optimizer: Any, backward: Callable[[], Any]) -> Any:
        """A step of an optimizer that evaluates the loss several times."""

        def closure() -> Any:
            with torch.no_grad():
                for side in self._sides.values():
                    side.push()
                loss = backward()
            for key, tensor in self._tensors.items():
                tensor.grad = self._grads.get(key)
            return loss

        loss = optimizer.step(closure)
        optimizer.zero_grad()
        return loss


def norm(grad: Any, order: float) -> float:
    dense = grad.coalesce().values() if grad.is_sparse else grad
    return float(torch.linalg.vector_norm(dense.abs().float(), order))
