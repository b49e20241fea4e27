"""Frozen layers that are called only once, in a fit where no code of the user's runs.

All layers are then torch's or ours, and nothing can change one between two steps. So a layer that
has done nothing but add to the graph would add the same again, for an input like the last.
"""

import torch
from torch import Tensor, nn

from unifreeze_torch._internals import unwatched
from unifreeze_torch._prefix._graph import Arguments, Node, Tape, ancestry
from unifreeze_torch._prefix._inference import Run
from unifreeze_torch._prefix._lazy_tensor import is_pending
from unifreeze_torch._prefix._tracer import Tracer
from unifreeze_torch._step._segments import segments


def call_stock_layer(tracer: Tracer, run: Run, module: nn.Module, arguments: Arguments) -> object:
    """Calls a layer, or adds to the graph what its last call on such an input has added."""
    args, kwargs = arguments
    x = args[0] if len(args) == 1 and not kwargs else None
    if not (type(x) is Tensor and is_pending(x) and x._tracer is tracer) or segments.depth:
        return run(module, *args, **kwargs)
    source, tapes = x._node, tracer.info.tapes
    with unwatched():
        key = id(module), module.training, torch.is_grad_enabled(), tracer.circumstances(x)
        if tape := tapes.get(key):
            return tracer.replay(tape, source)
    ran_at_once = tracer.provenance.operations
    y = run(module, x)
    if key not in tapes:
        only_recorded = tracer.provenance.operations == ran_at_once
        is_unwritten = is_pending(x) and x._node is source
        tapes[key] = _tape_of(tracer, source, y) if only_recorded and is_unwritten else []
    return y


def _tape_of(tracer: Tracer, source: Node, result: object) -> Tape:
    """The way from a layer's input to its result. Empty if it reads more than frozen values."""
    if not (isinstance(result, Tensor) and is_pending(result)):
        return []
    places = {source: 0}
    tape: Tape = []
    for node in ancestry(result._node, lambda node: node is source):
        if node is source or tracer.info.leaves.get(id(node.value)) is node:
            continue
        if node.op is None or node.several:
            return []
        tape.append((node.op, [places.get(parent, parent) for parent in node.parents]))
        places[node] = len(tape)
    return tape
