"""How a trainer's gradients become new values: `uf.optim` on torch's fused kernels."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from unifreeze.backend import Options, Work
from unifreeze.backend._stepping import MASTER, MOMENTS, MOMENTUM, STEP, living_on, moment_names
from unifreeze_torch._arrays import is_dense, to_numpy, to_tensor
from unifreeze_torch._shards import is_sharded, shaped_like
from unifreeze_torch._step._masters import master_of
from unifreeze_torch._step._rows import SideTable
from unifreeze_torch._widened import is_half

Tensors = Mapping[str, Tensor]

_NOTHING = nullcontext()


class Update:
    """Runs `uf.optim` on torch's functional forms, which skip `Optimizer.step`'s bookkeeping."""

    def __init__(self) -> None:
        self.states: dict[str, dict[str, Any]] = {}
        self._groups: list[tuple[int, Options, list[str]]] = []
        self._settled = False
        self._half: set[str] = set()
        self._fused: dict[str, bool] = {}

    def configure(self, work: Work, tensors: Tensors) -> None:
        self.states = living_on(self.states, work)
        # No kernel takes sharded and whole tensors together.
        batches: dict[tuple[int, bool], list[str]] = {}
        for unit in work.units if work.groups else ():
            batches.setdefault((unit.group, is_sharded(tensors[unit.key])), []).append(unit.key)
        self._groups = [(i, work.groups[i], keys) for (i, _), keys in batches.items()]
        self._settled = False
        self._half = {key for key, tensor in tensors.items() if is_half(tensor)}
        self._fused = {}
        for keys in batches.values():
            fused = can_fuse([tensors[key] for key in keys], masters=True)
            self._fused |= dict.fromkeys(keys, fused)

    def training(
        self, tensors: Tensors, sides: Mapping[str, SideTable]
    ) -> AbstractContextManager[None]:
        """Surrounds a step, for an optimizer that has `train()` and `eval()`."""
        return _NOTHING

    def apply(self, tensors: Tensors, grads: Tensors, rates: Sequence[float]) -> None:
        self._settle(tensors)
        for group, options, members in self._groups:
            keys = [key for key in members if key in grads]
            if not keys:
                continue
            states = [self.states.get(k) or self._start(k, tensors[k], options) for k in keys]
            values = [tensors[key] for key in keys]
            half = self._half.intersection(keys)
            if half:
                values = [
                    master_of(value, state) if key in half else value
                    for key, value, state in zip(keys, values, states, strict=True)
                ]
            found = [grads[key] for key in keys]
            _kernel(options, rates[group], values, found, states, self._fused[keys[0]])
            for key in half:
                tensors[key].copy_(self.states[key][MASTER])

    def read(self, key: str) -> dict[str, NDArray[np.generic]]:
        state = self.states.get(key, {})
        return {name: to_numpy(tensor).copy() for name, tensor in state.items()}

    def write(self, key: str, state: Mapping[str, NDArray[np.generic]]) -> None:
        self.states[key] = {name: to_tensor(array).clone() for name, array in state.items()}
        self._settled = False

    def _settle(self, tensors: Tensors) -> None:
        """Moves state to its value's device, type and layout, all of which fused kernels assume."""
        if self._settled:
            return
        self._settled = True
        for key in tensors.keys() & self.states.keys():
            like, state = tensors[key], self.states[key]
            dtype = _training_type(like)
            if dtype is like.dtype:  # the model may have been cast since
                state.pop(MASTER, None)
            for name, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                if name == STEP:
                    state[name] = value.to(self._step_device(key, like))
                elif value.shape == like.shape:
                    same = (value.dtype, value.device) == (dtype, like.device)
                    if not same or value.stride() != like.stride() or is_sharded(like):
                        empty = torch.empty_like(like, dtype=dtype)
                        state[name] = empty.copy_(shaped_like(like, value))
                else:  # such as Adafactor's sums of rows
                    state[name] = value.to(like.device)

    def _step_device(self, key: str, like: Tensor) -> torch.device | str:
        """Where the count of steps lies. All but fused kernels would read it back from a device."""
        return like.device if self._fused.get(key) else "cpu"

    def _start(self, key: str, tensor: Tensor, options: Options) -> dict[str, Tensor]:
        dtype = _training_type(tensor)
        state = {name: torch.zeros_like(tensor, dtype=dtype) for name in moment_names(options)}
        if options.algorithm != "sgd":
            state[STEP] = torch.zeros((), device=self._step_device(key, tensor))
        self.states[key] = state
        return state


def _training_type(tensor: Tensor) -> torch.dtype:
    return torch.float32 if is_half(tensor) else tensor.dtype


def can_fuse(tensors: Sequence[Tensor], masters: bool = False) -> bool:
    # The CPU's fused SGD skips elements in 16-bit types, so only full precision goes there.
    types = {_training_type(tensor) if masters else tensor.dtype for tensor in tensors}
    return types <= {torch.float32} and all(
        (t.is_cpu or t.is_cuda) and is_dense(t) for t in tensors
    )


def _kernel(
    options: Options,
    lr: float,
    values: list[Tensor],
    grads: list[Tensor],
    states: list[dict[str, Tensor]],
    fused: bool,
) -> None:
    settings: dict[str, Any] = {"lr": lr, "weight_decay": options.weight_decay, "fused": fused}
    if options.algorithm == "sgd":
        buffers = [state.get(MOMENTUM) for state in states]
        settings |= {"momentum": options.momentum, "nesterov": options.nesterov}
        sgd(values, grads, buffers, dampening=0.0, maximize=False, **settings)
        return
    first, second, steps = ([s[name] for s in states] for name in (*MOMENTS, STEP))
    settings |= {"beta1": options.betas[0], "beta2": options.betas[1], "eps": options.eps}
    settings["has_complex"] = not fused and any(value.is_complex() for value in values)
    step = adamw if options.algorithm == "adamw" else adam
    step(values, grads, first, second, [], steps, amsgrad=False, maximize=False, **settings)
