"""Master copies: a 16-bit value trains in float32, or small updates would be rounded away."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from unifreeze.backend._stepping import MASTER
from unifreeze_torch._widened import is_half

T = TypeVar("T")


def master_of(tensor: Tensor, state: dict[str, Tensor]) -> Tensor:
    """The copy in a value's optimizer state, with all that other code has written since."""
    value = tensor.detach()
    if MASTER not in state:
        state[MASTER] = value.float()
    else:
        master = state[MASTER].data
        torch.where(master.to(value.dtype) == value, master, value, out=master)
    return state[MASTER]


class Masters:
    """Hooks with which any torch optimizer steps on master copies.

    Between steps it holds the model's own tensors, so `zero_grad` and clipping find them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._swapped: list[tuple[list[Tensor], int, Tensor]] = []
        self._loading: dict[str, Any] = {}
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        """Swaps each 16-bit value that has a gradient for its master copy."""
        self._after(optimizer)  # in case the last step has failed
        groups = [group["params"] for group in optimizer.param_groups]
        halves = [(g, at, t) for g in groups for at, t in enumerate(g) if is_half(t)]
        if not halves:
            return None
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if closure is not None:
            with torch.enable_grad():  # it makes the gradients, as Lightning's does
                loss = closure()
            args, kwargs = args[:1], {"closure": lambda: loss}
        for group, at, tensor in halves:
            if tensor.grad is not None:
                state = optimizer.state.pop(tensor, {})
                _widen(state)
                group[at] = master = master_of(tensor, state)
                del state[MASTER]  # optimizers take an empty state for a first step
                master.grad = tensor.grad.float()
                optimizer.state[master] = state
                self._swapped.append((group, at, tensor))
        return args, kwargs

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        """Swaps them back, and rounds each master copy into its value."""
        for group, at, tensor in self._swapped:
            master = group[at]
            master.grad = None
            group[at] = tensor
            optimizer.state[tensor] = optimizer.state.pop(master)
            optimizer.state[tensor][MASTER] = master
            with torch.no_grad():
                tensor.copy_(master)
        self._swapped = []

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        self._loading = saved

    def _after_load(self, optimizer: Optimizer) -> None:
        """Restores the state that `load_state_dict` has rounded to the type of its value."""
        saved, self._loading = self._loading, {}
        keys: list[int] = _members(saved["param_groups"])
        for key, tensor in zip(keys, _members(optimizer.param_groups), strict=True):
            if not is_half(tensor):
                continue
            for name, part in saved["state"].get(key, {}).items():
                if getattr(part, "shape", None) == tensor.shape and name != "step":
                    optimizer.state[tensor][name] = part.to(tensor.device, copy=True)


def _members(groups: Iterable[Mapping[str, Iterable[T]]]) -> list[T]:
    return [member for group in groups for member in group["params"]]


def _widen(state: dict[str, Tensor]) -> None:
    """Casts moments to float32 that are from before the value had a master copy."""
    state |= {n: p.float() for n, p in state.items() if torch.is_tensor(p) and is_half(p)}
