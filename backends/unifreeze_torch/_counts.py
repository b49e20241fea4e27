"""What a step costs, seen from inside autograd."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count

from unifreeze.backend import Cost, Meter, Value


class TorchMeter(Meter):
    def observe(self, native: Any, step: Callable[[], Any]) -> Cost:
        flops: list[int] = []
        sizes: list[int] = []

        def note(grad: Any) -> None:
            if grad is not None:
                sizes.append((grad._values() if grad.is_sparse else grad).nbytes)

        def watched(differentiate: Any, outputs: Any, *args: Any, **options: Any) -> Any:
            hooks = [leaf.register_hook(note) for leaf in _leaves(outputs)]
            try:
                with FlopCounterMode(display=False, custom_mapping=_UNLISTED) as counter:
                    result = differentiate(outputs, *args, **options)
            finally:
                for hook in hooks:
                    hook.remove()
            flops.append(counter.get_total_flops())
            return result

        before = _graphs_compiled()
        with (
            patch.object(torch.autograd, "backward", partial(watched, torch.autograd.backward)),
            patch.object(torch.autograd, "grad", partial(watched, torch.autograd.grad)),
        ):
            step()
        return Cost(sum(flops), "backward FLOPs", sum(sizes), _graphs_compiled() - before)

    def wait(self, values: Sequence[Value]) -> None:
        if (device := values[0].native.device).type != "cpu":
            torch.accelerator.synchronize(device)


def _leaves(outputs: Any) -> Iterator[Any]:
    """Every tensor that the graph behind the outputs would give a gradient."""
    waiting = [t.grad_fn for t in ([outputs] if isinstance(outputs, torch.Tensor) else outputs)]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def _graphs_compiled() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


def _attention_flops(grad: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return sdpa_backward_flop_count(grad, query, key, value)


# torch's counter knows the attention kernels of GPUs only.
_UNLISTED = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_flops}
