"""One call of a model, in which every operation of torch passes through here."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from unifreeze.backend import leaves_in
from unifreeze_torch._internals import dispatch_modes, forward_grad_enabled, unwatched
from unifreeze_torch._prefix._boundary import Edges, Reader
from unifreeze_torch._prefix._dropout import CAN_DROP, drops
from unifreeze_torch._prefix._graph import swapped, take_apart
from unifreeze_torch._prefix._inference import Inference
from unifreeze_torch._prefix._lazy_tensor import TAKEN, is_deferred, is_waiting, real
from unifreeze_torch._prefix._op_table import (
    KNOWN,
    LIKE,
    MAKERS,
    METADATA,
    Known,
    draws,
    spelled_out,
)
from unifreeze_torch._prefix._provenance import CONSTANT, DATA, SETS_FLAG, Origin, Origins
from unifreeze_torch._prefix._tracer import Deferral
from unifreeze_torch._prefix._work import WORK, Formula, each_matrix_once
from unifreeze_torch._step._kernels import LayerKernels
from unifreeze_torch._step._lean import Lean
from unifreeze_torch._step._segments import segments

_JOINS = torch.cat, torch.concat, torch.concatenate


class Call(TorchFunctionMode):
    """The mode that puts off, switches off or replaces operations.

    Args:
        layers: The kernels for frozen linear maps, or None for torch's own.
        lean: What saves memory in frozen layers, or None.
        origins: What each tensor depends on. Without it nothing is put off or switched off, and
            it is followed only from where the model asks for the gradient of an activation.
    """

    def __init__(
        self, layers: LayerKernels | None, lean: Lean | None, origins: Origins | None, edges: Edges
    ) -> None:
        super().__init__()
        self._layers, self._lean, self._origins, self._edges = layers, lean, origins, edges
        self.deferral: Deferral | None = None
        self.inference: Inference | None = None
        self.only_from: Any = None  # the one operation that may begin a recipe
        self.quieted = False
        self.seconds = 0.0  # spent on writing recipes
        self._modes = dispatch_modes()
        self._stopped = False  # the batch has met something that ends a prefix

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or func in METADATA:
            return func(*args, **kwargs)
        func = TAKEN.get(func, func)
        if self._origins is None:
            if func not in SETS_FLAG or args[0].requires_grad:
                return self._run(func, args, kwargs)
            self._origins = Origins(0, None)
            self._origins.mark(args[0], Origin.MIXED)
        start, noise = perf_counter(), CONSTANT
        if func in LIKE:
            func, args = spelled_out(func, args)
        elif func in CAN_DROP:
            if self.inference:
                args, kwargs = self.inference.arguments(func, args, kwargs)
            noise = Origin.DROPPED if drops(func, args, kwargs) else CONSTANT
        elif func in MAKERS and args and is_waiting(args[0]):
            args = args[0]._node.form.empty(), *args[1:]
        tensors: list[Any] = []
        words: list[Any] = [*kwargs]
        fit = take_apart((*args, *kwargs.values()) if kwargs else args, tensors, words)
        known = KNOWN.get(func) if kwargs.get("out") is None else None
        if (
            fit
            and known
            and known.rule
            and not noise
            and (deferral := self._deferral_for(func, tensors))
        ):
            result = deferral.defer(func, known, (args, kwargs), tensors, words)
            if result is not None:
                self.seconds += perf_counter() - start
                return result
        if func not in CAN_DROP and draws(func):
            noise = Origin.RANDOM
        return self._run_now(func, known, args, kwargs, tensors, noise)

    def finish(self, spared: list[Tensor]) -> None:
        """Letting go of the deferral lets go of every recipe, and of all that they hold."""
        deferral, self.quieted = self.deferral, bool(self.inference and self.inference.used)
        self.deferral = self.inference = None
        if deferral:
            deferral.finish(spared)
        if self._lean:
            self._lean.finish()

    def stop_deferring(self) -> None:
        """Before code that no deferred tensor may enter. It holds for the rest of the call."""
        if self.deferral:
            self.deferral.settle()
            self._modes = -1

    def in_prefix(self, arguments: Any) -> bool:
        """Whether they come from the data, and from nothing that trains or moves."""
        assert self._origins is not None
        with unwatched():
            origins = map(self._origins.of, filter(torch.is_tensor, leaves_in(arguments)))
            return CONSTANT < max(origins, default=CONSTANT) < Origin.MOVING

    def unwatched(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a layer that would compute something else if it saw that it is watched."""
        with unwatched():
            given = list(filter(torch.is_tensor, leaves_in((args, kwargs))))
            tensors = [*given, *module.parameters()]
            origin = CONSTANT
            if self._origins:
                origin = self._origins.of_result(run, {}, tensors, CONSTANT)
            self._edges.reader = Reader(type(module), origin, None, tensors)
            args, kwargs = swapped((args, kwargs), Tensor, real)
            self._edges.reader = None
            result = run(module, *args, **kwargs)
            if self._origins:
                self._origins.mark(result, origin)
                self._count(each_matrix_once, tensors, result, origin)
        return result

    def _deferral_for(self, func: Any, tensors: list[Any]) -> Deferral | None:
        usual = not in_custom_function() and dispatch_modes() == self._modes
        begins = self.only_from in (None, func) or any(map(is_deferred, tensors))
        return self.deferral if usual and begins else None

    def _run_now(
        self,
        func: Any,
        known: Known | None,
        args: Any,
        kwargs: Any,
        tensors: list[Any],
        noise: Origin,
    ) -> Any:
        origins, deferral = self._origins, self.deferral
        assert origins is not None
        origin = origins.of_result(func, kwargs, tensors, noise)
        if deferral:
            self._edges.reader = Reader(func, origin, known, tensors)
            if not self._stopped and origin > DATA and DATA in map(origins.of, tensors):
                self._stopped = True
                self._edges.stopped()
            writes = known is None or known.writes or kwargs.get("inplace") or _updates(kwargs)
            if any(map(is_deferred, tensors)):
                # A segment's second run gets real tensors, and must save what the first saved.
                reads = bool(known and not (writes or known.views or segments.depth))
                args, kwargs = swapped((args, kwargs), Tensor, _value if reads else real)
            if writes and deferral.reads(leaves_in((args, kwargs))):
                deferral.settle()
            self._edges.reader = None
        result = self._run(func, args, kwargs)
        for made in leaves_in(args[:1] if result is None else result) if origin else ():
            if isinstance(made, Tensor):
                origins.mark(made, origin)
        if origin and func in WORK:
            self._count(WORK[func], tensors, result, origin)
        if deferral and origin is DATA and func in _JOINS and not origins.has_examples(result):
            deferral.regroup(len(result))
        if args and result is args[0] and tensors and is_deferred(tensors[0]):
            # It gave its operand back. A custom Function must return the very tensor that it got.
            return tensors[0] if in_custom_function() else real(tensors[0])
        return result

    def _count(self, formula: Formula, operands: list[Tensor], result: Any, origin: Origin) -> None:
        first = result[0] if isinstance(result, tuple) else result
        if all(torch.is_tensor(each) and not each.is_nested for each in (*operands, first)):
            with unwatched():
                self._edges.eager[origin] += formula([each.shape for each in operands], first.shape)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        lean = self._lean if func in Lean.FUNCTIONS else None
        if lean and (result := lean.run(func, args, kwargs)) is not None:
            return result
        if self._layers and func in LayerKernels.FUNCTIONS:
            return self._layers.run(func, args, kwargs)
        return func(*args, **kwargs)


class SecondRun(TorchFunctionMode):
    """Of a checkpointed segment, whose first run had some dropout switched off."""

    def __init__(self, inference: Inference) -> None:
        super().__init__()
        self.inference = inference

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.inference.arguments(func, args, kwargs or {})
        return func(*args, **kwargs)


def in_custom_function() -> bool:
    """Whether a custom autograd Function is running. It cannot take or give deferred tensors.

    Only there and at inference is forward differentiation off.
    """
    return not (forward_grad_enabled() or torch.is_inference_mode_enabled())


def _updates(kwargs: dict[str, Any]) -> bool:
    """Whether a norm moves its statistics, or an embedding rewrites its rows."""
    moves = "momentum" in kwargs and (kwargs.get("training") or kwargs.get("use_input_stats"))
    return bool(moves or kwargs.get("max_norm") is not None)


def _value(tensor: Any) -> Any:
    return tensor._owner.value(tensor) if is_waiting(tensor) else real(tensor)
