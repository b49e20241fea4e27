"""The one mechanism behind a `Trainer` and `uf.fast`: it decides how each call of a model runs."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from unifreeze.backend import Layer, leaves_in
from unifreeze.backend.bundled import Reuse, Skipper
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._patches import Patch
from unifreeze_torch._prefix._call import Call, SecondRun, in_custom_function
from unifreeze_torch._prefix._computing import Computer
from unifreeze_torch._prefix._deferral import Deferral
from unifreeze_torch._prefix._edges import Edges
from unifreeze_torch._prefix._inference import Inference
from unifreeze_torch._prefix._lookup import Changes, Lookup
from unifreeze_torch._prefix._origins import DATA, Origins
from unifreeze_torch._prefix._payoff import Payoff
from unifreeze_torch._prefix._survey import Survey
from unifreeze_torch._step._kernels import LayerKernels
from unifreeze_torch._step._pruning import Pruning
from unifreeze_torch._step._segments import Again, segments, watching_segments

_IDLE_CALLS = 256  # after which a kind of call that gained nothing is tried again
_NO_INPUT = "no input is a plain tensor that needs no gradient"
_loops: list["AnyLoop"] = []


class _Thread(threading.local):
    busy = False  # a skipper is calling a model
    mode: Any = None


_thread = _Thread()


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

    def _follow(self, model: nn.Module, version: Any) -> None:
        if version is not self._version:
            self._survey, self._version, self._edges = Survey(model), version, Edges()

    def _call(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """`run(module, *args, **kwargs)` is the plain call."""
        busy, _thread.busy = _thread.busy, True
        try:
            tensors = _tensors_in((args, kwargs))
            forms = (t.shape for t in tensors if not t.is_nested)
            kind, idle = (
                (id(module), module.training, torch.is_grad_enabled(), *forms),
                self._survey.idle,
            )
            caches = self._reuse.store is not None and self._payoff.wanted(tensors)
            kind += (caches,)
            if busy or idle.get(kind, 0) or self._refuses(module, kwargs):
                idle[kind] = max(idle.get(kind, 0) - 1, 0)
                return run(module, *args, **kwargs)
            output, gained = self._watch(run, module, args, kwargs, tensors, caches)
            idle[kind] = 0 if gained else _IDLE_CALLS
            return output
        finally:
            _thread.busy = busy

    def _refuses(self, module: nn.Module, kwargs: Any) -> bool:
        refusal = self._survey.refusal
        if segments.depth or in_custom_function():
            refusal = "it is called inside a checkpointed segment or a custom Function"
        if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
            refusal = "compiled code has called it"
        if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
            refusal = "it is being traced or transformed"
        if not module.training and any(map(_is_decoder_cache, kwargs.values())):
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
        survey, edges = self._survey, self._edges
        inputs = [t for t in tensors if is_ordinary(t) and t.ndim and not t.requires_grad]
        batch = _batch_size(inputs)
        defers, quiet = (
            batch and (caches or self._computer.may_fold(survey.convolves)),
            not self._reuse.frozen_dropout,
        )
        origins = Origins(batch) if defers or quiet else None
        call, uses = Call(self._layers, origins), self._layers.uses + self._computer.folded
        for tensor in inputs if origins else ():
            if origins and origins.has_examples(tensor) and not survey.path_of(tensor):
                origins.mark(tensor, DATA)
        lookup = Lookup(self._reuse.store if caches else None, self._computer, self._changes, batch)
        if origins and defers:
            ended = lambda node: edges.note(survey, node, call.cause)  # noqa: E731
            call.deferral = Deferral(survey, origins, lookup, batch, ended)
            call.stopped = partial(edges.note, survey, None)
            if not caches:
                call.only_from = torch.conv2d
        if quiet:
            call.inference = Inference(survey, call.in_prefix)
        output, deferral = None, call.deferral
        try:
            with _entered(call, quiet or survey.has_encoder):
                output = _enter_layer(run, module, args, kwargs)
        finally:
            if deferral:
                deferral.finish(_past_keys(output))
            quieted = bool(call.inference and call.inference.used)
            call.deferral = call.inference = None  # which lets go of every recipe at once
        edges.end_call()
        if lookup.examples:
            self._unused = []
            self._payoff.note(
                call.seconds + lookup.booked, lookup.worked, lookup.examples, lookup.misses
            )
        elif caches and not edges.notes():
            why = "no frozen work on the batch was seen" if batch else _NO_INPUT
            self._unused = [f"Nothing is cached: {why}."]
        if lookup.changed:
            self._seen["Work on a value or a constant that keeps changing is not stored."] = None
        if quieted:
            self._seen["The frozen prefix runs as at inference, without dropout."] = None
        if call.lean.uses:
            self._seen[
                "Frozen layers that gradients cross keep no input for the backward pass."
            ] = None
        faster = self._layers.uses + self._computer.folded > uses
        return output, bool(quiet or lookup.examples or call.lean.uses or faster)


class InStepper(TorchSkipper):
    def __init__(self, reuse: Reuse, stepper: Any) -> None:
        super().__init__(reuse)
        self._stepper: Any = weakref.proxy(stepper)
        self._changes = getattr(stepper, "caller", self)._changes  # which one fit teaches the next

    @contextmanager
    def active(self) -> Iterator[None]:
        before, self._stepper.caller = self._stepper.caller, self
        try:
            yield
        finally:
            self._stepper.caller = before

    def call(self, model: nn.Module, version: Any, args: Any, kwargs: Any) -> Any:
        self._follow(model, version)
        return self._call(_plainly, model, args, kwargs)


class AnyLoop(TorchSkipper):
    """Takes the outermost call of any of the model's layers, as Lightning may call no other."""

    def __init__(self, reuse: Reuse, layer: Layer) -> None:
        super().__init__(reuse)
        self._layer, self._pruning = layer, Pruning()
        self._unchanged = layer.watch()
        self._follow(layer.native, self._unchanged)

    @contextmanager
    def active(self) -> Iterator[None]:
        _loops.append(self)
        try:
            with _CALLS, self._pruning.active():
                yield
        finally:
            _loops.remove(self)

    def notes(self) -> list[str]:
        return super().notes() + self._pruning.notes()

    def owns(self, module: nn.Module) -> bool:
        return id(module) in self._survey.modules

    def call(self, run: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._unchanged():
            self._unchanged = self._layer.watch()
            self._follow(self._layer.native, self._unchanged)
        return self._call(run, module, args, kwargs)


def _plainly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


@contextmanager
def _entered(mode: Any, sees_layers: bool) -> Iterator[None]:
    before = _thread.mode, _thread.busy, segments.listener
    _thread.mode, _thread.busy, segments.listener = mode, True, partial(_segment_begins, mode)
    try:
        compiler = _compiler_patch(sys.modules.get("torch._dynamo.eval_frame"))
        with watching_segments(), compiler, _CALLS if sees_layers else nullcontext(), mode:
            yield
    finally:
        _thread.mode, _thread.busy, segments.listener = before


def _segment_begins(mode: Any, special: bool) -> Again:
    """A segment with contexts of its own may count operations, so none may be put off into it."""
    if special and isinstance(mode, Call):
        mode.stop_deferring()
    if mode.inference is None:
        return nullcontext
    replay = mode.inference.replay()

    def again() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(_entered(SecondRun(stack.enter_context(replay())), True))
        return stack

    return again


def _enter_layer(run: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    mode = _thread.mode
    if run is _plainly:
        return run(module, *args, **kwargs)
    if isinstance(module, nn.TransformerEncoder) and isinstance(mode, Call):
        # At inference it gives padding zeros, but only while it sees nothing that could watch it.
        padded = len(args) > 2 or kwargs.get("src_key_padding_mask") is not None
        if padded and not (module.training or (mode.inference and mode.inference.switched)):
            return mode.unwatched(module, run, args, kwargs)
    if mode.inference:
        return mode.inference.call(module, run, args, kwargs)
    return run(module, *args, **kwargs)


def _calls(run: Any) -> Any:
    def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return run(module, *args, **kwargs)
        if _thread.mode is not None:
            return _enter_layer(run, module, args, kwargs)
        # A call during the backward pass repeats one that was not ours to change either.
        if not _thread.busy and torch._C._current_graph_task_id() < 0:
            for loop in reversed(_loops):
                if loop.owns(module):
                    return loop.call(run, module, args, kwargs)
        return run(module, *args, **kwargs)

    return _call_impl


def _tensors_in(arguments: Any) -> list[Any]:
    """Those in containers, and in the attributes of a plain object such as a batch of graphs."""
    found = []
    for leaf in leaves_in(arguments):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            found += filter(torch.is_tensor, vars(leaf).values())
    return found


def _batch_size(inputs: list[Any]) -> int:
    """The length that most inputs have, or that of the largest. A wrong guess only misses."""
    lengths = [len(tensor) for tensor in inputs]
    ranked = ((lengths.count(len(tensor)), tensor.numel(), len(tensor)) for tensor in inputs)
    return max(ranked, default=(0, 0, 0))[2]


def _is_decoder_cache(thing: Any) -> bool:
    bases = type(thing).__mro__
    return any(c.__name__ == "Cache" and c.__module__.startswith("transformers") for c in bases)


def _past_keys(output: Any) -> list[Any]:
    """A decoder gives the keys and values of every layer with each output, wanted or not."""
    level, tensors = list(filter(_is_decoder_cache, leaves_in(output))), list[Any]()
    for _ in range(3):  # two caches in one, their layers, and the tensors of those
        level = leaves_in([vars(part) for part in level if hasattr(part, "__dict__")])
        tensors += filter(torch.is_tensor, level)
        level = [part for part in level if not torch.is_tensor(part)]
    return tensors


def _compiled_code(set_callback: Any) -> Any:
    """Every compiled function begins here. The compiler cannot take a deferred tensor."""

    def beginning(callback: Any) -> Any:
        if callable(callback) and isinstance(_thread.mode, Call):
            _thread.mode.stop_deferring()
        return set_callback(callback)

    return beginning


@cache
def _compiler_patch(frames: Any) -> Any:
    return Patch(frames, "_maybe_set_eval_frame", _compiled_code) if frames else nullcontext()


_CALLS = Patch(nn.Module, "_call_impl", _calls)
