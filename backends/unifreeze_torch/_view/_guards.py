"""What keeps frozen values and rows fixed in the user's own loop, where `requires_grad` cannot."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from unifreeze._errors import warn
from unifreeze.backend import Resolved, input_names
from unifreeze.backend._remembered import remembered_check
from unifreeze_torch._arrays import is_dense
from unifreeze_torch._internals import (
    OPTIMIZER_STATE,
    Feature,
    Patch,
    own_parameters,
    pre_hooks,
    refusal,
    sparse_indices,
    sparse_values,
)
from unifreeze_torch._shards import is_sharded, local_rows
from unifreeze_torch._view._gradient_checkpointing import keep_gradients_under_checkpointing

_ROWS = "_unifreeze_rows"
_RENORMED = "_unifreeze_renormed"
_live_guards: weakref.WeakSet[RowGuard] = weakref.WeakSet()
_LARGE_COPY = 2**28  # bytes
_SCHEDULE_FREE_WRAPPERS = "ScheduleFreeWrapper", "ScheduleFreeWrapperReference"
wrapped_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()

Undo = Callable[[], None]
Args = tuple[object, ...]
Kwargs = dict[str, object]
Result = TypeVar("Result")
Hook = Callable[[Optimizer, Args, Kwargs], Result]
# For each optimizer, a list for each step that is under way. A subclass's step calls its base's.
_undos: weakref.WeakKeyDictionary[Optimizer, list[list[Undo]]] = weakref.WeakKeyDictionary()


def guard(module: nn.Module, name: str, state: Resolved) -> None:
    """Sets up, or takes down, the guards that one value of a module needs."""
    guards = vars(module).get(_ROWS, {})
    if name in guards:
        guards.pop(name).disarm()
    tensor = own_parameters(module)[name]
    for stale in [key for key, rows in guards.items() if rows.tensor is tensor]:
        guards.pop(stale).disarm()  # under the name that it had before a reparametrisation
    if state.rows is not None:
        _require_step_hooks()
        vars(module).setdefault(_ROWS, guards)[name] = RowGuard(module, name, state)
    if state != Resolved(True):
        install()
        hooked = _save_renormed in pre_hooks(module).values()
        if getattr(module, "max_norm", None) is not None and name == "weight" and not hooked:
            module.register_forward_pre_hook(_save_renormed)
            module.register_forward_hook(_restore_renormed)


def unguard(module: nn.Module) -> None:
    """Optimizers may move all of this module's values from now on."""
    wrapped_modules.discard(module)
    for rows in vars(module).pop(_ROWS, {}).values():
        rows.disarm()


class RowGuard:
    """The frozen rows of one value. It lives on the module, and so is copied with it."""

    def __init__(self, module: nn.Module, name: str, state: Resolved) -> None:
        tensor = own_parameters(module)[name]
        frozen = torch.ones(tensor.shape[state.axis], dtype=torch.bool)
        frozen[list(state.rows or ())] = False
        self.__setstate__((module, name, tensor, frozen, state.later_rows, state.axis))

    def __getstate__(self) -> tuple[object, ...]:
        return self._module, self._name, self._armed, self._frozen, self._later_free, self.axis

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._module, self._name, tensor, self._frozen, self._later_free, *axis = state
        self.axis: int = axis[0] if axis else 0  # release 0.1 pickled none
        self._placed_for: tuple[int, torch.device] | None = None
        self._arm(tensor)
        _live_guards.add(self)
        install()

    @property
    def tensor(self) -> Tensor:
        """The guarded tensor. After a reparametrisation, it is the one that the name last had."""
        tensor = own_parameters(self._module).get(self._name)
        if tensor is not None and tensor is not self._armed:
            self._arm(tensor)
        return self._armed

    def frozen(self) -> torch.Tensor:
        """A mask over the rows that the value has now."""
        self._place()
        return self._mask

    def free(self) -> Tensor:
        """The numbers of the other rows."""
        self._place()
        return self._free

    def _place(self) -> None:
        """Fits the mask to the tensor's rows and device. It is kept, since a copy there waits."""
        tensor = self.tensor
        count = tensor.shape[self.axis]
        if self._placed_for == (count, tensor.device):
            return
        added = max(count - len(self._frozen), 0)
        extra = self._frozen.new_full((added,), not self._later_free)
        mask = torch.cat([self._frozen, extra])[:count]
        self._mask = mask.to(tensor.device)
        self._free = (~mask).nonzero()[:, 0].to(tensor.device)
        self._placed_for = count, tensor.device

    def disarm(self) -> None:
        _live_guards.discard(self)
        if self._hook is not None:
            self._hook.remove()

    def _arm(self, tensor: Tensor) -> None:
        self._armed = tensor
        self._hook: RemovableHandle | None = None
        if tensor.requires_grad:
            hook = partial(_zero_frozen_rows, weakref.ref(self))
            self._hook = tensor.register_post_accumulate_grad_hook(hook)


def _zero_frozen_rows(reference: weakref.ref[RowGuard], tensor: Tensor) -> None:
    """Zeroes the frozen rows of a gradient, so that clipping and norms see only the others."""
    if (rows := reference()) is None or tensor.grad is None:
        return
    _guard_wrappers()  # the last chance before the first step of one that was imported late
    if tensor.grad.is_sparse and not rows.axis:
        sparse_values(tensor.grad)[rows.frozen()[sparse_indices(tensor.grad)[0]]] = 0
    else:
        held = sparse_values(tensor.grad) if tensor.grad.is_sparse else tensor.grad
        grad, frozen = local_rows(held, rows.frozen(), rows.axis)
        grad[frozen] = 0


@cache
def install() -> None:
    """Sets up the guards that all models and optimizers of the process share."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    keep_gradients_under_checkpointing()
    Patch(OPTIMIZER_STATE, _noticing).install()
    _guard_wrappers()
    classes = Optimizer.__subclasses__()
    while classes:
        cls = classes.pop()
        _guard_methods(cls)
        classes += cls.__subclasses__()


@cache
def _require_step_hooks() -> None:
    """Raises unless the hooks around an optimizer's step fire, which put frozen rows back."""
    build = f"step hooks on torch {torch.__version__} ({torch.version.git_version})"
    if why := remembered_check(build, _check_step_hooks):
        raise refusal(Feature.GUARDS, f"{why}, so rows cannot be frozen")


def _check_step_hooks() -> str:
    optimizer = torch.optim.SGD([torch.zeros(1, device="cpu")])
    fired = []

    def note(stepping: object, args: object, kwargs: object) -> None:
        if stepping is optimizer:
            fired.append(True)

    with register_optimizer_step_pre_hook(note), register_optimizer_step_post_hook(note):
        optimizer.step()
    return "" if len(fired) == 2 else "the hooks around an optimizer's step did not fire"


def _uncompiled(hook: Hook[Result]) -> Hook[Result]:
    """Keeps a hook from the compiler, which would drop or reorder its writes through `.data`."""

    @wraps(hook)
    def run(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Result:
        plain = torch.compiler.disable(hook) if torch.compiler.is_compiling() else hook
        return plain(optimizer, args, kwargs)

    return run


@_uncompiled
def _before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    for group in optimizer.param_groups:
        if group.get("fused") and not all(map(is_dense, group["params"])):
            group["fused"] = False
            warnings.warn(
                "A value in this optimizer is a view with gaps, and a fused kernel would write "
                "to what lies in them. Its group now runs with fused=False.",
                stacklevel=4,
            )
    _guard_methods(type(optimizer))
    _guard_wrappers()
    undos = _protect(optimizer)
    _undos.setdefault(optimizer, []).append(undos)
    return _with_guarded_closure(optimizer, args, kwargs) if undos else None


@_uncompiled
def _after_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    if under_way := _undos.get(optimizer):
        for undo in reversed(under_way.pop()):
            undo()


def _with_guarded_closure(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A step's arguments, with a closure that undoes the step's harm if it raises.

    torch calls no hook after a step that has failed. `args` begins with the optimizer.
    """

    def guarded(closure: Callable[..., object], /, *inputs: object, **named: object) -> object:
        try:
            return closure(*inputs, **named)
        except BaseException:
            while _undos.get(optimizer):
                _after_step(optimizer, (), {})
            raise

    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": partial(guarded, closure)}
    if (
        len(args) > 1
        and callable(args[1])
        and input_names(type(optimizer).step)[:1] == ("closure",)
    ):
        return (args[0], partial(guarded, args[1]), *args[2:]), kwargs
    return args, kwargs


def _protect(optimizer: Optimizer) -> list[Undo]:
    """Prepares for a call in which an optimizer writes. Gives what then undoes its harm.

    Weight decay and momentum move rows whose gradient is zero. torch's own optimizers pass over a
    value without a gradient, except for LBFGS. Of other optimizers nothing is known.
    """
    home = type(optimizer).__module__
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    at_risk = [tensor for tensor in tensors if not tensor.requires_grad]
    if home.startswith("torch.") and not isinstance(optimizer, torch.optim.LBFGS):
        at_risk = [tensor for tensor in at_risk if tensor.grad is not None]
    undos = _hold_whole(at_risk, optimizer) if at_risk else []
    if _live_guards:
        members = set(map(id, tensors))
        for rows in [rows for rows in _live_guards if id(rows.tensor) in members]:
            on_copy = home.startswith("torch.optim.") and not is_sharded(rows.tensor)
            undos.append(_step_on_copy(rows) if on_copy else _hold_rows(rows))
    return undos


def _hold_whole(tensors: list[Tensor], optimizer: Optimizer) -> list[Undo]:
    """Copies the frozen tensors of wrapped models. Others may be meant to move, as an average."""
    modules = (module for module in wrapped_modules if vars(module))  # one may be half unpickled
    ours = {id(tensor) for module in modules for tensor in own_parameters(module).values()}
    frozen = [t for t in tensors if id(t) in ours and not nn.parameter.is_lazy(t)]
    if sum(tensor.numel() * tensor.element_size() for tensor in frozen) > _LARGE_COPY:
        warn(
            f"{type(optimizer).__name__} may move values that have no gradient, so the frozen "
            "ones that it holds are copied at each step. To save that time and memory, give it "
            "only the trainable ones: [p for p in model.parameters() if p.requires_grad]."
        )
    return [partial(_put_back, tensor, tensor.data.clone()) for tensor in frozen]


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    if not tensor.requires_grad:  # the step's closure may have released it
        tensor.data.copy_(saved)


def _hold_rows(rows: RowGuard) -> Undo:
    """Copies the frozen rows, for an optimizer that may keep a view or give them new memory."""
    tensor = rows.tensor
    mask = rows.frozen()
    part, frozen = local_rows(tensor, mask, rows.axis)
    saved = part[frozen]

    def put_back() -> None:
        part, frozen = local_rows(tensor, mask, rows.axis)
        part[frozen] = saved

    return put_back


def _step_on_copy(rows: RowGuard) -> Undo:
    """Gives one of torch's own optimizers a copy to write to, and keeps only its free rows."""
    tensor, axis = rows.tensor, rows.axis
    free = rows.free()
    own = tensor.data
    tensor.data = own.clone()

    def keep() -> None:
        tensor.data = own.index_copy_(axis, free, tensor.data.index_select(axis, free))

    return keep


def _guard_methods(cls: type, names: tuple[str, ...] = ("train", "eval")) -> None:
    """Guards methods that call no hooks. A schedule-free optimizer moves values in these two."""
    for name in names:
        method = getattr(cls, name, None)
        if inspect.isfunction(method) and not hasattr(method, "holds_frozen"):
            setattr(cls, name, _holding(method))


def _guard_wrappers() -> None:
    """Guards the wrappers of `schedulefree`, which are no `Optimizer`s and so call no hooks."""
    if package := sys.modules.get("schedulefree"):
        for name in _SCHEDULE_FREE_WRAPPERS:
            _guard_methods(getattr(package, name, object), ("step", "train", "eval"))


def _holding(method: Callable[..., object]) -> Callable[..., object]:
    @wraps(method)
    def held(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        # accelerate's wrapper only hands the call on to the optimizer that has the groups.
        hands_on = isinstance(optimizer, Optimizer) and "param_groups" not in vars(optimizer)
        undos = [] if hands_on else _protect(optimizer)
        try:
            return method(optimizer, *args, **kwargs)
        finally:
            for undo in reversed(undos):
                undo()

    vars(held)["holds_frozen"] = True
    return held


def _noticing(set_state: Callable[..., None]) -> Callable[..., None]:
    @wraps(set_state)
    def noticed(optimizer: Optimizer, state: object) -> None:
        _guard_methods(type(optimizer))
        _guard_wrappers()
        set_state(optimizer, state)

    return noticed


@contextmanager
def regrouping(optimizer: Optimizer) -> Iterator[None]:
    """Lets an optimizer's own step hook, which runs after the guards, change its members."""
    _after_step(optimizer, (), {})
    yield
    _before_step(optimizer, (), {})


# An Embedding with max_norm rewrites the rows that it looks up. TorchScript compiles these two
# hooks only with these signatures.
def _save_renormed(module, inputs: tuple[torch.Tensor]) -> None:  # type: ignore[no-untyped-def]
    if not torch.jit.is_scripting():
        _save_rows(module, inputs)


def _restore_renormed(module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:  # type: ignore[no-untyped-def]
    if not torch.jit.is_scripting():
        rows, saved = vars(module).pop(_RENORMED)
        module.weight.data[rows] = saved


def _save_rows(module: nn.Embedding, inputs: tuple[Tensor, ...]) -> None:
    """Copies the frozen rows among those that an embedding is about to look up."""
    table = module.weight
    rows = inputs[0].unique() if inputs else torch.arange(len(table), device=table.device)
    if table.requires_grad:
        rows_guard = vars(module).get(_ROWS, {}).get("weight")
        if rows_guard is None:
            rows = rows[:0]
        elif rows_guard.axis == 0:  # frozen columns cross every row
            rows = rows[rows_guard.frozen()[rows]]
    vars(module)[_RENORMED] = rows, table.data[rows]
