"""How a trainer's gradients become new values: torch's fused kernels, or the user's optimizer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from unifreeze.backend import Options, Work
from unifreeze.backend.bundled import (
    MASTER,
    MOMENTS,
    MOMENTUM,
    STEP,
    living_on,
    moment_names,
    require_factory,
    require_made,
)
from unifreeze_torch._arrays import is_dense, to_numpy, to_tensor
from unifreeze_torch._shards import is_sharded, shaped_like
from unifreeze_torch._step._masters import master_of
from unifreeze_torch._widened import is_narrow

Tensors = Mapping[str, torch.Tensor]


class Update:
    """`uf.optim`. The functional forms skip the hooks and bookkeeping of `Optimizer.step`."""

    def __init__(self) -> None:
        self.states: dict[str, dict[str, Any]] = {}
        self._groups: list[tuple[int, Options, list[str]]] = []
        self._settled = False
        self._narrow: set[str] = set()
        self._fused: dict[str, bool] = {}

    def configure(self, work: Work, tensors: Tensors) -> None:
        self.states = living_on(self.states, work)
        # No kernel takes sharded and whole tensors together.
        batches: dict[tuple[int, bool], list[str]] = {}
        for unit in work.units if work.groups else ():
            batches.setdefault((unit.group, is_sharded(tensors[unit.key])), []).append(unit.key)
        self._groups = [(i, work.groups[i], keys) for (i, _), keys in batches.items()]
        self._settled = False
        self._narrow = {key for key, tensor in tensors.items() if is_narrow(tensor)}
        self._fused = {}
        for keys in batches.values():
            fused = can_fuse([tensors[key] for key in keys], masters=True)
            self._fused |= dict.fromkeys(keys, fused)

    def apply(self, tensors: Tensors, grads: Tensors, rates: Sequence[float]) -> None:
        self._settle(tensors)
        for group, options, members in self._groups:
            if keys := [key for key in members if key in grads]:
                states = [self.states.get(k) or self._start(k, tensors[k], options) for k in keys]
                values = [tensors[key] for key in keys]
                if narrow := self._narrow.intersection(keys):
                    values = [
                        master_of(value, state) if key in narrow else value
                        for key, value, state in zip(keys, values, states, strict=True)
                    ]
                found = [grads[key] for key in keys]
                _kernel(options, rates[group], values, found, states, self._fused[keys[0]])
                for key in narrow:
                    tensors[key].copy_(self.states[key][MASTER])

    def read(self, key: str) -> dict[str, NDArray[Any]]:
        state = self.states.get(key, {})
        numbers = {n: v for n, v in state.items() if isinstance(v, torch.Tensor | int | float)}
        return {name: to_numpy(torch.as_tensor(value)).copy() for name, value in numbers.items()}

    def write(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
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
                if name == STEP:
                    state[name] = torch.as_tensor(value).to(self._step_device(key, like))
                elif isinstance(value, torch.Tensor) and value.shape == like.shape:
                    same = (value.dtype, value.device) == (dtype, like.device)
                    if not same or value.stride() != like.stride() or is_sharded(like):
                        empty = torch.empty_like(like, dtype=dtype)
                        state[name] = empty.copy_(shaped_like(like, value))
                elif isinstance(value, torch.Tensor):  # such as Adafactor's sums of rows
                    state[name] = value.to(like.device)

    def _step_device(self, key: str, like: Any) -> Any:
        """Only a fused kernel counts on the device. The others would read the count back."""
        return like.device if self._fused.get(key) else "cpu"

    def _start(self, key: str, tensor: torch.Tensor, options: Options) -> dict[str, Any]:
        dtype = _training_type(tensor)
        state = {name: torch.zeros_like(tensor, dtype=dtype) for name in moment_names(options)}
        if options.algorithm != "sgd":
            state[STEP] = torch.zeros((), device=self._step_device(key, tensor))
        self.states[key] = state
        return state


def _training_type(tensor: Any) -> Any:
    return torch.float32 if is_narrow(tensor) else tensor.dtype


def can_fuse(tensors: Sequence[Any], masters: bool = False) -> bool:
    # The CPU's fused SGD skips elements in 16-bit types, so only full precision goes there.
    types = {_training_type(tensor) if masters else tensor.dtype for tensor in tensors}
    return types <= {torch.float32} and all(
        (t.is_cpu or t.is_cuda) and is_dense(t) for t in tensors
    )


def _kernel(options: Options, lr: float, values: Any, grads: Any, states: Any, fused: bool) -> None:
    shared = {"lr": lr, "weight_decay": options.weight_decay, "maximize": False, "fused": fused}
    if options.algorithm == "sgd":
        buffers = [state.get(MOMENTUM) for state in states]
        own = {"momentum": options.momentum, "dampening": 0.0, "nesterov": options.nesterov}
        sgd(values, grads, buffers, **shared, **own)
        return
    first, second, steps = ([s[name] for s in states] for name in (*MOMENTS, STEP))
    own = {"beta1": options.betas[0], "beta2": options.betas[1], "eps": options.eps}
    own["has_complex"] = not shared["fused"] and any(value.is_complex() for value in values)
    step = adamw if options.algorithm == "adamw" else adam
    step(values, grads, first, second, [], steps, amsgrad=False, **shared, **own)


class NativeUpdate(Update):
    """The user's function from parameters to a torch optimizer."""

    def __init__(self, make: Any) -> None:
        require_factory(make, "torch.optim.RMSprop(params, lr=1e-3)")
        super().__init__()
        self._make = make
        self._members: list[Any] = []
        self._stepped: dict[str, Any] = {}  # what the optimizer holds: values, or master copies
        self.optimizer: Any = None

    @property
    def needs_closure(self) -> bool:
        return isinstance(self.optimizer, torch.optim.LBFGS)

    def configure(self, work: Work, tensors: Tensors) -> None:
        super().configure(work, tensors)
        members = [(id(tensor), tensor.dtype) for tensor in tensors.values()]
        if members == self._members:
            self._stepped = dict(zip(tensors, self._stepped.values(), strict=True))
            return
        if self.needs_closure:  # its one history spans all of its values
            warnings.warn("LBFGS cannot follow a change of policy, so it restarts.", stacklevel=2)
        stepped = {
            key: torch.nn.Parameter(tensor.detach().float()) if is_narrow(tensor) else tensor
            for key, tensor in tensors.items()
        }
        optimizer = self._make(list(stepped.values()))
        require_made(optimizer, torch.optim.Optimizer, "torch.optim.Optimizer")
        self.optimizer, self._members, self._stepped = optimizer, members, stepped
        self._held = list(tensors.values())  # so that no other tensor takes one of their ids

    def apply(self, tensors: Tensors, grads: Tensors, rates: Sequence[float]) -> None:
        self._step(tensors, grads)

    def search(self, tensors: Tensors, evaluate: Callable[[], tuple[Any, Tensors]]) -> Any:
        """A step of an optimizer that evaluates the loss and its gradients several times."""

        def closure() -> Any:
            with torch.no_grad():
                self._push(tensors)
                loss, grads = evaluate()
            for key, tensor in self._stepped.items():
                tensor.grad = grads.get(key)
            return loss

        return self._step(tensors, {}, closure)

    def _step(self, tensors: Tensors, grads: Tensors, *closure: Any) -> Any:
        self._settle(tensors)
        for key, tensor in self._stepped.items():
            tensor.grad, state = grads.get(key), self.states.get(key, {})
            if key in self._narrow:
                tensor.copy_(master_of(tensors[key], state))
                del state[MASTER]  # optimizers take an empty state for a first step
            if state:
                self.optimizer.state[tensor] = state
        loss = self.optimizer.step(*closure)
        self._push(tensors)
        for key, tensor in self._stepped.items():
            tensor.grad, state = None, self.optimizer.state.get(tensor, {})
            self.states[key] = state | {MASTER: tensor.detach()} if key in self._narrow else state
        return loss

    def _step_device(self, key: str, like: Any) -> Any:
        """As `Optimizer.load_state_dict` has it."""
        groups = (g for g in self.optimizer.param_groups if g.get("fused") or g.get("capturable"))
        on_device = any(self._stepped[key] is tensor for g in groups for tensor in g["params"])
        return like.device if on_device else "cpu"

    def _push(self, tensors: Tensors) -> None:
        for key in self._narrow:
            tensors[key].copy_(self._stepped[key])
