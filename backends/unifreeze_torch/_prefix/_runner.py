"""The one mechanism behind a `Trainer` and `uf.fast`: it decides how each call of a model runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from unifreeze._cache._cost_model import CostModel
from unifreeze._digests import digest_of
from unifreeze._errors import warn
from unifreeze.backend import (
    Batch,
    Layer,
    LoopRunner,
    Observed,
    PrefixOptions,
    PrefixRunner,
    Rows,
    Scores,
    Setup,
    Work,
)
from unifreeze.backend._kernels import fast_paths_off
from unifreeze.backend._observed import Phase
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._internals import Feature, compiler_callback, has_compiled, transforms_active
from unifreeze_torch._prefix._arguments import batch_size, is_decoder_cache, past_keys, tensors_in
from unifreeze_torch._prefix._boundary import Edges
from unifreeze_torch._prefix._executor import Computer
from unifreeze_torch._prefix._inference import Inference
from unifreeze_torch._prefix._interception import (
    CALLS,
    enter_layer,
    entered,
    loops,
    plainly,
    thread,
)
from unifreeze_torch._prefix._keys import Changes
from unifreeze_torch._prefix._lookup import Lookup
from unifreeze_torch._prefix._model_info import Survey
from unifreeze_torch._prefix._provenance import DATA, Origin, Origins
from unifreeze_torch._prefix._serialize import examples_of
from unifreeze_torch._prefix._trace_mode import Call, in_custom_function
from unifreeze_torch._prefix._tracer import Deferral, Steps
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._step._kernels import LayerKernels
from unifreeze_torch._step._lean import Lean
from unifreeze_torch._step._segments import segments, watching_segments
from unifreeze_torch._step._stepper import TorchStepper
from unifreeze_torch._view._buffers import Copies

Run = Callable[..., Any]  # `run(module, *args, **kwargs)` is the plain call

_IDLE_CALLS = 256  # after which a kind of call that gained nothing is tried again
_MOST_KINDS = 1024
_FLAGGED_SHARE = 0.1  # of the forward work, from which a needless backward pass is worth a warning
_CHANGED = "Work on a value or a constant that keeps changing is not stored."
_QUIET = "The frozen prefix runs as at inference, without dropout."
_LEAN = "Frozen layers that gradients cross keep no input for the backward pass."
_NO_WORK = "Nothing is cached in calls where no frozen work on the batch was seen."
_NO_INPUT = "Nothing is cached in calls where no input is a plain tensor that needs no gradient."


@dataclass
class Learned:
    """What the runners of one trainer, or of one `with`, teach each other."""

    allowed: Allowed
    changes: Changes = field(default_factory=Changes)
    steps: Steps = field(default_factory=Steps)
    warned_of_flag: bool = False


@dataclass
class _Idle:
    """A kind of call that gained nothing, and so runs unwatched for a while."""

    calls_left: int
    edges: Edges  # as the last watched one has shown them


class ModelCaller:
    """Calls a model plainly or under a `Call`, whichever gains, and notes what it observes."""

    def __init__(self, options: PrefixOptions, learned: Learned) -> None:
        self.options, self._learned, self._allowed = options, learned, learned.allowed
        self._layers = LayerKernels(options.kernels, self._allowed)
        self._computer = Computer(options, self._layers, self._allowed)
        self._costs = CostModel(judges=options.cache is not None and options.cache.automatic)
        self.observed = Observed()
        self._static = False  # no code of the user's runs between two calls
        self._version: object = None
        self._idle: dict[object, _Idle] = {}
        self._seen: dict[str, None] = {}

    def notes(self) -> list[str]:
        kernels = self._computer.notes() + self._layers.notes()
        return [*self._seen, *kernels, *self._allowed.notes()]

    def recheck(self) -> None:
        if self._version is not None:
            self._survey.recheck()

    def forward(
        self,
        model: nn.Module,
        version: object,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> object:
        """Calls a model. `version` is another object whenever it or its policy has changed."""
        self._follow(model, version)
        return self._call(plainly, model, args, kwargs)

    def _follow(self, model: nn.Module, version: object) -> None:
        if version is not self._version:
            self._survey, self._version = Survey(model, self._static), version
            self._idle = {}

    def _call(self, run: Run, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if thread.busy:
            return run(module, *args, **kwargs)
        thread.busy = True
        try:
            return self._decide(run, module, args, kwargs)
        finally:
            thread.busy = False

    def _decide(self, run: Run, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        may_cache = self.options.cache is not None and self._allowed(Feature.WATCHING)
        caches = may_cache and self._costs.wants(partial(_first_examples, tensors))
        if may_cache:
            self._phase(module).caching = self._costs.decision
        shapes = (tensor.shape for tensor in tensors if not tensor.is_nested)
        modes = module.training, torch.is_grad_enabled(), caches, self.options.kernels.off
        kind = id(module), *modes, *shapes
        if (idle := self._idle.get(kind)) and idle.calls_left:
            idle.calls_left -= 1
            if may_cache:
                idle.edges.add_to(self._phase(module), computed=idle.edges.deferred)
            return run(module, *args, **kwargs)
        if not self._may_watch(module, kwargs):
            return run(module, *args, **kwargs)
        edges, known = Edges(self._survey), len(self._survey.in_gradients)
        output, gained = self._watch(run, module, (args, kwargs), tensors, caches, edges)
        if len(self._idle) >= _MOST_KINDS:
            self._idle.clear()
        # What looked like a teacher's value may have turned out to train later in the call.
        doubtful = edges.eager[Origin.UNFROZEN] and len(self._survey.in_gradients) > known
        if not (gained or doubtful):
            self._idle[kind] = _Idle(_IDLE_CALLS, edges)
        return output

    def _wants_to_watch(self) -> bool:
        return not (fast_paths_off() and self.options.frozen_dropout)

    def _may_watch(self, module: nn.Module, kwargs: Any) -> bool:
        if not self.options.frozen_dropout:
            self._allowed.require(Feature.WATCHING, "frozen_dropout=False")
            self._allowed.require(Feature.LAYER_CALLS, "frozen_dropout=False")
        if not (self._wants_to_watch() and self._allowed(Feature.WATCHING)):
            return False
        if refusal := self._refusal(module, kwargs):
            self._seen[f"A call ran as it is written, with no fast path, because {refusal}."] = None
            if not self.options.frozen_dropout and module.training:
                warn(f"The frozen prefix keeps its dropout, because {refusal}.")
        return not refusal

    def _refusal(self, module: nn.Module, kwargs: Any) -> str:
        if not module.training and any(map(is_decoder_cache, kwargs.values())):
            return "it is generating text"
        if transforms_active() or torch.jit.is_tracing():
            return "it is being traced or transformed"
        if compiler_callback() is not None:
            return "compiled code has called it"
        if segments.depth or in_custom_function():
            return "it is called inside a checkpointed segment or a custom Function"
        return self._survey.refusal

    def _phase(self, module: nn.Module) -> Phase:
        """A part of a model in training mode may be run without gradients, as a teacher is."""
        root, observed = self._survey.root, self.observed
        training = torch.is_grad_enabled() or (root.training and not self._survey.is_root(module))
        return observed.training if training else observed.evaluation

    def _watch(
        self,
        run: Run,
        module: nn.Module,
        arguments: tuple[Any, Any],
        tensors: list[Tensor],
        caches: bool,
        edges: Edges,
    ) -> tuple[Any, bool]:
        """The output, and whether watching the call has gained anything."""
        inputs = [t for t in tensors if is_ordinary(t) and t.ndim and not t.requires_grad]
        batch, phase = batch_size(inputs), self._phase(module)
        store = self.options.cache if caches else None
        lookup = Lookup(store, self._computer, self._learned.changes, phase, batch)
        lean = self._lean()
        call = self._begin(inputs, lookup, lean, edges, caches, phase)
        uses, computed = self._layers.uses + self._computer.uses, self._computer.work
        output = None
        try:
            with entered(call, self._survey.has_encoder):
                output = enter_layer(run, module, *arguments)
        finally:
            call.finish(past_keys(output))
        if caches:
            edges.add_to(phase, computed=self._computer.work - computed)
        if lookup.examples:
            booked = call.seconds + lookup.booked
            self._costs.record(booked, lookup.worked, lookup.examples, lookup.misses)
            phase.caching = self._costs.decision
        elif caches and not phase.work and self._allowed(Feature.LAZY):
            self._seen[_NO_WORK if batch else _NO_INPUT] = None
        self._warn_of_flag(edges)
        saved = bool(lean and lean.uses)
        for note, seen in ((_CHANGED, lookup.changed), (_QUIET, call.quieted), (_LEAN, saved)):
            if seen:
                self._seen[note] = None
        faster = self._layers.uses + self._computer.uses > uses
        return output, bool(not self.options.frozen_dropout or lookup.examples or saved or faster)

    def _lean(self) -> Lean | None:
        """A hook of the older kind would be given the gradients of our own operation's operands."""
        if fast_paths_off() or not torch.is_grad_enabled() or self._survey.has_backward_hooks():
            return None
        return Lean(self._allowed)

    def _begin(
        self,
        inputs: list[Tensor],
        lookup: Lookup,
        lean: Lean | None,
        edges: Edges,
        caches: bool,
        phase: Phase,
    ) -> Call:
        survey, batch, quiet = self._survey, batch_size(inputs), not self.options.frozen_dropout
        layers = None if fast_paths_off() else self._layers
        defers = batch > 0 and (caches or self._computer.may_fold(survey.convolves))
        defers = defers and self._allowed(Feature.LAZY)
        defers = defers and (not has_compiled() or self._allowed(Feature.COMPILED))
        if not (defers or quiet):
            return Call(layers, lean, None, edges)
        training = phase is self.observed.training
        origins = Origins(batch, survey.in_gradients if training else None)
        for tensor in filter(origins.has_examples, inputs):
            if not survey.path_of(tensor):
                origins.mark(tensor, DATA)
        call = Call(layers, lean, origins, edges)
        if defers:
            call.deferral = Deferral(survey, origins, lookup, self._learned.steps, edges)
            call.only_from = None if caches else torch.conv2d
        if quiet:
            call.inference = Inference(survey, call.in_prefix)
        return call

    def _warn_of_flag(self, edges: Edges) -> None:
        needless = edges.eager[Origin.FLAGGED] > _FLAGGED_SHARE * edges.work
        if not needless or not torch.is_grad_enabled() or self._learned.warned_of_flag:
            return
        self._learned.warned_of_flag = True
        fix = "Unless you need that gradient, take the call of requires_grad_() out of the model."
        if any(hasattr(m, "disable_input_require_grads") for m in self._survey.root.modules()):
            fix = (
                "transformers does so under gradient checkpointing, and frozen values do not need "
                "it. Turn checkpointing on only once, after any get_peft_model, and then call "
                "model.disable_input_require_grads()."
            )
        warn(
            "The model asks for the gradient of an activation, so the backward pass runs through "
            f"frozen layers, and they cannot be cached. {fix}"
        )


class StepRunner(ModelCaller, PrefixRunner):
    """Takes a stepper's steps, and hands it its own way to call the model."""

    def __init__(self, stepper: TorchStepper, options: PrefixOptions, learned: Learned) -> None:
        super().__init__(options, learned)
        self._stepper = stepper

    def train(
        self, work: Work, batch: Batch, rows: Rows | None, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        if self._version is not work:
            self._static = self.options.is_static(work)
        return self._stepper.step(batch, rates, seed, self.forward)

    def evaluate(self, work: Work | None, layer: Layer, batch: Batch, rows: Rows | None) -> Scores:
        self._static = work is not None and self.options.is_static(work)
        return self._stepper.evaluate(layer, batch, self.forward)


class PrefixStepper(TorchStepper):
    """A stepper that has prefix runners, which learn from each other."""

    def __init__(self, setup: Setup, allowed: Allowed) -> None:
        super().__init__(setup)
        self._learned = Learned(allowed)

    def prefix(self, options: PrefixOptions) -> PrefixRunner:
        return StepRunner(self, options, self._learned)


class AnyLoop(ModelCaller, LoopRunner):
    """Takes the outermost call of any of the model's layers, as Lightning may call no other."""

    def __init__(self, options: PrefixOptions, layer: Layer, allowed: Allowed) -> None:
        super().__init__(options, Learned(allowed))
        self._layer = layer
        self._unchanged, self.buffers = layer.watch(), Copies(layer.native)
        self._follow(layer.native, self._unchanged)

    @contextmanager
    def active(self) -> Iterator[None]:
        if not self.options.frozen_dropout:
            self._allowed.require(Feature.LAYER_CALLS, "frozen_dropout=False")
        if self.buffers.holds_any():
            self._allowed.require(Feature.LAYER_CALLS, "holding frozen buffers")
        with ExitStack() as stack:
            if self._allowed(Feature.LAYER_CALLS):
                stack.enter_context(CALLS)
            # The loop may put the whole model into a checkpointed segment.
            if self._wants_to_watch() and self._allowed(Feature.WATCHING):
                stack.enter_context(watching_segments())
            loops.append(self)
            stack.callback(loops.remove, self)
            yield

    def notes(self) -> list[str]:
        return [*super().notes(), *self.buffers.notes()]

    def owns(self, module: nn.Module) -> bool:
        return id(module) in self._survey.modules

    def call(self, run: Run, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._unchanged():
            self._unchanged = self._layer.watch()
            self._follow(self._layer.native, self._unchanged)
        return self._call(run, module, args, kwargs)


def _first_examples(tensors: Sequence[Tensor], count: int | None) -> list[bytes]:
    """The digests of so many first examples in a call's first tensor, or of all."""
    if not (tensors and is_ordinary(first := tensors[0]) and first.ndim and first.numel()):
        return []
    some = first[:count]
    return list(map(digest_of, examples_of(some, 0, len(some))))
