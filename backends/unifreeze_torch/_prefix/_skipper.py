"""The one mechanism behind a `Trainer` and `uf.fast`: it decides how each call of a model runs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from unifreeze.backend import Layer
from unifreeze.backend.bundled import Reuse, Skipper
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._prefix._arguments import batch_size, is_decoder_cache, past_keys, tensors_in
from unifreeze_torch._prefix._call import Call, in_custom_function
from unifreeze_torch._prefix._computing import Computer
from unifreeze_torch._prefix._deferral import Deferral
from unifreeze_torch._prefix._edges import Edges
from unifreeze_torch._prefix._inference import Inference
from unifreeze_torch._prefix._interception import (
    CALLS,
    enter_layer,
    entered,
    loops,
    plainly,
    thread,
)
from unifreeze_torch._prefix._lookup import Changes, Lookup
from unifreeze_torch._prefix._origins import DATA, Origins
from unifreeze_torch._prefix._payoff import Payoff
from unifreeze_torch._prefix._survey import Survey
from unifreeze_torch._step._kernels import LayerKernels
from unifreeze_torch._step._segments import segments
from unifreeze_torch._view._buffers import Copies

_IDLE_CALLS = 256  # after which a kind of call that gained nothing is tried again
_CHANGED = "Work on a value or a constant that keeps changing is not stored."
_QUIET = "The frozen prefix runs as at inference, without dropout."
_LEAN = "Frozen layers that gradients cross keep no input for the backward pass."
_NO_WORK = "no frozen work on the batch was seen"
_NO_INPUT = "no input is a plain tensor that needs no gradient"


class TorchSkipper(Skipper):
    def __init__(self, reuse: Reuse) -> None:
        self._reuse, self._layers = reuse, LayerKernels(reuse.kernels)
        self._computer, self._changes = Computer(reuse, self._layers), Changes()
        self._payoff = Payoff(reuse.store is not None and reuse.store.automatic)
        self._version: Any = None
        self._edges = Edges()
        self._unused: list[str] = []
        self._seen: dict[str, None] = {}

    def notes(self) -> list[str]:
        notes = [*self._seen, *self._edges.notes(), *self._unused, *self._payoff.notes()]
        return notes + self._computer.notes() + self._layers.notes()

    def recheck(self) -> None:
        if self._version is not None:
            self._survey.recheck()

    def _follow(self, model: nn.Module, version: Any) -> None:
        if version is not self._version:
            self._survey, self._version = Survey(model, self._reuse.sealed), version
            self._edges = Edges()

    def _call(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """`run(module, *args, **kwargs)` is the plain call."""
        busy, thread.busy = thread.busy, True
        try:
            tensors = tensors_in((args, kwargs))
            caches = self._reuse.store is not None and self._payoff.wanted(tensors)
            shapes, idle = (t.shape for t in tensors if not t.is_nested), self._survey.idle
            kind = id(module), module.training, torch.is_grad_enabled(), caches, *shapes
            if busy or idle.get(kind, 0) or self._refuses(module, kwargs):
                idle[kind] = max(idle.get(kind, 0) - 1, 0)
                return run(module, *args, **kwargs)
            output, gained = self._watch(run, module, args, kwargs, tensors, caches)
            idle[kind] = 0 if gained else _IDLE_CALLS
            return output
        finally:
            thread.busy = busy

    def _refuses(self, module: nn.Module, kwargs: Any) -> bool:
        refusal = self._survey.refusal
        if segments.depth or in_custom_function():
            refusal = "it is called inside a checkpointed segment or a custom Function"
        if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
            refusal = "compiled code has called it"
        if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
            refusal = "it is being traced or transformed"
        if not module.training and any(map(is_decoder_cache, kwargs.values())):
            refusal = "it is generating text"
        if refusal:
            self._seen[f"A call ran as it is written, with no fast path, because {refusal}."] = None
            if not self._reuse.frozen_dropout and module.training:
                warnings.warn(
                    f"The frozen prefix keeps its dropout, because {refusal}.", stacklevel=2
                )
        return bool(refusal)

    def _watch(
        self, run: Any, module: nn.Module, args: Any, kwargs: Any, tensors: list[Any], caches: bool
    ) -> tuple[Any, bool]:
        """The output, and whether watching the call has gained anything."""
        inputs = [t for t in tensors if is_ordinary(t) and t.ndim and not t.requires_grad]
        store, batch = self._reuse.store if caches else None, batch_size(inputs)
        lookup = Lookup(store, self._computer, self._changes, batch)
        call, output = self._begin(inputs, batch, lookup, caches), None
        uses = self._layers.uses + self._computer.folded
        try:
            with entered(call, call.inference is not None or self._survey.has_encoder):
                output = enter_layer(run, module, args, kwargs)
        finally:
            call.finish(past_keys(output))
        self._edges.end_call()
        if lookup.examples:
            booked, self._unused = call.seconds + lookup.booked, []
            self._payoff.note(booked, lookup.worked, lookup.examples, lookup.misses)
        elif caches and not self._edges.notes():
            self._unused = [f"Nothing is cached: {_NO_WORK if batch else _NO_INPUT}."]
        seen = {_CHANGED: lookup.changed, _QUIET: call.quieted, _LEAN: call.lean.uses}
        self._seen |= dict.fromkeys(filter(seen.get, seen))
        faster = self._layers.uses + self._computer.folded > uses
        return output, bool(
            not self._reuse.frozen_dropout or lookup.examples or call.lean.uses or faster
        )

    def _begin(self, inputs: list[Any], batch: int, lookup: Lookup, caches: bool) -> Call:
        survey, edges, quiet = self._survey, self._edges, not self._reuse.frozen_dropout
        defers = batch and (caches or self._computer.may_fold(survey.convolves))
        if not (defers or quiet):
            return Call(self._layers, None)
        call = Call(self._layers, origins := Origins(batch))
        for tensor in filter(origins.has_examples, inputs):
            if not survey.path_of(tensor):
                origins.mark(tensor, DATA)
        if defers:
            call.deferral = Deferral(
                survey, origins, lookup, batch, lambda node: edges.note(survey, node, call.cause)
            )
            call.stopped = partial(edges.note, survey, None) if caches else None
            call.only_from = None if caches else torch.conv2d
        if quiet:
            call.inference = Inference(survey, call.in_prefix)
        return call


class InStepper(TorchSkipper):
    def __init__(self, reuse: Reuse, stepper: Any) -> None:
        super().__init__(reuse)
        self._stepper = stepper
        if stepper is not None:
            self._changes = stepper.caller._changes  # which one fit teaches the next

    @contextmanager
    def active(self) -> Iterator[None]:
        before, self._stepper.caller = self._stepper.caller, self
        try:
            yield
        finally:
            self._stepper.caller = before

    def call(self, model: nn.Module, version: Any, args: Any, kwargs: Any) -> Any:
        self._follow(model, version)
        return self._call(plainly, model, args, kwargs)


class AnyLoop(TorchSkipper):
    """Takes the outermost call of any of the model's layers, as Lightning may call no other."""

    def __init__(self, reuse: Reuse, layer: Layer) -> None:
        super().__init__(reuse)
        self._layer = layer
        self._unchanged, self.buffers = layer.watch(), Copies(layer.native)
        self._follow(layer.native, self._unchanged)

    @contextmanager
    def active(self) -> Iterator[None]:
        loops.append(self)
        try:
            with CALLS:
                yield
        finally:
            loops.remove(self)

    def owns(self, module: nn.Module) -> bool:
        return id(module) in self._survey.modules

    def call(self, run: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._unchanged():
            self._unchanged = self._layer.watch()
            self._follow(self._layer.native, self._unchanged)
        return self._call(run, module, args, kwargs)
