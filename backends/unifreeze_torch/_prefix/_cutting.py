"""Where a module's graph stops being frozen."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx, nn

from unifreeze.backend import Cut, downstream, find_cut
from unifreeze_torch._prefix._tracing import Trace, aten

# Where each operation takes its rate of dropout, and the flag that switches it on.
_RATES = {"scaled_dot_product_attention": (4, "dropout_p", None)}
_RATES |= dict.fromkeys(("dropout", "dropout_", "feature_dropout", "alpha_dropout"), (1, "p", 2))  # type: ignore[arg-type]


def cut_trace(
    traced: Trace, free: Collection[int], examples: Sequence[Any], quiet: bool
) -> Cut[Any]:
    """Cuts a graph. `free` holds the ids of the tensors that may change.

    `examples` are the inputs of a batch of two, and `quiet` switches dropout off in the prefix.
    """
    graph, effects = _dependencies(traced)
    changing = [node for node in graph if _changes(traced, node, free)] + effects
    dropouts = [node for node in graph if _drops(traced, node)]
    if quiet:
        reached = downstream(graph, changing)
        for node in [node for node in dropouts if node not in reached]:
            _silence(node)
            dropouts.remove(node)
    changing += dropouts
    wanted = [node for node in traced.outputs if isinstance(node, fx.Node)] + effects
    # Only a run shows which results have a row for each example, and it takes two sizes to tell.
    fixed = set(graph) - downstream(graph, changing)
    nodes = [node for node in graph if node in fixed]
    probe = traced.compile(nodes, traced.data, nodes)
    with torch.no_grad():
        two, three = (
            [_rows_and_rest(x) for x in probe(*(t[rows] if t.ndim else t for t in examples))]
            for rows in ([0, 1], [0, 1, 0])
        )
    by_example = {
        n for n, a, b in zip(nodes, two, three, strict=True) if (a, b) == ((2, a[1]), (3, a[1]))
    }
    return find_cut(graph, set(traced.data), changing, wanted, by_example.__contains__)


def _rows_and_rest(result: Any) -> tuple[int, Any]:
    return (len(result), result.shape[1:]) if torch.is_tensor(result) and result.ndim else (0, None)


def _dependencies(traced: Trace) -> tuple[dict[Any, list[Any]], list[Any]]:
    """Each node's inputs, with the writes in place that it sees; and the writes to buffers."""
    graph, bases, writes, effects = {}, dict[Any, Any](), dict[Any, Any](), []
    for node in traced.graph.nodes:
        if node.op == "output":
            continue
        inputs = node.all_input_nodes
        graph[node] = inputs + [writes[b] for n in inputs if (b := bases.get(n, n)) in writes]
        schema = getattr(node.target, "_schema", None)
        alias = schema and schema.arguments and schema.arguments[0].alias_info
        if alias and isinstance(node.args[0], fx.Node):
            base = bases[node] = bases.get(node.args[0], node.args[0])
            if alias.is_write:
                writes[base] = node
                effects += [node] if base in traced.constants else []
    return graph, effects


def _changes(traced: Trace, node: fx.Node, free: Collection[int]) -> bool:
    held = traced.modules[node.target] if node.op == "call_module" else traced.constants.get(node)
    if isinstance(held, fx.GraphModule):
        return any(_is_random(inner) for inner in held.graph.nodes)
    if isinstance(held, nn.Module):
        tensors = itertools.chain(held.parameters(), held.buffers())
        by_batch = isinstance(held, nn.modules.batchnorm._BatchNorm) and held.running_mean is None
        noisy = isinstance(held, nn.RReLU) or getattr(held, "dropout", 0) > 0
        noisy = (noisy and held.training) or "Fractional" in type(held).__name__
        return by_batch or noisy or any(id(tensor) in free for tensor in tensors)
    if node.target is aten.batch_norm.default and node.args[5]:
        return True
    return id(held) in free or (_is_random(node) and _name(node) not in _RATES)


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _drops(traced: Trace, node: fx.Node) -> bool:
    if node.op == "call_module":
        module = traced.modules[node.target]
        return (
            isinstance(module, nn.modules.dropout._DropoutNd) and module.training and module.p > 0
        )
    if _name(node) not in _RATES:
        return False
    place, keyword, switch = _RATES[_name(node)]
    rate = node.args[place] if place < len(node.args) else node.kwargs.get(keyword, 0)
    on = (
        node.args[switch]
        if switch and switch < len(node.args)
        else node.kwargs.get("training", True)
    )
    return bool(rate and on)


def _silence(node: fx.Node) -> None:
    if node.op == "call_module":
        node.op, node.target = "call_function", aten.alias.default
        return
    place, keyword, _ = _RATES[_name(node)]
    if place < len(node.args):
        node.update_arg(place, 0.0)
    else:
        node.update_kwarg(keyword, 0.0)
