"""A Gluon block as a graph of our own, which leaves the user's block as it is."""

from collections.abc import Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon

from unifreeze import UnifreezeError
from unifreeze.backend import Batch, LowRank, Purpose, Setup, leaves_in, logits_of, map_leaves
from unifreeze_mxnet._build._group import call_model
from unifreeze_mxnet._family import blocks_in, eager_blocks, is_stock, parameters_in, reads_shapes
from unifreeze_mxnet._graph import Wire, describe, read_graph
from unifreeze_mxnet._step._dropout import frozen_at_inference
from unifreeze_mxnet._step._losses import named_loss
from unifreeze_mxnet._tensor import knowing

TARGET, _INPUT = "unifreeze_target", "unifreeze_input"
_MOST_CHANGES = 3  # of the graph, in steps in a row, after which compiling it is given up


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
    return {f"{_INPUT}{number}": array for number, array in enumerate(arrays)}


def layout_of(batch: Batch) -> Any:
    """Equal for batches that one compiled graph serves."""
    leaves = leaves_in((batch.inputs, batch.named))
    return tuple((tuple(x.shape), x.dtype) for x in leaves if hasattr(x, "shape")), *(
        getattr(x, "shape", None) for x in leaves_in(batch.target)
    )


@dataclass(frozen=True)
class Traced:
    """A graph as MXNet writes it down. Two are equal where they compute the same."""

    operations: str
    text: str = field(compare=False)
    inputs: list[str] = field(compare=False)
    structure: Any = field(compare=False)

    def read(self) -> Trace:
        return Trace(read_graph(self.text), self.inputs, self.structure)


class Tracer:
    """Traces a block as often as Gluon would run its code: once if hybridized, else each step."""

    def __init__(self, block: Any, setup: Setup, free: Set[str], frozen: Set[str]) -> None:
        self._block, self._setup = block, setup
        self._free, self._frozen = free, frozen
        eager = list(eager_blocks(block))
        self.has_code = not all(map(is_stock, eager))
        # Stock layers need no new trace until one of their attributes has changed.
        self._tables = [table for part in eager for table in _settings_of(part)]
        self._seen = [dict(table) for table in self._tables]
        self._graphs: dict[Any, Traced | str] = {}
        self._earlier: dict[Any, Traced | str] = {}
        self._changes = 0
        self._sized = any(map(reads_shapes, blocks_in(block)))  # such code may read shapes
        self._adapted = [b for b in blocks_in(block) if isinstance(vars(b).get("_wiring"), LowRank)]

    def graph(self, batch: Batch, purpose: Purpose) -> Traced | str:
        """The block's graph, or in words why it has none."""
        if not (self.has_code or _equal(self._tables, self._seen)):
            self._graphs, self._seen = {}, [dict(table) for table in self._tables]
        leaves = leaves_in((batch.inputs, batch.named))
        given = (not self._sized or tuple(x.shape) if hasattr(x, "shape") else (x,) for x in leaves)
        scales = tuple(group._wiring.scale for group in self._adapted)  # 0 in `adapters_off`
        if (key := (purpose, scales, *batch.named, *given)) not in self._graphs:
            earlier = self._earlier.get(key)
            if self._changes >= _MOST_CHANGES or isinstance(earlier, str):
                return (
                    earlier
                    if isinstance(earlier, str)
                    else "its code gives another graph at every step"
                )
            self._graphs[key] = self._earlier[key] = traced = self._trace(batch, purpose)
            self._changes = self._changes + 1 if earlier not in (None, traced) else 0
        return self._graphs[key]

    def end_step(self) -> None:
        if self.has_code:
            self._graphs = {}

    def _trace(self, batch: Batch, purpose: Purpose) -> Traced | str:
        block, setup = self._block, self._setup
        for part in blocks_in(block):
            if not isinstance(part, gluon.HybridBlock) and type(part) is not gluon.nn.Sequential:
                return f"{type(part).__name__} is not a HybridBlock"
        if (writer := next(filter(_passes_out, eager_blocks(block)), None)) is not None:
            return f"{type(writer).__name__} passes out=, which a symbol ignores"
        names = [parameter.name for parameter in parameters_in(block)]
        if len(set(names)) < len(names):
            return "two of its parameters have one name"
        inputs: list[str] = []
        arrays: dict[str, Any] = {}

        def variable(leaf: Any) -> Any:
            if not hasattr(leaf, "shape"):
                return leaf
            inputs.append(f"{_INPUT}{len(inputs)}")
            arrays[inputs[-1]] = leaf
            return mx.sym.var(inputs[-1])

        outputs: list[Any] = []

        def number(symbol: Any) -> int:
            outputs.append(symbol)
            return len(outputs) - 1

        symbols = map_leaves(variable, (batch.inputs, dict(batch.named)))
        try:
            with (
                autograd.pause() if purpose == "evaluate" else autograd.record(),
                self._modes(purpose),
                knowing(arrays),
            ):
                output = call_model(block, *symbols)
        except UnifreezeError:
            raise
        except Exception as error:  # code that reads shapes or values fails in any way here
            return f"it does not run on symbols ({type(error).__name__})"
        structure = None if setup.named else map_leaves(number, output)
        if setup.named:
            logits = logits_of(output)
            outputs.append(named_loss(mx.sym, setup.named, logits, mx.sym.var(TARGET)))
            outputs.append(mx.sym.stop_gradient(logits))  # they are only read
        text = mx.sym.Group(outputs).tojson(remove_amp_cast=False)
        return Traced(describe(read_graph(text), str) + repr(structure), text, inputs, structure)

    def _modes(self, purpose: Purpose) -> AbstractContextManager[None]:
        if purpose != "inference":
            return nullcontext()
        return frozen_at_inference(self._block, self._free, self._frozen, _INPUT)


def _passes_out(block: Any) -> bool:
    code = getattr(getattr(type(block), "hybrid_forward", None), "__code__", None)
    keywords = (each for each in getattr(code, "co_consts", ()) if isinstance(each, tuple))
    return any("out" in names for names in keywords)


def _settings_of(block: Any) -> list[dict[str, Any]]:
    return [vars(block), *([block._kwargs] if hasattr(block, "_kwargs") else [])]


def _equal(tables: Any, seen: Any) -> bool:
    try:
        return bool(tables == seen)
    except ValueError:  # a new array, which has no truth value
        return False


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
