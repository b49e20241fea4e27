"""Seeing a model's layers, checkpointed segments and compiled code begin, with no hook on it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import nn

from unifreeze_torch._patches import Patch
from unifreeze_torch._prefix._call import Call, SecondRun
from unifreeze_torch._step._segments import Again, segments, watching_segments
from unifreeze_torch._view._buffers import Copies
from unifreeze_torch._view._view import unwrap


class Loop(Protocol):
    buffers: Copies

    def owns(self, module: nn.Module) -> bool: ...

    def call(self, run: Any, module: nn.Module, args: Any, kwargs: Any) -> Any: ...


class _Thread(threading.local):
    busy = False  # a skipper is calling a model
    mode: Any = None
    holding = False  # a model that is being called holds copies of its frozen buffers


thread = _Thread()
loops: list[Loop] = []  # the open runs of `uf.fast`


def plainly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


@contextmanager
def entered(mode: Any, sees_layers: bool) -> Iterator[None]:
    before = thread.mode, thread.busy, segments.listener
    thread.mode, thread.busy, segments.listener = mode, True, partial(_segment_begins, mode)
    try:
        compiler = _compiler_patch(sys.modules.get("torch._dynamo.eval_frame"))
        with watching_segments(), compiler, CALLS if sees_layers else nullcontext(), mode:
            yield
    finally:
        thread.mode, thread.busy, segments.listener = before


def _segment_begins(mode: Any, special: bool) -> Again:
    """A segment with contexts of its own may count operations, so none may be put off into it."""
    if special and isinstance(mode, Call):
        mode.stop_deferring()
    if mode.inference is None:
        return nullcontext
    replay = mode.inference.replay()

    def again() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(entered(SecondRun(stack.enter_context(replay())), True))
        return stack

    return again


def enter_layer(run: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    mode = thread.mode
    if run is plainly:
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
        if loops and not thread.holding and (owner := _owner(unwrap(module))):
            thread.holding = True
            try:
                with owner.buffers:
                    return _call_impl(module, *args, **kwargs)
            finally:
                thread.holding = False
        if thread.mode is not None:
            return enter_layer(run, module, args, kwargs)
        # A call during the backward pass repeats one that was not ours to change either.
        ours = not thread.busy and torch._C._current_graph_task_id() < 0
        if ours and (owner := _owner(module)):
            return owner.call(run, module, args, kwargs)
        return run(module, *args, **kwargs)

    return _call_impl


def _owner(module: nn.Module) -> Loop | None:
    return next((loop for loop in reversed(loops) if loop.owns(module)), None)


def _compiled_code(set_callback: Any) -> Any:
    """Every compiled function begins here. The compiler cannot take a deferred tensor."""

    def beginning(callback: Any) -> Any:
        if callable(callback) and isinstance(thread.mode, Call):
            thread.mode.stop_deferring()
        return set_callback(callback)

    return beginning


@cache
def _compiler_patch(frames: Any) -> Any:
    return Patch(frames, "_maybe_set_eval_frame", _compiled_code) if frames else nullcontext()


CALLS = Patch(nn.Module, "_call_impl", _calls)
