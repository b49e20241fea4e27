"""Frozen buffers, which a layer's own code may write to while it runs."""

import threading
from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from unifreeze import FreezeViolation
from unifreeze.backend._stepping import undone_write
from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._internals import own_buffer, own_buffers, unsaved_buffers

_HELD = "_unifreeze_held"
_LARGE = 2**20  # bytes. Whole numbers beyond that are quantised weights, which no layer writes to.
_changes = 0  # counts calls of `hold` that changed something
_undone: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def hold(module: nn.Module, name: str, held: bool) -> None:
    """Marks a buffer as one that `Copies` protects, or takes the mark away."""
    global _changes
    names = vars(module).get(_HELD, frozenset())
    if held != (name in names):
        vars(module)[_HELD] = names ^ {name}
        _undone.get(module, set()).discard(name)
        _changes += 1


def undone_writes(module: nn.Module) -> Collection[str]:
    """The names of the frozen buffers that a module was seen to write to."""
    return _undone.get(module, ())


@dataclass(frozen=True)
class _Held:
    path: str
    module: nn.Module
    name: str
    tensor: Tensor


class Copies(threading.local):
    """Within the `with`, a model holds copies of its frozen buffers, which are then dropped.

    Writing old values back instead would change what the backward pass has saved.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._seen = -1  # `_changes` when the owners of frozen buffers were last listed
        self._depth = 0
        self._calls = 0

    def holds_any(self) -> bool:
        return bool(self._to_hold())

    def notes(self) -> list[str]:
        """A sentence for each buffer whose write was undone."""
        return [
            undone_write(held.path)
            for held in self._to_hold()
            if held.name in undone_writes(held.module)
        ]

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._held = self._to_hold()
        self._attributes = {held.module: vars(held.module).copy() for held in self._held}
        tensors = {id(held.tensor): held.tensor for held in self._held}
        copies = {key: tensor.clone() for key, tensor in tensors.items()}
        for held in self._held:
            own_buffers(held.module)[held.name] = copies[id(held.tensor)]

    def __exit__(self, failure: object, *details: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._calls += 1
        # A layer may have declared a buffer anew, as one that is not saved.
        kept = [held for held in self._held if held.name not in unsaved_buffers(held.module)]
        written = [own_buffer(held.module, held.name) for held in kept]
        attributes = self._attributes
        self._attributes = {}
        self._held = []
        resized = []
        for held, tensor in zip(kept, written, strict=True):
            own_buffers(held.module)[held.name] = held.tensor
            if tensor is None or tensor.shape != held.tensor.shape:
                resized.append(held)
                vars(held.module).update(attributes[held.module])  # one may note the new length
        if failure is not None:
            return
        if resized:
            raise _resized(resized[0].path)
        for held, tensor in zip(kept, written, strict=True):
            assert tensor is not None
            self._note_write(held, tensor)

    def _to_hold(self) -> list[_Held]:
        if self._seen != _changes:
            modules = self._root.named_modules()
            self._owners = [(path, module) for path, module in modules if vars(module).get(_HELD)]
            self._seen = _changes
        return [
            _Held(f"{path}.{name}".lstrip("."), module, name, tensor)
            for path, module in self._owners
            for name in sorted(vars(module).get(_HELD, frozenset()) - unsaved_buffers(module))
            if (tensor := own_buffer(module, name)) is not None and _is_copied(tensor)
        ]

    def _note_write(self, held: _Held, written: Tensor) -> None:
        # A comparison waits for an accelerator, so there only calls 1, 2, 4, 8, ... make one.
        due = held.tensor.is_cpu or self._calls.bit_count() == 1
        if due and held.name not in undone_writes(held.module) and _differ(held.tensor, written):
            _undone.setdefault(held.module, set()).add(held.name)


def _is_copied(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    whole_numbers = not (tensor.is_floating_point() or tensor.is_complex())
    return not (whole_numbers and tensor.numel() * tensor.element_size() > _LARGE)


def _differ(old: Tensor, new: Tensor) -> bool:
    """Whether their contents differ. A write through `.data` leaves no other trace."""
    if not (is_ordinary(old) and is_ordinary(new)):
        return False
    if (old.dtype, old.device) != (new.dtype, new.device):
        return True
    if torch.equal(old, new):
        return False
    both_nan = old.isnan() & new.isnan()
    return bool(((old != new) & ~both_nan).any())


def _resized(path: str) -> FreezeViolation:
    return FreezeViolation(
        f'The model has changed the shape of "{path}", which is a frozen buffer. That was undone. '
        f'To let it change, call block.unfreeze("{path}"), or have its layer register it with '
        "persistent=False."
    )
