"""Frozen buffers, which a layer's own code may write to while it runs."""

import threading
from typing import Any

from torch import nn

from unifreeze_torch._internals import own_buffers, unsaved_buffers

_HELD = "_unifreeze_held"
_changes = 0  # counts calls of `hold` that changed something


def hold(module: nn.Module, name: str, held: bool) -> None:
    global _changes
    names = vars(module).get(_HELD, frozenset())
    if held != (name in names):
        vars(module)[_HELD] = names ^ {name}
        _changes += 1


class Copies(threading.local):
    """Within the `with`, a model holds copies of its frozen buffers, which are then dropped.

    Writing old values back instead would change what the backward pass has saved.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root, self._seen, self._depth = root, -1, 0

    def holds_any(self) -> bool:
        with self:
            return bool(self._held)

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        if self._seen != _changes:
            self._owners = [module for module in self._root.modules() if vars(module).get(_HELD)]
            self._seen = _changes
        self._held = [
            (own_buffers(module), name, tensor)
            for module in self._owners
            for name in vars(module)[_HELD] - unsaved_buffers(module)
            if name in own_buffers(module) and _has_data(tensor := own_buffers(module)[name])
        ]
        tensors = {id(tensor): tensor for _, _, tensor in self._held}
        copies = {key: tensor.clone() for key, tensor in tensors.items()}
        for buffers, name, tensor in self._held:
            buffers[name] = copies[id(tensor)]

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            for buffers, name, tensor in self._held:
                buffers[name] = tensor
            self._held = []


def _has_data(tensor: Any) -> bool:
    return tensor is not None and not nn.parameter.is_lazy(tensor)
