"""Frozen linear layers on oneDNN's kernel, which has no backward pass but can be the faster one."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

_SMALLEST = 2**17  # on a smaller matrix, oneDNN's cost for each call is more than it saves


@cache
def onednn_is_faster() -> bool:
    """On AMD's CPUs with AVX-512, torch's usual MKL kernel takes twice as long as oneDNN's."""
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch does not name the CPU
        return False
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and "AMD" in name and torch.backends.mkl.is_available()


class Products:
    """Within a `with`, the large frozen linear layers of a model take the faster kernel."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules()) if onednn_is_faster() else []
        compiled = any(m._compiled_call_impl or "_orig_mod" in m._modules for m in modules)
        self.layers = {
            module: partial(_forward, module)
            for module in (() if compiled else modules)
            if type(module) is nn.Linear and _suits(module.weight, module.bias)
        }

    def __enter__(self) -> None:
        for layer, forward in self.layers.items():
            vars(layer).setdefault("forward", forward)

    def __exit__(self, *error: object) -> None:
        for layer, forward in self.layers.items():
            if vars(layer).get("forward") is forward:
                del layer.forward

    def rewrite(self, graph: fx.Graph) -> None:
        """Does the same for an exported graph, which calls no layers."""
        if self.layers:
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
                node.target = _linear


def _suits(weight: Any, bias: Any) -> bool:
    return (
        type(weight) in (nn.Parameter, Tensor)
        and not (weight.requires_grad or (bias is not None and bias.requires_grad))
        and _is_plain(weight)
        and weight.numel() >= _SMALLEST
        and weight.is_contiguous()
        and torch.backends.mkldnn.is_available()
    )


def _is_plain(tensor: Any) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and tensor.dtype is torch.float32


def _forward(layer: nn.Linear, input: Any) -> Any:
    return _linear(input, layer.weight, layer.bias)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.requires_grad
        or not (_is_plain(x) and _suits(weight, bias) and torch.backends.mkldnn.enabled)
        or not (x.ndim > 1 and x.numel() and x.shape[-1] == weight.shape[1])
        or torch.is_autocast_enabled("cpu")
        # These differentiate and batch without setting requires_grad.
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
