"""torch's linear layers, convolutions and embeddings, as LoRA needs them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import unifreeze as uf
from unifreeze.backend import Layer, LinearForm, LowRank
from unifreeze.backend._build import form_like
from unifreeze.backend._low_rank import SwitchedOff, switched_off_error, update_of
from unifreeze_torch._arrays import inner_tensors
from unifreeze_torch._build._group import Group
from unifreeze_torch._build._pretrained import keep_adapters_in_saves
from unifreeze_torch._build._updated_weight import require_replaceable, stands_for, updated_weight
from unifreeze_torch._internals import (
    AdjustsState,
    backward_task,
    own_modules,
    own_parameters,
    padding_of,
)
from unifreeze_torch._view._kinds import is_conv1d


def linear_form(layer: Layer) -> LinearForm | None:
    module = layer.inner
    weight = own_parameters(module).get("weight")
    if weight is None or not weight.is_floating_point():
        return None
    if type(module).forward is nn.Embedding.forward and module.max_norm is None:
        return form_like(uf.nn.Embedding(len(weight), weight.shape[1], module.padding_idx))
    if type(module).forward is nn.Conv2d.forward:
        return _convolution_form(module)
    if weight.ndim != 2:
        return None
    rows, columns = weight.shape
    if is_conv1d(module):
        return LinearForm("weight", rows, columns, transposed=True)
    return LinearForm("weight", columns, rows) if isinstance(module, nn.Linear) else None


def _convolution_form(module: nn.Conv2d) -> LinearForm | None:
    left, right, top, bottom = padding_of(module)
    if (left, top) != (right, bottom) or (module.padding_mode != "zeros" and (left or top)):
        return None
    sizes: tuple[Any, ...] = (
        module.kernel_size,
        module.stride,
        (top, left),
        module.dilation,
        module.groups,
    )
    return form_like(uf.nn.Conv2d(module.in_channels, module.out_channels, *sizes))


class LowRankGroup(AdjustsState, Group):
    """A layer with LoRA. It shows its base layer's attributes, since stock models read those."""

    _wiring: LowRank

    def __setstate__(self, state: dict[str, object]) -> None:
        set_state: Callable[[dict[str, object]], None] = super().__setstate__
        set_state(state)
        keep_adapters_in_saves(LowRankGroup)

    def updated(self, weight: Tensor, transposed: bool = False) -> Tensor:
        """A weight with this adapter's update, summed in the adapter's type."""
        if not self._wiring.scale:
            return weight
        down, up = self.lora_A.weight, self.lora_B.weight
        update = update_of(down, up, self._wiring.scale, isinstance(self.lora_A, nn.Embedding))
        return (weight + (update.T if transposed else update)).to(weight.dtype)

    def adjust_state(self, state: dict[str, Tensor], prefix: str, errors: list[str]) -> None:
        if f"{prefix}base_layer.weight" in state:  # save_pretrained has added the merged layer
            state.pop(f"{prefix}weight", None)
            state.pop(f"{prefix}bias", None)
        own = self._wiring.scale
        scale = float(state.pop(f"{prefix}lora_scale", own))
        if not math.isclose(scale, own, rel_tol=1e-6):
            errors.append(
                f"{prefix[:-1]} was saved with alpha / rank = {scale:g}, and has {own:g}."
            )

    def __getattr__(self, name: str) -> Any:
        modules = {} if name.startswith(("_", "lora_")) else own_modules(self)
        if name in modules or "base_layer" not in modules:
            return super().__getattr__(name)
        base = modules["base_layer"]
        if name == "weight":
            return updated_weight(base.weight, partial(self.updated, transposed=is_conv1d(base)))
        if name == "reset_parameters":
            return partial(self._reset, base.reset_parameters)
        return getattr(base, name)

    def _reset(self, reset_base: Callable[[], None]) -> None:
        """Draws a weight anew, which then reads as it was drawn, without the update on top."""
        reset_base()
        with torch.no_grad():
            self.weight.copy_(self.base_layer.weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_the_bases(name):
            super().__setattr__(name, value)
            return
        base = self.base_layer
        if stands_for(value, getattr(base, name, None)):
            return
        if name == "weight":
            with_update = partial(self.updated, transposed=is_conv1d(base))
            require_replaceable(base.weight, value, with_update)
        setattr(base, name, value)

    def _is_the_bases(self, name: str) -> bool:
        if name.startswith("_") or name in vars(self) or hasattr(Group, name):
            return False
        return name in ("weight", "bias") or name in vars(self.base_layer)

    def forward(self, *inputs: object, **named: object) -> object:
        if isinstance(self._wiring, SwitchedOff) and _in_backward_pass():
            raise switched_off_error("compute a checkpointed segment again")
        return super().forward(*inputs, **named)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        if isinstance(self._wiring, SwitchedOff):
            raise switched_off_error("be saved")
        return super().state_dict(*args, **options)


def _in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and backward_task() >= 0


def is_packed(module: nn.Module) -> bool:
    """Whether a layer's weight is quantised.

    torch's own such layers hold no tensor. Those of other libraries wrap whole numbers in one.
    """
    home = type(module).__module__
    if home.startswith("torch.ao.nn.") and ".quantized." in home and ".reference." not in home:
        return hasattr(module, "set_weight_bias") or hasattr(module, "set_weight")
    return any(map(_wraps_whole_numbers, module.parameters(recurse=False)))


def _wraps_whole_numbers(tensor: Tensor) -> bool:
    parts = inner_tensors(tensor)
    return any(not part.is_floating_point() or _wraps_whole_numbers(part) for part in parts)
