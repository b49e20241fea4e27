"""The weight that an adapted layer shows: a sum of base and update, whose writes reach the base.

The update comes with it because `MultiheadAttention` and others multiply by a weight, and call no
layer.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unifreeze import EngineError
from unifreeze.backend import leaves_in, map_leaves
from unifreeze_torch._arrays import is_ordinary

_OPERATORS = "add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_HOOKS = "register_hook", "register_post_accumulate_grad_hook"


def updated_weight(base: Tensor, with_update: Callable[[Tensor], Tensor]) -> Tensor:
    """`with_update(base)`, as a tensor whose writes reach the base. Call it from the attribute."""
    total = with_update(base)
    if total is base or torch.compiler.is_compiling():
        return total
    if not is_ordinary(total) or _torch_computes_with_it():
        return total
    return _Sum(base, total, with_update).show(total)


def stands_for(value: object, base: object) -> bool:
    """Whether assigning it changes nothing, as at the end of `layer.weight += 1`."""
    if not isinstance(value, UpdatedWeight):
        return False
    return value.source.base is base and value.plain is value.source.total


@torch.no_grad()
def require_replaceable(
    base: Tensor, value: object, with_update: Callable[[Tensor], Tensor]
) -> None:
    """Refuses a Parameter for the base's place, if the layer would then add its update to it.

    One with the base's own numbers may come, as when transformers ties its weights again.
    """
    if not isinstance(value, nn.Parameter) or value.is_meta or not is_ordinary(base):
        return
    if not (torch.equal(value.to(base), base) or torch.equal(with_update(base), base)):
        raise EngineError(
            "The weight of a layer with LoRA is its base's plus the update, so another Parameter "
            "cannot take its place. To set its numbers, write layer.weight.data = tensor. To "
            "replace only the base's, assign to layer.base_layer.weight."
        )


def _torch_computes_with_it() -> bool:
    """Whether a layer of torch's reads the weight. Those leave a fused path for any subclass."""
    reader = sys._getframe(3)
    in_torch = reader.f_globals.get("__name__", "").startswith("torch.nn.modules.")
    return in_torch and reader.f_code.co_name == "forward"


@dataclass(frozen=True, eq=False)
class _Sum:
    base: Tensor
    total: Tensor
    with_update: Callable[[Tensor], Tensor]

    def show(self, view: Tensor) -> "UpdatedWeight":
        shown = view.as_subclass(UpdatedWeight)
        shown.source = self
        shown.plain = view
        return shown

    def holds(self, tensor: object) -> bool:
        """Whether it is a view of the sum."""
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            return False
        return tensor.untyped_storage() is self.total.untyped_storage()

    @torch.no_grad()
    def refresh(self) -> Tensor:
        """Brings the sum up to date with any training since it was read, and gives a copy."""
        present = self.with_update(self.base.detach())
        self.total.data.copy_(present)
        return present.clone()

    @torch.no_grad()
    def land(self, before: Tensor) -> None:
        """Gives the base what makes the layer compute with the elements that were written."""
        if self.total.shape != self.base.shape:
            raise _refusal("change its shape")
        wide = torch.promote_types(self.base.dtype, torch.float32)
        wanted = self.total - self.with_update(torch.zeros_like(self.base, dtype=wide))
        self.base.copy_(torch.where(self.total != before, wanted, self.base))


class UpdatedWeight(Tensor):
    """The sum, or a view of it. Anything that is computed from it is an ordinary tensor."""

    source: _Sum
    plain: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = getattr(func, "__name__", "").partition(".")[0]
        kwargs = kwargs or {}
        if name in _HOOKS:
            raise _refusal("take a hook")
        if name == "__dlpack__" and not kwargs.get("copy"):  # no write to that memory is seen
            raise _refusal("be shared through DLPack")
        if name == "__set__" and isinstance(args[0], cls):
            args[0].set_attribute(func.__self__.__name__, args[1])
            return None
        if name == "requires_grad_" and args[0].plain is args[0].source.total:
            func(args[0].source.base, *args[1:], **kwargs)
            return args[0]
        written = {each.source: each.source.refresh() for each in _targets(name, args, kwargs)}
        sources = {each.source for each in leaves_in((args, kwargs)) if isinstance(each, cls)}
        args, kwargs = map_leaves(_plain, (args, kwargs))
        result = func(*args, **kwargs)
        for source, before in written.items():
            source.land(before)
        if isinstance(result, np.ndarray) and not result.flags.owndata:
            result.flags.writeable = False
        if name == "__reduce_ex__":
            return result
        return map_leaves(lambda leaf: _shown(leaf, sources), result)

    def set_attribute(self, name: str, value: Tensor) -> None:
        base = self.source.base
        if name != "data":
            setattr(base if self.plain is self.source.total else self.plain, name, value)
        elif (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise _refusal("change its shape, type or device")
        else:
            self.data.copy_(value.detach())


def _targets(name: str, args: Sequence[object], kwargs: dict[str, object]) -> list[UpdatedWeight]:
    """The sums that a call writes to. `torch.nn.init` passes its tensor by name."""
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    targets = [kwargs.get("out")]
    if in_place or kwargs.get("inplace"):
        targets.append(args[0] if args else list(kwargs.values()))
    return [leaf for leaf in leaves_in(targets) if isinstance(leaf, UpdatedWeight)]


def _plain(leaf: object) -> object:
    return leaf.plain if isinstance(leaf, UpdatedWeight) else leaf


def _shown(leaf: Tensor, sources: set[_Sum]) -> Tensor:
    return next((source.show(leaf) for source in sources if source.holds(leaf)), leaf)


def _refusal(what: str) -> EngineError:
    return EngineError(
        f"The weight of a layer with LoRA is computed at each read, so it cannot {what}. "
        "Do that before uf.recipes.lora or after uf.recipes.merge, or to layer.base_layer.weight."
    )
