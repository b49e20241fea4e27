"""Seeing a model's layers, checkpointed segments and compiled code begin, with no hook on it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Protocol

import torch
from torch import nn

from unifreeze_torch._internals import (
    ENCODER_FORWARD,
    LAYER_CALL,
    Feature,
    Patch,
    backward_task,
    compiled_code,
    compiler_is_loaded,
    missing,
    unwatched,
)
from unifreeze_torch._prefix._graph import Arguments
from unifreeze_torch._prefix._inference import Run
from unifreeze_torch._prefix._lazy_tensor import computed_when_taken
from unifreeze_torch._prefix._stock_layers import call_stock_layer
from unifreeze_torch._prefix._trace_mode import SecondRun, TraceMode
from unifreeze_torch._prefix._tracer import Tracer
from unifreeze_torch._step._segments import Again, segments, watching_segments
from unifreeze_torch._view._buffers import Copies
from unifreeze_torch._view._view import unwrap

_FRAME_WORDS = 2**13


class Loop(Protocol):
    buffers: Copies

    def owns(self, module: nn.Module) -> bool: ...

    def call(self, run: Run, module: nn.Module, arguments: Arguments) -> object: ...


class _Thread(threading.local):
    busy = False  # a prefix runner is calling a model
    mode: TraceMode | SecondRun | None = None
    holding = False  # a model that is being called holds copies of its frozen buffers


thread = _Thread()
loops: list[Loop] = []  # the open runs of `uf.fast`


def plainly(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return module(*args, **kwargs)


@contextmanager
def entered(mode: TraceMode | SecondRun, has_encoder: bool) -> Iterator[None]:
    """Runs the body under a mode, with the patches that it needs."""
    before = thread.mode, thread.busy, segments.listener
    thread.mode = mode
    thread.busy = True
    segments.listener = partial(_segment_begins, mode)
    try:
        with ExitStack() as stack:
            stack.enter_context(watching_segments())
            if mode.inference is not None or _replaying(mode):
                stack.enter_context(CALLS)
            if has_encoder:
                stack.enter_context(_ENCODERS)
            if isinstance(mode, TraceMode) and mode.tracer:
                stack.enter_context(computed_when_taken())
            if isinstance(mode, TraceMode) and (mode.tracer or mode.padding):
                stack.enter_context(_compiler_patch() if compiler_is_loaded() else nullcontext())
            stack.enter_context(mode)
            yield
    finally:
        thread.mode, thread.busy, segments.listener = before


def _segment_begins(mode: TraceMode | SecondRun, special: bool) -> Again:
    """Says how to run a checkpointed segment again, with the same dropout and rows left out."""
    # A segment with contexts of its own may count operations, so no lazy one may be done in it.
    if special and isinstance(mode, TraceMode):
        mode.stop_tracing()
    if mode.inference is None and mode.log is None:
        return nullcontext
    replay = mode.inference.replay() if mode.inference else nullcontext
    log = mode.log.from_here() if mode.log else None

    def again() -> ExitStack:
        stack = ExitStack()
        inference = stack.enter_context(replay())
        stack.enter_context(entered(SecondRun(inference, log() if log else None), has_encoder=True))
        return stack

    return again


def enter_layer(run: Run, module: nn.Module, arguments: Arguments) -> object:
    mode = thread.mode
    if run is not plainly and mode and mode.inference:
        return mode.inference.call(module, run, arguments)
    if tracer := _replaying(mode):
        return call_stock_layer(tracer, run, module, arguments)
    args, kwargs = arguments
    return run(module, *args, **kwargs)


def _replaying(mode: TraceMode | SecondRun | None) -> Tracer | None:
    """The mode's tracer, if that may stand in for the calls of layers."""
    tracer = mode.tracer if isinstance(mode, TraceMode) else None
    return tracer if tracer and tracer.replays else None


def enter_with_room(run: Run, module: nn.Module, arguments: Arguments) -> object:
    """`enter_layer`, with room on Python's stack for all the calls below it.

    CPython keeps frames in blocks of 16 kB, and maps and unmaps a block at every call that crosses
    the end of one. Where that end falls among our own calls, it does so several times for each
    operation. This function's frame is so large that it gets a new block, of twice its size.
    """
    return enter_layer(run, module, arguments)


enter_with_room.__code__ = enter_with_room.__code__.replace(co_stacksize=_FRAME_WORDS)


def _encoders(forward: Run) -> Run:
    """Hides the mode from a `TransformerEncoder`, which zeroes padding only if it sees none."""

    @wraps(forward)
    def encode(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        mode = thread.mode
        padded = len(args) > 2 or kwargs.get("src_key_padding_mask") is not None
        if mode is None or module.training or not padded:
            return forward(module, *args, **kwargs)
        if mode.inference and mode.inference.switched:  # the user has it in training mode
            return forward(module, *args, **kwargs)
        if isinstance(mode, TraceMode):
            return mode.unwatched(module, forward, (args, kwargs))
        with unwatched():
            return forward(module, *args, **kwargs)

    return encode


def _calls(run: Run) -> Run:
    def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return run(module, *args, **kwargs)
        if loops and not thread.holding and (owner := _owner(unwrap(module))):
            thread.holding = True
            try:
                with owner.buffers:
                    return call(module, *args, **kwargs)
            finally:
                thread.holding = False
        if thread.mode is not None:
            return enter_layer(run, module, (args, kwargs))
        # A call during the backward pass repeats one that was not ours to change either.
        ours = not thread.busy and backward_task() < 0
        if ours and (owner := _owner(module)):
            return owner.call(run, module, (args, kwargs))
        return run(module, *args, **kwargs)

    return call


def _owner(module: nn.Module) -> Loop | None:
    return next((loop for loop in reversed(loops) if loop.owns(module)), None)


def _compiled_code(set_callback: Callable[[object], object]) -> Callable[[object], object]:
    """Stops tracing where a compiled function begins. The compiler cannot take a lazy tensor."""

    def beginning(callback: object) -> object:
        if callable(callback) and isinstance(thread.mode, TraceMode):
            thread.mode.stop_tracing()
        return set_callback(callback)

    return beginning


@cache
def _compiler_patch() -> AbstractContextManager[None]:
    """The patch that sees compiled code begin. Without it, compiling turns lazy tensors off."""
    target = compiled_code()
    if target is None or Feature.COMPILED in missing:
        return nullcontext()
    return Patch(target, _compiled_code)


CALLS = Patch(LAYER_CALL, _calls)
_ENCODERS = Patch(ENCODER_FORWARD, _encoders)
