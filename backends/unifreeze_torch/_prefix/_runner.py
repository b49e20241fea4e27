"""The prefix runners of a `Trainer` and of `uf.fast`, which decide how each model call runs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import SupportsFloat

import torch
from torch import Tensor, nn

from unifreeze._cache._cost_model import cost_models
from unifreeze._cache._session import Miss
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
    leaves_in,
)
from unifreeze.backend._kernels import fast_paths_off
from unifreeze.backend._observed import Phase
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._internals import Feature, compiler_callback, has_compiled, transforms_active
from unifreeze_torch._prefix._boundary import BoundaryTracker
from unifreeze_torch._prefix._executor import Executor
from unifreeze_torch._prefix._graph import Arguments
from unifreeze_torch._prefix._inference import Inference, Run
from unifreeze_torch._prefix._interception import (
    CALLS,
    enter_layer,
    enter_with_room,
    entered,
    loops,
    plainly,
    thread,
)
from unifreeze_torch._prefix._keys import Changes
from unifreeze_torch._prefix._lookup import Lookup
from unifreeze_torch._prefix._model_info import ModelInfo
from unifreeze_torch._prefix._padded_calls import MASK, PaddedCall, Targets, by_name
from unifreeze_torch._prefix._provenance import DATA, Origin, Provenance
from unifreeze_torch._prefix._seen_texts import SeenTexts
from unifreeze_torch._prefix._serialize import examples_of
from unifreeze_torch._prefix._trace_mode import TraceMode, in_custom_function
from unifreeze_torch._prefix._tracer import OpPlans, Tracer
from unifreeze_torch._prefix._verdicts import Findings, Padded, Verdicts
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._step._kernels import LayerKernels
from unifreeze_torch._step._memory_saving import MemorySaver
from unifreeze_torch._step._segments import segments, watching_segments
from unifreeze_torch._step._stepper import TorchStepper
from unifreeze_torch._view._buffers import Copies

_IDLE_CALLS = 256  # after which a kind of call that gained nothing is tried again
_MOST_KINDS = 1024
_FLAGGED_SHARE = 0.1  # of the forward work, from which a needless backward pass is worth a warning
_CHANGED = "Work on a value or a constant that keeps changing is not stored."
_WITHOUT_DROPOUT = "The frozen prefix runs as at inference, without dropout."
_SAVED_MEMORY = "Frozen layers that gradients cross keep no input for the backward pass."
_NO_WORK = "Nothing is cached in calls where no frozen work on the batch was seen."
_NO_INPUT = "Nothing is cached in calls where no input is a plain tensor that needs no gradient."


@dataclass
class Learned:
    """What the runners of one trainer, or of one `with`, teach each other."""

    allowed: Allowed
    changes: Changes = field(default_factory=Changes)
    plans: OpPlans = field(default_factory=OpPlans)
    findings: Findings = field(default_factory=Findings)
    texts: SeenTexts = field(default_factory=SeenTexts)
    warned_of_flag: bool = False


@dataclass
class _Idle:
    """A kind of call that gained nothing, and so runs unwatched for a while."""

    calls_left: int
    boundary: BoundaryTracker  # as the last watched one has shown it


class ModelCaller:
    """Calls a model plainly or under a `TraceMode`, whichever gains, and notes what it observes."""

    def __init__(self, options: PrefixOptions, learned: Learned) -> None:
        self.options = options
        self._learned = learned
        self._allowed = learned.allowed
        self._layers = LayerKernels(options.kernels, self._allowed)
        self.executor = Executor(options, self._layers, self._allowed)
        self._costs = cost_models(judges=options.cache is not None and options.cache.judges)
        self.observed = Observed()
        self._static = False  # no code of the user's runs between two calls
        self._version: object = None
        self._idle: dict[object, _Idle] = {}
        self._seen: dict[str, None] = {}  # notes, in the order in which they first held
        self.saved_memory = False
        self.verdicts = Verdicts(options, self._allowed, learned.findings)

    def notes(self) -> list[str]:
        kernels = self.executor.notes() + self._layers.notes()
        return [*self._seen, *self.verdicts.notes, *kernels, *self._allowed.notes()]

    def recheck(self) -> None:
        if self._version is not None:
            self._info.recheck()

    def forward(
        self,
        model: nn.Module,
        version: object,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> object:
        """Calls a model. `version` is another object whenever it or its policy has changed."""
        self._follow(model, version)
        return self._call(plainly, model, (args, dict(kwargs)))

    def _follow(self, model: nn.Module, version: object) -> None:
        if version is not self._version:
            self._info = ModelInfo(model, self._static)
            self._version = version
            self._idle = {}

    def _call(self, run: Run, module: nn.Module, arguments: Arguments) -> object:
        if thread.busy:
            args, kwargs = arguments
            return run(module, *args, **kwargs)
        thread.busy = True
        try:
            return self._decide(run, module, arguments)
        finally:
            thread.busy = False

    def _decide(self, run: Run, module: nn.Module, arguments: Arguments) -> object:
        """Makes the call under the trace mode, unless calls of its kind have gained nothing."""
        args, kwargs = arguments
        tensors = _tensors_in(arguments)
        may_cache = self.options.cache is not None and self._allowed(Feature.WATCHING)
        padded = self._padded(module, arguments)
        digests = padded.call.digests if padded and padded.follows else None
        costs = self._costs[self._phase(module).kind]
        caches = may_cache and costs.wants(digests or partial(_first_examples, tensors))
        if may_cache:
            self._phase(module).caching = costs.decision
        if padded and padded.follows and not caches:
            padded = padded if self.verdicts.repays(padded.call, self._info) else None
        shapes = (tensor.shape for tensor in tensors if not tensor.is_nested)
        modes = module.training, torch.is_grad_enabled(), caches, self.options.kernels.off
        kind = id(module), padded.kind if padded else None, *modes, *shapes
        idle = self._idle.get(kind)
        if idle and idle.calls_left:
            idle.calls_left -= 1
            if may_cache:
                idle.boundary.add_to(self._phase(module), computed=idle.boundary.traced)
            return run(module, *args, **kwargs)
        if not self._may_watch(module, kwargs):
            return run(module, *args, **kwargs)
        boundary = BoundaryTracker(self._info)
        boundary.returned = padded.returned if padded else 0.0
        known = len(self._info.in_gradients)
        output, gained = self._watch(run, module, arguments, tensors, caches, boundary, padded)
        if len(self._idle) >= _MOST_KINDS:
            self._idle.clear()
        # What looked like a teacher's value may have turned out to train later in the call.
        doubtful = boundary.eager[Origin.UNFROZEN] and len(self._info.in_gradients) > known
        if not (gained or doubtful):
            self._idle[kind] = _Idle(_IDLE_CALLS, boundary)
        return output

    def _padded(self, module: nn.Module, arguments: Arguments) -> Padded | None:
        """The call's padding and what is known of its kind, if any of it may be skipped."""
        named = by_name(module, arguments)
        if named.get(MASK) is None or not self.verdicts.may_look():
            return None
        call = None if self._refusal(module, arguments[1]) else PaddedCall.of(named)
        if call is None or not self.verdicts.may_skip(self._info):
            return None
        return self.verdicts.on(call, module, self._info)

    def _wants_to_watch(self) -> bool:
        return not (fast_paths_off() and self.options.frozen_dropout)

    def _may_watch(self, module: nn.Module, kwargs: dict[str, object]) -> bool:
        if not self.options.frozen_dropout:
            self._allowed.require(Feature.WATCHING, "frozen_dropout=False")
            self._allowed.require(Feature.LAYER_CALLS, "frozen_dropout=False")
        if not (self._wants_to_watch() and self._allowed(Feature.WATCHING)):
            return False
        refusal = self._refusal(module, kwargs)
        if refusal:
            self._seen[f"A call ran as it is written, with no fast path, because {refusal}."] = None
            if not self.options.frozen_dropout and module.training:
                warn(f"The frozen prefix keeps its dropout, because {refusal}.")
        return not refusal

    def _refusal(self, module: nn.Module, kwargs: dict[str, object]) -> str:
        if not module.training and any(map(_is_decoder_cache, kwargs.values())):
            return "it is generating text"
        if transforms_active() or torch.jit.is_tracing():  # type: ignore[attr-defined, unused-ignore]
            return "it is being traced or transformed"
        if compiler_callback() is not None:
            return "compiled code has called it"
        if segments.depth or in_custom_function():
            return "it is called inside a checkpointed segment or a custom Function"
        return self._info.refusal

    def _phase(self, module: nn.Module) -> Phase:
        """Whether this call counts as training or as evaluation."""
        # A part of a model in training mode may be run without gradients, as a teacher is.
        if torch.is_grad_enabled() or (self._info.root.training and not self._info.is_root(module)):
            return self.observed.training
        return self.observed.evaluation

    def _watch(
        self,
        run: Run,
        module: nn.Module,
        arguments: Arguments,
        tensors: list[Tensor],
        caches: bool,
        boundary: BoundaryTracker,
        padded: Padded | None,
    ) -> tuple[object, bool]:
        """Makes the call under the trace mode. Gives its output, and whether that gained."""
        inputs = [t for t in tensors if is_ordinary(t) and t.ndim and not t.requires_grad]
        batch = _batch_size(inputs)
        phase = self._phase(module)
        session = self.options.cache if caches else None
        padding = None
        if padded and padded.follows and batch == padded.call.positions.batch:
            padding = self.verdicts.begin(padded, self._info, tensors)
        lookup = Lookup(session, self.executor, self._learned.changes, phase, batch, padding)
        saver = self._saver()
        mode = self._trace_mode(inputs, lookup, saver, boundary)
        uses = self._layers.uses + self.executor.uses
        computed = self.executor.work
        new_before = phase.misses[Miss.NEW]
        enter = enter_with_room if mode.provenance else enter_layer
        output = None
        try:
            with entered(mode, self._info.has_encoder):
                output = enter(run, module, arguments)
        finally:
            mode.finish(_past_keys(output))
        if padded and padding:
            outputs = [*filter(torch.is_tensor, leaves_in(output)), *_past_keys(output)]
            self.verdicts.end(padded, padding, outputs)
        if caches:
            boundary.add_to(phase, computed=self.executor.work - computed)
        if new := phase.misses[Miss.NEW] - new_before:
            # An entry that holds a text whole is found by its padding too, as if it were another.
            repadded = self._learned.texts.seen_among(new, by_name(module, arguments), tensors)
            phase.misses -= Counter({Miss.NEW: repadded})
            phase.misses += Counter({Miss.CHANGED: repadded})
        if lookup.examples:
            booked = mode.seconds + lookup.booked
            self._costs[phase.kind].record(booked, lookup.worked, lookup.examples, lookup.misses)
            phase.caching = self._costs[phase.kind].decision
        elif caches and not phase.work and self._allowed(Feature.LAZY):
            self._seen[_NO_WORK if batch else _NO_INPUT] = None
        self._warn_of_flag(boundary)
        saved = bool(saver and saver.uses)
        if lookup.changed:
            self._seen[_CHANGED] = None
        if mode.switched_dropout_off:
            self._seen[_WITHOUT_DROPOUT] = None
        if saved:
            self._seen[_SAVED_MEMORY] = None
            self.saved_memory = True
        faster = self._layers.uses + self.executor.uses > uses
        if padding and padding.pays and not padding.reading:
            faster = True
        return output, bool(not self.options.frozen_dropout or lookup.examples or saved or faster)

    def _saver(self) -> MemorySaver | None:
        # A backward hook of the older kind would be given the gradients of our Function's operands.
        if fast_paths_off() or not torch.is_grad_enabled() or self._info.has_backward_hooks():
            return None
        return MemorySaver(self._allowed)

    def _trace_mode(
        self,
        inputs: list[Tensor],
        lookup: Lookup,
        saver: MemorySaver | None,
        boundary: BoundaryTracker,
    ) -> TraceMode:
        info = self._info
        caches = lookup.session is not None
        layers = None if fast_paths_off() else self._layers
        wanted = lookup.batch > 0 and (caches or self.executor.may_fold(info.convolves))
        traces = wanted and self._may_trace()
        if self.options.frozen_dropout and not (traces or lookup.padding):
            return TraceMode(layers, saver, boundary)
        training = lookup.phase is self.observed.training
        provenance = Provenance(lookup.batch, info.in_gradients if training else None)
        for tensor in filter(provenance.has_examples, inputs):
            if not info.path_of(tensor):
                provenance.mark(tensor, DATA)
        tracer = None
        if traces:
            is_fixed = info.keeps_leaves and self.options.frozen_dropout and not lookup.padding
            replays = is_fixed and self._allowed(Feature.LAYER_CALLS)
            tracer = Tracer(info, provenance, lookup, self._learned.plans, boundary, replays)
        inference = None if self.options.frozen_dropout else Inference(info, provenance.in_prefix)
        only_from = None if caches else torch.conv2d
        parts = provenance, tracer, inference, only_from, lookup.padding
        return TraceMode(layers, saver, boundary, *parts)

    def _may_trace(self) -> bool:
        if not self._allowed(Feature.LAZY):
            return False
        return not has_compiled() or self._allowed(Feature.COMPILED)

    def _warn_of_flag(self, boundary: BoundaryTracker) -> None:
        needless = boundary.eager[Origin.FLAGGED] > _FLAGGED_SHARE * boundary.work
        if not needless or not torch.is_grad_enabled() or self._learned.warned_of_flag:
            return
        self._learned.warned_of_flag = True
        fix = "Unless you need that gradient, take the call of requires_grad_() out of the model."
        if any(hasattr(m, "disable_input_require_grads") for m in self._info.root.modules()):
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
        with self._scoring(batch):
            return self._stepper.step(batch, rates, seed, self.forward)

    def evaluate(self, work: Work | None, layer: Layer, batch: Batch, rows: Rows | None) -> Scores:
        self._static = work is not None and self.options.is_static(work)
        with self._scoring(batch):
            return self._stepper.evaluate(layer, batch, self.forward)

    @contextmanager
    def _scoring(self, batch: Batch) -> Iterator[None]:
        """Says which positions of the output count, if only a cross-entropy of ours reads it."""
        if self.options.label_shift is not None:
            self.verdicts.targets = Targets(batch.target, self.options.label_shift)
        try:
            yield
        finally:
            self.verdicts.targets = None


class PrefixStepper(TorchStepper):
    """A stepper that has prefix runners, which learn from each other."""

    def __init__(self, setup: Setup, allowed: Allowed) -> None:
        super().__init__(setup)
        self._learned = Learned(allowed)

    def prefix(self, options: PrefixOptions) -> PrefixRunner:
        return StepRunner(self, options, self._learned)


class TorchLoopRunner(ModelCaller, LoopRunner):
    """The runner of `uf.fast`. It takes the outermost call of any layer, as Lightning needs."""

    def __init__(self, options: PrefixOptions, layer: Layer, allowed: Allowed) -> None:
        super().__init__(options, Learned(allowed))
        self._layer = layer
        self._unchanged = layer.watch()
        self.buffers = Copies(layer.native)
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
        return id(module) in self._info.modules

    def call(self, run: Run, module: nn.Module, arguments: Arguments) -> object:
        if not self._unchanged():
            self._unchanged = self._layer.watch()
            self._follow(self._layer.native, self._unchanged)
        return self._call(run, module, arguments)


def _first_examples(tensors: Sequence[Tensor], count: int | None) -> list[bytes]:
    """The digests of so many first examples in a call's first tensor, or of all."""
    if not tensors:
        return []
    first = tensors[0]
    if not (is_ordinary(first) and first.ndim and first.numel()):
        return []
    some = first[:count]
    return list(map(digest_of, examples_of(some, 0, len(some))))


def _tensors_in(arguments: Arguments) -> list[Tensor]:
    """The tensors in containers, and in the attributes of plain objects such as graph batches."""
    found = []
    for leaf in leaves_in(arguments):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            found += filter(torch.is_tensor, vars(leaf).values())
    return found


def _batch_size(inputs: list[Tensor]) -> int:
    """The length that most inputs have, or that of the largest. A wrong guess only misses."""
    lengths = [len(tensor) for tensor in inputs]
    ranked = ((lengths.count(len(tensor)), tensor.numel(), len(tensor)) for tensor in inputs)
    return max(ranked, default=(0, 0, 0))[2]


def _is_decoder_cache(thing: object) -> bool:
    bases = type(thing).__mro__
    return any(c.__name__ == "Cache" and c.__module__.startswith("transformers") for c in bases)


def _past_keys(output: object) -> list[Tensor]:
    """The keys and values of every layer, which a decoder gives with each output, wanted or not."""
    level = list(filter(_is_decoder_cache, leaves_in(output)))
    tensors: list[Tensor] = []
    for _ in range(3):  # two caches in one, their layers, and the tensors of those
        level = leaves_in([vars(part) for part in level if hasattr(part, "__dict__")])
        tensors += filter(torch.is_tensor, level)
        level = [part for part in level if not torch.is_tensor(part)]
    return tensors
