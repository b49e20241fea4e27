"""The mode that sees every operation of torch in one call of a model."""

from dataclasses import dataclass
from functools import partial
from inspect import getattr_static
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from unifreeze.backend import leaves_in
from unifreeze_torch._internals import dispatch_modes, forward_grad_enabled, unwatched
from unifreeze_torch._prefix._attention import attend, groups_for
from unifreeze_torch._prefix._boundary import BoundaryTracker, Reader
from unifreeze_torch._prefix._graph import Arguments, swapped, take_apart
from unifreeze_torch._prefix._inference import CAN_DROP, Inference, Run, drops
from unifreeze_torch._prefix._lazy_tensor import TAKEN, is_lazy, is_pending, materialize
from unifreeze_torch._prefix._op_table import (
    KNOWN,
    LIKE,
    LINEAR_MAPS,
    MAKERS,
    METADATA,
    WORK,
    Formula,
    Func,
    draws,
    each_matrix_once,
    spelled_out,
)
from unifreeze_torch._prefix._padding import PaddingTracker, SkipLog, Why
from unifreeze_torch._prefix._positions import Skip
from unifreeze_torch._prefix._provenance import CONSTANT, DATA, SETS_FLAG, Origin, Provenance
from unifreeze_torch._prefix._token_rules import Operation
from unifreeze_torch._prefix._tokens import Step
from unifreeze_torch._prefix._tracer import Tracer
from unifreeze_torch._step._kernels import LayerKernels
from unifreeze_torch._step._memory_saving import MemorySaver
from unifreeze_torch._step._segments import segments

_JOINS = torch.cat, torch.concat, torch.concatenate
_GRAD_FN = getattr_static(Tensor, "grad_fn").__get__


@dataclass(eq=False)
class TraceMode(TorchFunctionMode):
    """Records each operation for later, or runs it now, perhaps in a faster or smaller form."""

    layers: LayerKernels | None  # the kernels for frozen linear maps, or None for torch's own
    saver: MemorySaver | None
    boundary: BoundaryTracker
    # Without it nothing is lazy or switched off, and origins are followed only from where the
    # model asks for the gradient of an activation.
    provenance: Provenance | None = None
    tracer: Tracer | None = None
    inference: Inference | None = None  # switches the frozen prefix's dropout off
    only_from: Func | None = None  # the one operation that may begin a graph, or None if any may
    padding: PaddingTracker | None = None

    def __post_init__(self) -> None:
        super().__init__()
        self.switched_dropout_off = False
        self.seconds = 0.0  # spent on recording
        self._modes = dispatch_modes()
        self._stopped = False  # the batch has met something that ends a prefix

    @property
    def log(self) -> SkipLog | None:
        """What the linear maps have skipped, in a call that skips."""
        return self.padding.log if self.padding and self.padding.skips else None

    def __torch_function__(
        self, func: Func, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        if func in METADATA:
            if self.padding and func == _GRAD_FN:
                self.padding.shows_node(args[0])
            return func(*args, **kwargs)
        func = TAKEN.get(func, func)
        if self.provenance is None:
            if func not in SETS_FLAG or args[0].requires_grad:
                return self._run(func, args, kwargs)
            self.provenance = Provenance(0, None)
            self.provenance.mark(args[0], Origin.MIXED)
        start = perf_counter()
        noise = CONSTANT
        if func in LIKE:
            func, args = spelled_out(func, args)
        elif func in CAN_DROP:
            if self.inference:
                args, kwargs = self.inference.arguments(func, args, kwargs)
            noise = Origin.DROPPED if drops(func, args, kwargs) else CONSTANT
        elif func in MAKERS and args and is_pending(args[0]):
            args = args[0]._node.meta.empty(), *args[1:]
        tensors: list[Tensor] = []
        words: list[object] = [*kwargs]
        fit = take_apart((*args, *kwargs.values()) if kwargs else args, tensors, words)
        known = KNOWN.get(func) if kwargs.get("out") is None else None
        op = Operation(func, known, (args, kwargs), tensors, words if fit else None, bool(noise))
        step = self._follow(self.padding, op) if self.padding else None
        if fit and known and known.rule and not noise and (step is None or step.carry):
            tracer = self._tracer_for(func, tensors)
            result = tracer and tracer.record(func, known, (args, kwargs), tensors, words, step)
            if result is not None:
                if self.padding:
                    self.padding.recorded(op)
                self.seconds += perf_counter() - start
                return result
        if func not in CAN_DROP and draws(func):
            noise = Origin.RANDOM
        if self.padding is None:
            return self._run_now(op, noise, None, None)
        skip = self.padding.skip_now(op, step)
        result = self._run_now(op, noise, step, skip)
        if skip is None or segments.depth:
            self.padding.packed.forget(op, result)
        self.padding.ran(op, step, leaves_in(result))
        return result

    def finish(self, spared: list[Tensor]) -> None:
        """Ends the call, and lets go of the tracer, and so of the graph and all that it holds."""
        tracer = self.tracer
        self.switched_dropout_off = bool(self.inference and self.inference.used)
        if self.padding:
            self.padding.packed.clear()
        self.tracer = self.inference = self.padding = None
        if tracer:
            tracer.finish(spared)
        if self.saver:
            self.saver.finish()

    def stop_tracing(self) -> None:
        """Flushes, and records no more in this call. For code that no lazy tensor may enter."""
        if self.padding:
            self.padding.stop(Why.UNSEEN)
        if self.tracer:
            self.tracer.flush()
            self._modes = -1

    def unwatched(self, module: nn.Module, run: Run, arguments: Arguments) -> object:
        """Calls a layer that would compute something else if it saw that it is watched."""
        if self.padding:
            self.padding.stop(Why.UNSEEN)
        with unwatched():
            tensors = [*filter(torch.is_tensor, leaves_in(arguments)), *module.parameters()]
            origin = CONSTANT
            if self.provenance:
                origin = self.provenance.of_result(run, {}, tensors, CONSTANT)
            self.boundary.reader = Reader(type(module), origin, None, tensors)
            args, kwargs = swapped(arguments, Tensor, materialize)
            self.boundary.reader = None
            result = run(module, *args, **kwargs)
            if self.provenance and isinstance(result, Tensor):
                self.provenance.mark(result, origin)
                self._count(each_matrix_once, tensors, result, origin, 0)
        return result

    def _follow(self, padding: PaddingTracker, op: Operation) -> Step | None:
        step = padding.follow(op)
        # The backward pass of a custom Function could read what its forward pass has not.
        if step and padding.reached_product and in_custom_function() and not segments.depth:
            padding.stop(Why.READ, "a custom Function")
            return None
        return step

    def _tracer_for(self, func: Func, tensors: list[Tensor]) -> Tracer | None:
        """The tracer, if this operation may be recorded here and now."""
        usual = not in_custom_function() and dispatch_modes() == self._modes
        begins = self.only_from in (None, func) or any(map(is_lazy, tensors))
        return self.tracer if usual and begins else None

    def _run_now(
        self, op: Operation, noise: Origin, step: Step | None, skip: Skip | None
    ) -> object:
        """Runs an operation on ordinary tensors, and notes what its result depends on."""
        func, known, (args, kwargs), tensors, *_ = op
        provenance, tracer = self.provenance, self.tracer
        assert provenance is not None
        origin = provenance.of_result(func, kwargs, tensors, noise)
        if tracer:
            self.boundary.reader = Reader(func, origin, known, tensors)
            if not self._stopped and origin > DATA and DATA in map(provenance.of, tensors):
                self._stopped = True
                self.boundary.stopped()
            writes = known is None or known.writes or kwargs.get("inplace") or _updates(kwargs)
            if any(map(is_lazy, tensors)):
                # A segment's second run gets ordinary tensors, and must save what the first saved.
                reads = bool(known and not (writes or known.views or segments.depth))
                args, kwargs = swapped((args, kwargs), Tensor, _value if reads else materialize)
            if writes and func not in MAKERS and tracer.reads(leaves_in((args, kwargs))):
                tracer.flush()
            self.boundary.reader = None
        if skip and self.padding:
            result = self.padding.packed.run(self._run, func, args, kwargs, skip)
        elif step and self.padding and self.padding.altered and (groups := groups_for(op, step)):
            result = self._run(partial(attend, groups), args, kwargs)
        else:
            result = self._run(func, args, kwargs)
        if origin is not CONSTANT:
            for made in leaves_in(args[:1] if result is None else result):
                if isinstance(made, Tensor):
                    provenance.mark(made, origin)
            if func in WORK:
                self._count(WORK[func], tensors, result, origin, skip.share if skip else 0)
        if tracer and origin is DATA and func in _JOINS and not provenance.has_examples(result):
            tracer.regroup(len(result))
        if args and result is args[0] and tensors and is_lazy(tensors[0]):
            # It gave its operand back. A custom Function must return the very tensor that it got.
            return tensors[0] if in_custom_function() else materialize(tensors[0])
        return result

    def _count(
        self, formula: Formula, operands: list[Tensor], result: Any, origin: Origin, spared: float
    ) -> None:
        first = result[0] if isinstance(result, tuple) else result
        if all(torch.is_tensor(each) and not each.is_nested for each in (*operands, first)):
            with unwatched():
                shapes = [each.shape for each in operands]
                work = formula(shapes, first.shape)
            self.boundary.eager[origin] += work
            self.boundary.spared += work * spared

    def _run(self, func: Func, args: Any, kwargs: Any) -> Any:
        if self.saver and func in MemorySaver.FUNCTIONS:
            result = self.saver.run(func, args, kwargs)
            if result is not None:
                return result
        if self.layers and func in LayerKernels.FUNCTIONS:
            return self.layers.run(func, args, kwargs)
        return func(*args, **kwargs)


class SecondRun(TorchFunctionMode):
    """The mode for a checkpointed segment's second run, which leaves out what its first did."""

    def __init__(self, inference: Inference | None, log: SkipLog | None) -> None:
        super().__init__()
        self.inference = inference
        self.log = log

    def __torch_function__(
        self, func: Func, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if self.inference:
            args, kwargs = self.inference.arguments(func, args, kwargs)
        if self.log and func in LINEAR_MAPS and (skip := self.log.next()):
            return skip.run(partial(func, **kwargs), args, LINEAR_MAPS[func])
        return func(*args, **kwargs)


def in_custom_function() -> bool:
    """Whether a custom autograd Function is running. It cannot take or give lazy tensors.

    Only there and at inference is forward differentiation off.
    """
    return not (forward_grad_enabled() or torch.is_inference_mode_enabled())


def _updates(kwargs: dict[str, object]) -> bool:
    """Whether a norm moves its statistics, or an embedding rewrites its rows."""
    moves = "momentum" in kwargs and (kwargs.get("training") or kwargs.get("use_input_stats"))
    return bool(moves or kwargs.get("max_norm") is not None)


def _value(tensor: Tensor) -> Tensor:
    return tensor._tracer.value(tensor) if is_pending(tensor) else materialize(tensor)
