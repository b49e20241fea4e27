"""One call of a model, in which every operation of torch passes through here."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from unifreeze.backend import leaves_in
from unifreeze_torch._prefix._deferral import Deferral
from unifreeze_torch._prefix._deferred import is_deferred, is_waiting, real
from unifreeze_torch._prefix._dropout import CAN_DROP, drops
from unifreeze_torch._prefix._edges import Cause
from unifreeze_torch._prefix._inference import Inference
from unifreeze_torch._prefix._operations import (
    KNOWN,
    LIKE,
    MAKERS,
    METADATA,
    Known,
    draws,
    spelled_out,
)
from unifreeze_torch._prefix._origins import CONSTANT, DATA, TRAINED, Origins
from unifreeze_torch._prefix._recipes import swapped, take_apart
from unifreeze_torch._step._kernels import LayerKernels
from unifreeze_torch._step._lean import Lean
from unifreeze_torch._step._segments import segments

_JOINS = torch.cat, torch.concat, torch.concatenate


class Call(TorchFunctionMode):
    """Without `origins`, nothing is deferred or switched off, and only kernels are chosen."""

    def __init__(self, layers: LayerKernels, origins: Origins | None) -> None:
        super().__init__()
        self._layers, self._origins, self.lean = layers, origins, Lean()
        self.deferral: Deferral | None = None
        self.inference: Inference | None = None
        self.only_from: Any = None  # the one operation that may begin a recipe
        self.cause = Cause()  # why a value may be needed now
        self.stopped: Callable[[Cause], None] | None = None  # hears what first ends the data's way
        self.quieted = False
        self.seconds = 0.0  # spent on writing recipes
        self._modes = torch._C._len_torch_dispatch_stack()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or func in METADATA:
            return func(*args, **kwargs)
        if self._origins is None:
            return self._run(func, args, kwargs)
        start, random = perf_counter(), False
        if func in LIKE:
            func, args = spelled_out(func, args)
        elif func in CAN_DROP:
            args, kwargs = (
                self.inference.arguments(func, args, kwargs) if self.inference else (args, kwargs)
            )
            random = drops(func, args, kwargs)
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
            and not random
            and (deferral := self._deferral_for(func, tensors))
        ):
            result = deferral.defer(func, known, (args, kwargs), tensors, words)
            if result is not None:
                self.seconds += perf_counter() - start
                return result
        random = random or (func not in CAN_DROP and draws(func))
        return self._run_now(func, known, args, kwargs, tensors, random)

    def finish(self, spared: list[Any]) -> None:
        """Letting go of the deferral lets go of every recipe, and of all that they hold."""
        deferral, self.quieted = self.deferral, bool(self.inference and self.inference.used)
        self.deferral = self.inference = None
        if deferral:
            deferral.finish(spared)

    def stop_deferring(self) -> None:
        """Before code that no deferred tensor may enter. It holds for the rest of the call."""
        if self.deferral:
            self.deferral.settle()
            self._modes = -1

    def in_prefix(self, arguments: Any) -> bool:
        """Whether they come from the data, and from nothing that trains."""
        assert self._origins is not None
        with torch._C.DisableTorchFunction():
            origins = map(self._origins.of, filter(torch.is_tensor, leaves_in(arguments)))
            return CONSTANT < max(origins, default=CONSTANT) < TRAINED

    def unwatched(self, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a layer that would compute something else if it saw that it is watched."""
        args, kwargs = swapped((args, kwargs), Tensor, real)
        with torch._C.DisableTorchFunction():
            result = run(module, *args, **kwargs)
            if self._origins:
                tensors = [
                    *filter(torch.is_tensor, leaves_in((args, kwargs))),
                    *module.parameters(),
                ]
                self._origins.mark(result, self._origins.of_result(run, {}, tensors, False))
        return result

    def _deferral_for(self, func: Any, tensors: list[Any]) -> Deferral | None:
        usual = not in_custom_function() and torch._C._len_torch_dispatch_stack() == self._modes
        begins = self.only_from in (None, func) or any(map(is_deferred, tensors))
        return self.deferral if usual and begins else None

    def _run_now(
        self,
        func: Any,
        known: Known | None,
        args: Any,
        kwargs: Any,
        tensors: list[Any],
        random: bool,
    ) -> Any:
        origins, deferral = self._origins, self.deferral
        assert origins is not None
        origin = origins.of_result(func, kwargs, tensors, random)
        if deferral:
            self.cause = Cause(func, origin, known is not None, tensors)
            if self.stopped and origin > DATA and DATA in map(origins.of, tensors):
                self.stopped(self.cause)
                self.stopped = None
            writes = known is None or known.writes or kwargs.get("inplace") or _updates(kwargs)
            if any(map(is_deferred, tensors)):
                # A segment's second run gets real tensors, and must save what the first saved.
                reads = bool(known and not (writes or known.views or segments.depth))
                args, kwargs = swapped((args, kwargs), Tensor, _value if reads else real)
            if writes and deferral.reads(leaves_in((args, kwargs))):
                deferral.settle()
            self.cause = Cause()
        result = self._run(func, args, kwargs)
        for made in leaves_in(args[:1] if result is None else result) if origin else ():
            if isinstance(made, Tensor):
                origins.mark(made, origin)
        if deferral and origin is DATA and func in _JOINS and not origins.has_examples(result):
            deferral.regroup(len(result))
        if args and result is args[0] and tensors and is_deferred(tensors[0]):
            # It gave its operand back. A custom Function must return the very tensor that it got.
            return tensors[0] if in_custom_function() else real(tensors[0])
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        lean = func in Lean.FUNCTIONS and torch.is_grad_enabled() and not segments.depth
        if lean and (result := self.lean.run(func, args, kwargs)) is not None:
            return result
        if func in LayerKernels.FUNCTIONS:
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
    """Whose results must be real. Only there and at inference is forward differentiation off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _updates(kwargs: dict[str, Any]) -> bool:
    """Whether a norm moves its statistics, or an embedding rewrites its rows."""
    moves = "momentum" in kwargs and (kwargs.get("training") or kwargs.get("use_input_stats"))
    return bool(moves or kwargs.get("max_norm") is not None)


def _value(tensor: Any) -> Any:
    return tensor._owner.value(tensor) if is_waiting(tensor) else real(tensor)
