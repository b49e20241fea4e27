"""Pinned statistics: a layer that stays in eval mode whatever the model's mode is."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

import torch
from torch import nn

_training = attrgetter("training")
_WANTED = "_unifreeze_mode"  # the mode to return to when the pin is taken out


def is_spectral(module: nn.Module, name: str) -> bool:
    """Whether a buffer is one of the vectors that spectral norm updates in training mode."""
    if type(module).__name__ == "_SpectralNorm":
        return True
    hooks = module._forward_pre_hooks.values()
    return any(type(h).__name__ == "SpectralNorm" and name[:-2] == h.name for h in hooks)


def is_pinned(module: nn.Module) -> bool:
    return _WANTED in vars(module)


def only_held(module: nn.Module) -> bool:
    """Whether a module's one pre-hook is its pin, and that has nothing to do."""
    hooks = module._forward_pre_hooks
    return len(hooks) == 1 and not module.training and _hold in hooks.values()


def pin(module: nn.Module, pinned: bool) -> None:
    if pinned == is_pinned(module):
        return
    attributes = vars(module)
    if pinned:
        # A partial and a top-level hook, unlike closures, survive deepcopy and pickle.
        attributes.update({_WANTED: module.training, "train": partial(_train, module)})
        module.training = False
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(_hold, prepend=True)
        return
    del attributes["train"]
    module.training = attributes.pop(_WANTED)
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _hold]:
        del module._forward_pre_hooks[key]


def _train(module: nn.Module, mode: bool = True) -> nn.Module:
    type(module).train(module, mode)
    vars(module)[_WANTED], module.training = mode, False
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
        self._modules = list(root.modules())
        with in_mode(root, True):
            self._wanted = [module.training for module in self._modules]
        self._flipped: list[nn.Module] = []

    def __enter__(self) -> None:
        self._flipped = []
        if list(map(_training, self._modules)) != self._wanted:
            pairs = zip(self._modules, self._wanted, strict=True)
            self._flipped = [module for module, wanted in pairs if module.training != wanted]
            self.__exit__()

    def __exit__(self, *error: object) -> None:
        for module in self._flipped:
            module.training = not module.training
