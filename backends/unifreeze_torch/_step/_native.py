"""How the user's own torch optimizer makes a trainer's updates."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unifreeze import EngineError
from unifreeze._errors import warn
from unifreeze.backend import Work
from unifreeze.backend._refusals import require_factory, require_made
from unifreeze.backend._stepping import MASTER, living_on
from unifreeze_torch._arrays import copy_of, to_tensor
from unifreeze_torch._step._masters import master_of
from unifreeze_torch._step._rows import SideTable
from unifreeze_torch._step._update import Tensors, Update
from unifreeze_torch._widened import is_half

Group = dict[str, Any]  # one of `param_groups`
Arrays = dict[str, NDArray[np.generic]]

_GROUP = "group."  # begins the saved name of a count
# A saved name ends in one of these where it stands for something other than a tensor.
_NUMBER, _LIST = "=", "[]"


class NativeUpdate(Update):
    """The user's function from parameters to a torch optimizer.

    Some optimizers count their steps in `param_groups`, as schedule-free ones and Prodigy do.
    Such counts belong to each unit's state, and units whose counts differ get groups of their own.
    """

    def __init__(self, make: Callable[[list[Tensor]], object]) -> None:
        require_factory(make, "torch.optim.RMSprop(params, lr=1e-3)")
        super().__init__()
        self._make = make
        self._members: list[tuple[int, torch.dtype]] = []
        self._stepped: dict[str, Tensor] = {}  # what the optimizer holds: values, or master copies
        self._counts: dict[str, Group] = {}  # by key, what steps have written to the unit's group
        self._counted: set[str] = set()  # the names of those
        self.optimizer: Any = None
        self.needs_closure = False

    def configure(self, work: Work, tensors: Tensors) -> None:
        super().configure(work, tensors)
        self._counts = living_on(self._counts, work)
        before, now = self._stepped.keys(), tensors.keys()
        # The one history of LBFGS spans all of its values.
        if isinstance(self.optimizer, torch.optim.LBFGS) and before & now and before != now:
            warn("LBFGS cannot follow a change of policy, so it restarts.")
            self.states = {}
        members = [(id(tensor), tensor.dtype) for tensor in tensors.values()]
        if members == self._members:
            self._stepped = dict(zip(tensors, self._stepped.values(), strict=True))
            return
        stepped = {
            key: torch.nn.Parameter(tensor.detach().float()) if is_half(tensor) else tensor
            for key, tensor in tensors.items()
        }
        self._take(self._make(list(stepped.values())))
        self._members = members
        self._stepped = stepped
        self._held = list(tensors.values())  # so that no other tensor takes one of their ids

    def _take(self, optimizer: Any) -> None:
        # A wrapper, such as `ScheduleFreeWrapper`, need not derive from torch's class.
        if not all(hasattr(optimizer, name) for name in ("step", "state", "param_groups")):
            require_made(optimizer, torch.optim.Optimizer, "torch.optim.Optimizer")
        self.optimizer = optimizer
        self._made = [(group, dict(group)) for group in optimizer.param_groups]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self._has_modes = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
        self._is_stock = type(optimizer).__module__.startswith("torch.optim.")
        if self._has_modes:
            optimizer.eval()

    def training(
        self, tensors: Tensors, sides: Mapping[str, SideTable]
    ) -> AbstractContextManager[None]:
        return self._in_train_mode(tensors, sides) if self._has_modes else nullcontext()

    @contextmanager
    def _in_train_mode(self, tensors: Tensors, sides: Mapping[str, SideTable]) -> Iterator[None]:
        """Puts a schedule-free optimizer in its training mode for one step.

        It takes gradients at other values than those that it gives. The model holds the former
        only within a step, so whatever evaluates, saves or freezes it gets the latter.
        """

        def switch(mode: Callable[[], object]) -> None:
            with self._lending(tensors):
                mode()
            for side in sides.values():
                side.push()

        switch(self.optimizer.train)
        try:
            yield
        finally:
            switch(self.optimizer.eval)

    def apply(self, tensors: Tensors, grads: Tensors, rates: Sequence[float]) -> None:
        with self._lending(tensors):
            self._give(grads)
            self._step()

    def search(self, tensors: Tensors, evaluate: Callable[[], tuple[Tensor, Tensors]]) -> Tensor:
        """A step of an optimizer that asks for the loss and its gradients itself."""
        losses = []

        def closure() -> Tensor:
            with torch.no_grad():
                self._push(tensors)
                loss, grads = evaluate()
            self._give(grads)
            losses.append(loss)
            return loss

        with self._lending(tensors):
            self._step(closure)
        return losses[0]

    def read(self, key: str) -> Arrays:
        counts = {_GROUP + name: count for name, count in self._counts.get(key, {}).items()}
        return _flatten(self.states.get(key, {}) | counts)

    def write(self, key: str, state: Mapping[str, NDArray[np.generic]]) -> None:
        parts = _unflatten(state)
        counts = [name for name in parts if name.startswith(_GROUP)]
        self._counts[key] = {name.removeprefix(_GROUP): parts.pop(name) for name in counts}
        self._counted.update(self._counts[key])
        self.states[key] = parts
        self._settled = False

    @contextmanager
    def _lending(self, tensors: Tensors) -> Iterator[None]:
        """Gives the optimizer the present values and their state, and takes both back."""
        if not self._settled:
            self._regroup()
            self._settle(tensors)
        for key, tensor in self._stepped.items():
            state = self.states.get(key, {})
            if key in self._half:
                tensor.copy_(master_of(tensors[key], state))
                del state[MASTER]  # optimizers take an empty state for a first step
            self.optimizer.state[tensor] = state
        try:
            yield
        finally:
            self._push(tensors)
            for key, tensor in self._stepped.items():
                tensor.grad = None
                state = self.optimizer.state.get(tensor, {})
                self.states[key] = state | {MASTER: tensor.detach()} if key in self._half else state

    def _give(self, grads: Tensors) -> None:
        for key, tensor in self._stepped.items():
            grad = grads.get(key)
            # Other libraries compute in the gradient's memory, which `grad_norms` reads later.
            tensor.grad = grad if grad is None or self._is_stock else grad.clone()

    def _step(self, *closure: Callable[[], Tensor]) -> None:
        groups = self.optimizer.param_groups
        before = [dict(group) for group in groups]
        self.optimizer.step(*closure)
        for group, old in zip(groups, before, strict=False):
            self._counted.update(name for name in group if group[name] is not old.get(name))
        self._counted.discard("params")
        if self._counted:
            keys = self._keys()
            for group in groups:
                counts = {name: group[name] for name in self._counted if name in group}
                self._counts |= {keys[id(t)]: counts for t in group["params"] if id(t) in keys}

    def _regroup(self) -> None:
        """Gives each unit a group that has its counts. Without counts, the groups stay as made."""
        if not self._counted:
            return
        keys = self._keys()
        groups = []
        for group, made in self._made:
            options = {name: x for name, x in group.items() if name not in self._counted}
            options |= {name: x for name, x in made.items() if name in self._counted}
            cohorts: dict[str, Group] = {}
            # Those that have counts come first, since some optimizers read the first group only.
            members = [(self._counts.get(keys.get(id(t), ""), {}), t) for t in made["params"]]
            for counts, tensor in sorted(members, key=lambda member: not member[0]):
                cohort: Group = options | counts | {"params": []}
                cohorts.setdefault(repr(sorted(counts.items())), cohort)["params"].append(tensor)
            first, *others = cohorts.values() or [options]
            group.clear()  # it stays the same object, which the user's scheduler may hold
            group.update(first)
            groups += [group, *others]
        self.optimizer.param_groups[:] = groups

    def _keys(self) -> dict[int, str]:
        return {id(tensor): key for key, tensor in self._stepped.items()}

    def _step_device(self, key: str, like: Tensor) -> torch.device | str:
        """Where the count of steps lies, by the rule of `Optimizer.load_state_dict`."""
        groups = (g for g in self.optimizer.param_groups if g.get("fused") or g.get("capturable"))
        on_device = any(self._stepped[key] is tensor for g in groups for tensor in g["params"])
        return like.device if on_device else "cpu"

    def _push(self, tensors: Tensors) -> None:
        for key in self._half:
            tensors[key].copy_(self._stepped[key])


def _flatten(state: Mapping[str, object]) -> Arrays:
    """An optimizer's state as flat arrays, which a saved run can hold."""
    arrays: Arrays = {}
    for name, part in state.items():
        if isinstance(part, Tensor):
            arrays[name] = copy_of(part)
        elif isinstance(part, int | float | np.number):
            arrays[name + _NUMBER] = np.array(part)
        elif isinstance(part, list | tuple):
            arrays[name + _LIST] = np.array(len(part))
            arrays |= _flatten({f"{name}[{at}]": each for at, each in enumerate(part)})
        elif part is not None:
            raise EngineError(
                f'The optimizer keeps a {type(part).__name__} as "{name}", which a saved run '
                "cannot hold. Save the model alone with block.save, or use another optimizer."
            )
    return arrays


def _unflatten(arrays: Mapping[str, NDArray[np.generic]]) -> dict[str, Any]:
    names = (name.removesuffix(_NUMBER).partition("[")[0] for name in arrays)
    return {name: _part(arrays, name) for name in dict.fromkeys(names)}


def _part(arrays: Mapping[str, NDArray[np.generic]], name: str) -> object:
    if name in arrays:
        return to_tensor(arrays[name]).clone()
    if name + _NUMBER in arrays:
        return arrays[name + _NUMBER].item()
    if name + _LIST in arrays:
        length = min(int(arrays[name + _LIST].item()), 2**16)  # a damaged file must not fill memory
        return [_part(arrays, f"{name}[{at}]") for at in range(length)]
    return None
