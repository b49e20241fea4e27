"""Pinned statistics: a layer that stays in eval mode whatever the model's mode is."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from unifreeze_torch._internals import (
    NormBase,
    is_spectral_norm,
    own_buffer,
    own_buffers,
    pre_hooks,
    remove_hooks,
)

_training = attrgetter("training")
_WANTED = "_unifreeze_mode"  # the mode to return to when the pin is taken out
_FIXED = "_unifreeze_fixed_rows"  # a mask over the channels of a norm that is pinned in part
_LISTED = "_unifreeze_listed"
_MOVING = "running_mean", "running_var"


class _Listed:
    """Lies on a module whose statistics are frozen, so that copies of it are listed too."""

    everyone: ClassVar[WeakSet["_Listed"]] = WeakSet()
    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module})

    def __setstate__(self, state: dict[str, nn.Module]) -> None:
        vars(self).update(state)
        self.everyone.add(self)


def holder_of(name: str, statistic: Tensor) -> nn.Module | None:
    """The module in which a tensor is a frozen statistic, if there is one."""
    modules = (listed.module for listed in list(_Listed.everyone))
    whole = (module for module in modules if vars(module))  # one may be half unpickled
    return next((module for module in whole if own_buffer(module, name) is statistic), None)


def is_spectral(module: nn.Module, name: str) -> bool:
    """Whether a buffer is one of the vectors that spectral norm updates in training mode."""
    if is_spectral_norm(module):
        return True
    hooks = pre_hooks(module).values()
    return any(type(h).__name__ == "SpectralNorm" and name[:-2] == h.name for h in hooks)


def is_pinned(module: nn.Module) -> bool:
    return _WANTED in vars(module)


def only_held(module: nn.Module) -> bool:
    """Whether a module's one pre-hook is its pin, and that has nothing to do."""
    hooks = pre_hooks(module)
    return len(hooks) == 1 and not module.training and _hold in hooks.values()


def can_split(module: nn.Module) -> bool:
    """Whether it is a norm whose channels can be pinned one by one."""
    plain = _FIXED in vars(module) or "forward" not in vars(module)
    return isinstance(module, NormBase) and plain


def fixed_rows(module: nn.Module) -> Tensor | None:
    """The mask of the pinned channels, if a norm is pinned in part."""
    return vars(module).get(_FIXED)


def keep_mode(old: nn.Module, new: nn.Module) -> None:
    """Hands on the mode that a pin hides, which code that rebuilds a layer does not copy."""
    if is_pinned(old) and is_pinned(new):
        vars(new)[_WANTED] = vars(old)[_WANTED]


def pin(module: nn.Module, pinned: bool, free_rows: tuple[int, ...] | None = None) -> None:
    """Pins a layer's statistics or lets them move. With `free_rows`, only those channels move."""
    attributes = vars(module)
    if attributes.pop(_FIXED, None) is not None:
        del attributes["forward"]
    if free_rows is not None:
        fixed = torch.ones(len(own_buffers(module)["running_mean"]), dtype=torch.bool)
        fixed[list(free_rows)] = False
        attributes.update({_FIXED: fixed, "forward": partial(_split_forward, module)})
    attributes.pop("reset_running_stats", None)
    attributes.pop(_LISTED, None)
    if isinstance(module, NormBase) and (pinned or free_rows):
        attributes["reset_running_stats"] = partial(_reset_free_rows, module)
        attributes[_LISTED] = _Listed(module)
    if pinned == is_pinned(module):
        return
    if pinned:
        # A partial and a top-level hook, unlike closures, survive deepcopy and pickle.
        attributes.update({_WANTED: module.training, "train": partial(_train, module)})
        module.training = False
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(_hold, prepend=True)
        return
    del attributes["train"]
    module.training = attributes.pop(_WANTED)
    remove_hooks(module, lambda hook: hook is _hold)


@contextmanager
def _only_free_rows(module: nn.Module) -> Iterator[Tensor]:
    """Keeps only what the body writes to a norm's free channels. Gives the mask of the others."""
    held = {name: own_buffers(module)[name] for name in _MOVING}
    fixed = vars(module)[_FIXED].to(held["running_mean"].device)
    own_buffers(module).update({name: tensor.clone() for name, tensor in held.items()})
    try:
        yield fixed
        for name, tensor in held.items():
            tensor.data.copy_(torch.where(fixed, tensor, own_buffers(module)[name]))
    finally:
        own_buffers(module).update(held)


def _reset_free_rows(module: nn.BatchNorm1d) -> None:
    """Stands in for `reset_running_stats`, which `update_bn` and `reset_parameters` call."""
    is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    if is_lazy:  # it is being given its first statistics
        type(module).reset_running_stats(module)
    elif not is_pinned(module):
        with _only_free_rows(module):
            type(module).reset_running_stats(module)


def _split_forward(module: nn.Module, input: Tensor) -> Tensor:
    """Each channel is normalised as a pinned norm would, or as a live one would."""
    run = partial(type(module).forward, module, input)
    if not module.training:
        return run()
    with _only_free_rows(module) as fixed:
        live = run()
    module.training = False
    try:
        return torch.where(fixed.view(-1, *[1] * (live.ndim - 2)), run(), live)
    finally:
        module.training = True


def _train(module: nn.Module, mode: bool = True) -> nn.Module:
    type(module).train(module, mode)
    vars(module)[_WANTED] = mode
    module.training = False
    return module


def _hold(module, inputs: tuple[torch.Tensor]) -> None:  # type: ignore[no-untyped-def]
    # Lightning sets `training` directly. TorchScript compiles this hook only with this signature.
    if module.training:
        module.training = False


@contextmanager
def in_mode(root: nn.Module, training: bool) -> Iterator[None]:
    """Sets a mode by the model's own `train`, and afterwards gives each layer its own back."""
    before = [(m, m.training, vars(m).get(_WANTED)) for m in root.modules()]
    root.train(training)
    try:
        yield
    finally:
        for module, mode, wanted in before:
            module.training = mode
            if wanted is not None:
                vars(module)[_WANTED] = wanted


class Modes:
    """`in_mode` for training steps, at almost no cost where the model is in that mode already."""

    def __init__(self, root: nn.Module) -> None:
        self._layers = list(root.modules())
        with in_mode(root, True):
            self._wanted = [module.training for module in self._layers]
        self._flipped: list[nn.Module] = []

    def __enter__(self) -> None:
        self._flipped = []
        if list(map(_training, self._layers)) != self._wanted:
            pairs = zip(self._layers, self._wanted, strict=True)
            self._flipped = [module for module, wanted in pairs if module.training != wanted]
            self.__exit__()  # flipping is its own inverse

    def __exit__(self, *error: object) -> None:
        for module in self._flipped:
            module.training = not module.training
