"""A module that runs one of the core's wirings over its children."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from unifreeze import EngineError
from unifreeze.backend import Children, Wiring, input_names, main_output
from unifreeze_torch._ops import TorchOps
from unifreeze_torch._pins import only_held
from unifreeze_torch._view import unwrap


class Group(nn.Module):
    def __init__(self, wiring: Wiring, children: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._wiring = wiring
        for name, child in children.items():
            if hasattr(self, name):
                raise EngineError(f'A torch module has its own "{name}". Rename that layer.')
            self.add_module(name, child)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != 1 or not self._wiring.sequential:
            return self._wiring.forward(_OPS, _Members(self), *inputs, **named)
        # A wiring costs microseconds a layer, which shows in a deep model of small layers.
        x = given = inputs[0]
        direct = not _hooked()
        for child in self._modules.values():
            x = x if type(x) is Tensor or x is given else main_output(x)
            if not (direct and type(x) is Tensor and _is_bare(child)):
                x = child(x)
            else:
                x = _pool(child, x) if type(child) is nn.MaxPool2d else child.forward(x)
        return x

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def _get_name(self) -> str:
        return self._wiring.label


def _is_bare(module: nn.Module) -> bool:
    """Whether calling a module would do nothing but run its `forward`."""
    return type(module) in ORDINARY and not (
        module._forward_hooks
        or (module._forward_pre_hooks and not only_held(module))
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
    )


def _pool(layer: nn.MaxPool2d, x: Tensor) -> Any:
    """With no gradient, the CPU pools channels-last so much faster that two copies pay."""
    wide = x.ndim == 4 and x.shape[1] >= 16 and x.is_cpu and x.is_contiguous()
    if x.requires_grad or layer.return_indices or not wide:
        return layer.forward(x)
    # Spelled with permute, since vmap takes no memory format.
    return layer.forward(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)).contiguous()


class _Members(Children):
    def __init__(self, group: Group) -> None:
        self._modules = group._modules

    def names(self) -> tuple[str, ...]:
        return tuple(self._modules)

    def inputs(self, name: str) -> tuple[str, ...]:
        child = self._modules[name]
        if type(child) not in ORDINARY:
            child = unwrap(child)
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        return input_names(type(child).forward)

    def native(self, name: str) -> Any:
        return self._modules[name]

    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        child = self._modules[name]
        if not (inputs and type(inputs[0]) is Tensor and _is_bare(child)) or _hooked():
            return child(*inputs, **named)
        if type(child) is nn.Dropout and not (child.p and child.training):
            return inputs[0]
        return child.forward(*inputs, **named)


_OPS = TorchOps()
_hooked = nn.modules.module._has_any_global_hook
ORDINARY = {
    *(Group, nn.Linear, nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d),
    *(nn.ReLU, nn.GELU, nn.Tanh, nn.Dropout, nn.Identity),
    *(nn.Flatten, nn.MaxPool2d, nn.AdaptiveAvgPool2d),
}  # the classes that specs are built from
