"""A Gluon block as a graph of our own, which leaves the user's block as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon

from unifreeze import UnifreezeError
from unifreeze.backend import Batch, Setup, leaves_in, logits_of, map_leaves
from unifreeze_mxnet._build._group import call
from unifreeze_mxnet._family import blocks_in, parameters_in
from unifreeze_mxnet._graph import Wire, read_symbol
from unifreeze_mxnet._step._losses import named_loss

TARGET = "unifreeze_target"


@dataclass(frozen=True)
class Trace:
    """Under a named loss the outputs are the loss and the logits, else the model's own."""

    outputs: list[Wire]
    inputs: list[str]
    structure: Any  # the model's output, with a number in place of each array


def input_arrays(batch: Batch) -> dict[str, Any]:
    """A batch's inputs by their names in a trace."""
    leaves = leaves_in((batch.inputs, batch.named))
    arrays = (leaf for leaf in leaves if isinstance(leaf, mx.nd.NDArray))
    return {f"unifreeze_input{number}": array for number, array in enumerate(arrays)}


def layout_of(batch: Batch) -> Any:
    """Equal for batches that one compiled graph serves."""
    return *batch.named, *(
        (x.shape, x.dtype) if hasattr(x, "shape") else x for x in leaves_in(batch)
    )


def trace(block: Any, batch: Batch, setup: Setup, training: bool) -> Trace | str:
    """The block's graph, or in words why it has none."""
    for part in blocks_in(block):
        if not isinstance(part, gluon.HybridBlock) and type(part) is not gluon.nn.Sequential:
            return f"{type(part).__name__} is not a HybridBlock"
    names = [parameter.name for parameter in parameters_in(block)]
    if len(set(names)) < len(names):
        return "two of its parameters have one name"
    inputs = list(input_arrays(batch))
    unnamed = iter(inputs)
    symbols = map_leaves(
        lambda leaf: mx.sym.var(next(unnamed)) if isinstance(leaf, mx.nd.NDArray) else leaf,
        (batch.inputs, dict(batch.named)),
    )
    try:
        with autograd.pause(train_mode=training):
            output = call(block, *symbols)
    except UnifreezeError:
        raise
    except Exception as error:  # code that reads shapes or values fails in any way on symbols
        return f"it does not run on symbols ({type(error).__name__})"
    outputs: list[Any] = []
    if setup.named:
        logits = logits_of(output)
        outputs = [named_loss(mx.sym, setup.named, logits, mx.sym.var(TARGET))]
        outputs.append(mx.sym.stop_gradient(logits))  # they are only read
        return Trace(read_symbol(mx.sym.Group(outputs)), inputs, None)

    def number(symbol: Any) -> int:
        outputs.append(symbol)
        return len(outputs) - 1

    structure = map_leaves(number, output)
    return Trace(read_symbol(mx.sym.Group(outputs)), inputs, structure)


class Compiled:
    """A symbol, bound to the arrays that stay the same from call to call."""

    def __init__(self, symbol: Any, bound: Mapping[str, Any]) -> None:
        self.symbol, self.names = symbol, symbol.list_inputs()
        self._arrays = [bound.get(name) for name in self.names]
        self._open = [(at, name) for at, name in enumerate(self.names) if name not in bound]
        flags = [
            ("data_indices", [at for at, _ in self._open]),
            ("param_indices", [at for at, name in enumerate(self.names) if name in bound]),
            ("static_alloc", True),
            ("static_shape", True),
        ]
        self._operator = mx.nd.CachedOp(symbol, flags)

    def __call__(self, given: Mapping[str, Any]) -> Sequence[Any]:
        arrays = list(self._arrays)
        for at, name in self._open:
            arrays[at] = given[name]
        outputs = self._operator(*arrays)
        return [outputs] if isinstance(outputs, mx.nd.NDArray) else outputs
