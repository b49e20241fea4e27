"""A module as a graph: quickly by `fx` where only stock layers run, else by `torch.export`."""

import contextlib
import io
import itertools
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from unifreeze import UnifreezeError
from unifreeze.backend import Batch, leaves_in, map_leaves
from unifreeze_torch._build._group import Group

aten = torch.ops.aten


@dataclass
class Trace:
    graph: fx.Graph
    data: list[fx.Node]
    constants: dict[fx.Node, Any]  # the tensor or subgraph that each of these nodes stands for
    modules: dict[str, nn.Module]  # the targets of its call_module nodes
    outputs: list[Any]
    rebuild: Callable[[Sequence[Any]], Any]  # the model's output from the graph's

    def compile(self, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Any) -> Any:
        """A function that runs some of the nodes."""
        graph, held = fx.Graph(), {}
        copies = {node: graph.placeholder(f"input{i}") for i, node in enumerate(inputs)}
        for node in nodes:
            if node in self.constants:
                held[f"held_{node.name}"] = self.constants[node]
                copies[node] = graph.get_attr(f"held_{node.name}")
            elif node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op == "call_module":
                    copies[node].target = f"held_{node.name}"
                    held[f"held_{node.name}"] = self.modules[node.target]
        graph.output(fx.map_arg(list(outputs), copies.__getitem__))
        return fx.GraphModule(held, graph).forward

    def hold(self, tensor: Any, before: fx.Node) -> fx.Node | None:
        """A new constant."""
        if tensor is None:
            return None
        with self.graph.inserting_before(before):
            node = self.graph.placeholder("constant")
        self.constants[node] = tensor
        return node


def tensors_in(batch: Batch) -> list[Any]:
    return [leaf for leaf in leaves_in((batch.inputs, batch.named)) if torch.is_tensor(leaf)]


def is_stock(model: nn.Module) -> bool:
    """Whether no code of the user's runs in it, which `fx` could misread without a word."""
    return all(
        type(module) in (Group, nn.Sequential)
        or (type(module).__module__.startswith("torch.nn.modules") and not module._modules)
        for module in model.modules()
    )


def trace(model: nn.Module, batch: Batch, wanted: Callable[[Any], Any]) -> Trace | str:
    """The graph of what `wanted` picks from the output, or in words why there is none."""
    call = Call(model, batch, wanted)
    if is_stock(model):
        return _by_fx(call, len(tensors_in(batch)))
    states = _python_randomness()
    try:
        # A failed export prints its graph, and a successful one may warn of its own internals.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            traced = _by_export(call, tensors_in(batch))
    except UnifreezeError:
        raise
    except Exception as error:  # export fails in any way on code that it cannot follow
        return f"torch.export cannot trace it ({type(error).__name__})"
    return traced if states == _python_randomness() else "it draws random numbers outside torch"


class Call(nn.Module):
    """The model as a function of a flat list of tensors."""

    def __init__(self, model: nn.Module, batch: Batch, wanted: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model = model
        self._arguments = [(batch.inputs, dict(batch.named))]
        self._wanted = [wanted]  # in a list, in case it is a module

    def forward(self, tensors: Any) -> Any:
        places = itertools.count()
        inputs, named = map_leaves(
            lambda leaf: tensors[next(places)] if isinstance(leaf, torch.Tensor) else leaf,
            self._arguments[0],
        )
        output = self.model(*inputs, **named)
        return output if isinstance(output, fx.Proxy) else self._wanted[0](output)


def _by_fx(call: Call, count: int) -> Trace:
    graph = fx.Tracer().trace(call)
    listed = next(iter(graph.nodes))
    with graph.inserting_before(listed):
        data = [graph.placeholder(f"input{i}") for i in range(count)]
    for picked in list(listed.users):
        picked.replace_all_uses_with(data[picked.args[1]])
        graph.erase_node(picked)
    graph.erase_node(listed)
    held = {node: _reach(call, node.target) for node in graph.find_nodes(op="get_attr")}
    modules = {n.target: _reach(call, n.target) for n in graph.nodes if n.op == "call_module"}
    outputs = [graph.output_node().args[0]]
    traced = Trace(graph, data, held, modules, outputs, lambda flat: flat[0])
    for node in [node for node in graph.nodes if node.op == "call_module"]:
        _lower(traced, node, modules[node.target])
    return traced


def _lower(traced: Trace, node: fx.Node, module: Any) -> None:
    """Spells the layers that folding looks for as `export` does."""
    if node.kwargs:
        return
    if type(module) is nn.Conv2d and module.padding_mode == "zeros":
        if isinstance(module.padding, str):
            return
        target, tensors = aten.conv2d.default, [module.weight, module.bias]
        options = [module.stride, module.padding, module.dilation, module.groups]
    elif type(module) is nn.BatchNorm2d and not module.training and module.track_running_stats:
        target = aten.batch_norm.default
        tensors = [module.weight, module.bias, module.running_mean, module.running_var]
        options = [False, 0.0, module.eps, True]
    elif type(module) is nn.ReLU:
        target, tensors, options = aten.relu.default, [], []
    else:
        return
    node.op, node.target = "call_function", target
    node.args = (node.args[0], *(traced.hold(tensor, node) for tensor in tensors), *options)


def _by_export(call: Call, tensors: list[Any]) -> Trace:
    sizes = [{0: torch.export.Dim.DYNAMIC} if tensor.ndim else None for tensor in tensors]
    with torch.enable_grad():
        program = torch.export.export(call, (tensors,), dynamic_shapes=(sizes,), strict=False)
    graph, held, data = program.graph, {}, []
    for node, spec in zip(
        graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    ):
        if spec.target is None:
            data.append(node)
        else:
            known = spec.kind.name in ("PARAMETER", "BUFFER")
            held[node] = _reach(call, spec.target) if known else program.constants[spec.target]
    held |= {n: _reach(program.graph_module, n.target) for n in graph.find_nodes(op="get_attr")}
    # Later layers ask the input for the batch size. They must not keep the whole input for that.
    for size in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if size.args[0] in data and size.args[1] == 0:
            with graph.inserting_before(size):
                size.args = (graph.call_function(_empty_rows, (size.args[0],)), 0)
    outputs = list(graph.output_node().args[0])
    return Trace(graph, data, held, {}, outputs, program.call_spec.out_spec.unflatten)


def _empty_rows(tensor: Any) -> Any:
    return tensor.new_empty((len(tensor), 0))


def _reach(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


def _python_randomness() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]
