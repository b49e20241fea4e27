"""Master copies: a 16-bit value trains in float32, or small updates would be rounded away."""

from collections.abc import Iterable
from typing import Any

import torch

from unifreeze.backend._stepping import MASTER
from unifreeze_torch._widened import is_half


def master_of(tensor: Any, state: dict[str, Any]) -> Any:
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

    def __init__(self, optimizer: Any) -> None:
        self._swapped: list[tuple[list[Any], int, Any]] = []
        self._loading: Any = None
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._after(optimizer)  # in case the last step has failed
        groups = [group["params"] for group in optimizer.param_groups]
        narrow = [(g, at, t) for g in groups for at, t in enumerate(g) if is_half(t)]
        if not narrow:
            return None
        if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is not None:
            with torch.enable_grad():  # it makes the gradients, as Lightning's does
                loss = closure()
            args, kwargs = args[:1], {"closure": lambda: loss}
        for group, at, tensor in narrow:
            if tensor.grad is not None:
                state = optimizer.state.pop(tensor, {})
                _widen(state)
                group[at] = master = master_of(tensor, state)
                del state[MASTER]  # optimizers take an empty state for a first step
                master.grad, optimizer.state[master] = tensor.grad.float(), state
                self._swapped.append((group, at, tensor))
        return args, kwargs

    def _after(self, optimizer: Any, *_: Any) -> None:
        for group, at, tensor in self._swapped:
            master, group[at] = group[at], tensor
            master.grad, optimizer.state[tensor] = None, optimizer.state.pop(master)
            optimizer.state[tensor][MASTER] = master
            with torch.no_grad():
                tensor.copy_(master)
        self._swapped = []

    def _before_load(self, optimizer: Any, saved: Any) -> None:
        self._loading = saved

    def _after_load(self, optimizer: Any) -> None:
        """`load_state_dict` has rounded all state to the type of its value."""
        saved, self._loading = self._loading, None
        for key, tensor in zip(
            _members(saved["param_groups"]), _members(optimizer.param_groups), strict=True
        ):
            for name, part in saved["state"].get(key, {}).items() if is_half(tensor) else ():
                if getattr(part, "shape", None) == tensor.shape and name != "step":
                    optimizer.state[tensor][name] = part.to(tensor.device, copy=True)


def _members(groups: Iterable[Any]) -> list[Any]:
    return [member for group in groups for member in group["params"]]


def _widen(state: dict[str, Any]) -> None:
    """Moments from before the value had a master copy."""
    state |= {n: p.float() for n, p in state.items() if torch.is_tensor(p) and is_half(p)}
