"""torch's linear layers, as LoRA needs them."""

from typing import Any

from torch import nn

from unifreeze.backend import Layer, LinearForm, LowRank
from unifreeze_torch._build._group import Group


def linear_form(layer: Layer) -> LinearForm | None:
    module = layer.inner
    weight = module._parameters.get("weight")
    if weight is None or weight.ndim != 2 or not weight.is_floating_point():
        return None
    rows, columns = weight.shape
    if _is_conv1d(module):
        return LinearForm("weight", rows, columns, transposed=True)
    return LinearForm("weight", columns, rows) if isinstance(module, nn.Linear) else None


class LowRankGroup(Group):
    """Stands in for its base layer, since stock models read the attributes of their layers."""

    _wiring: LowRank

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        if name.startswith(("_", "lora_")) or name in modules or "base_layer" not in modules:
            return super().__getattr__(name)
        base = modules["base_layer"]
        if name != "weight":
            return getattr(base, name)
        # With the update, because MultiheadAttention and others compute with it and call no layer.
        first, second = modules["lora_B"].weight, modules["lora_A"].weight
        factors = (second.T, first.T) if _is_conv1d(base) else (first, second)
        return base.weight.addmm(*factors, alpha=self._wiring.scale)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):  # as when transformers ties its weights again
            setattr(self.base_layer, name, value)
        else:
            super().__setattr__(name, value)


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores (inputs, outputs)."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
