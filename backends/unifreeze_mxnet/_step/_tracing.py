"""Tracing a Gluon block into a graph of our own, which leaves the user's block as it is."""

from collections.abc import Hashable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType

import mxnet as mx
from mxnet import autograd, gluon, nd

from unifreeze import UnifreezeError
from unifreeze.backend import Batch, LowRank, Purpose, Setup, leaves_in, logits_of, map_leaves
from unifreeze_mxnet._arrays import Operand
from unifreeze_mxnet._build._group import call_model
from unifreeze_mxnet._family import blocks_in, eager_blocks, is_stock, parameters_in, reads_shapes
from unifreeze_mxnet._graph import Wire, describe, read_graph
from unifreeze_mxnet._step._dropout import frozen_at_inference
from unifreeze_mxnet._step._statistics import norms_in, numbering_calls
from unifreeze_mxnet._tensor import knowing

TARGET = "unifreeze_target"
_INPUT = "unifreeze_input"
_MOST_CHANGES = 3  # of the graph, in steps in a row, after which compiling it is given up


@dataclass(frozen=True)
class Trace:
    """A graph that may be changed. Under a named loss its outputs are the loss and the logits."""

    outputs: list[Wire]
    structure: object  # the model's output, with a number in place of each array


def input_arrays(batch: Batch) -> dict[str, nd.NDArray]:
    """A batch's inputs by their names in a trace."""
    leaves = leaves_in((batch.inputs, batch.named))
    arrays = (leaf for leaf in leaves if isinstance(leaf, nd.NDArray))
    return {f"{_INPUT}{number}": array for number, array in enumerate(arrays)}


def layout_of(batch: Batch) -> Hashable:
    """A key that is equal for batches that one compiled graph serves."""
    leaves = leaves_in((batch.inputs, batch.named))
    inputs = tuple((tuple(x.shape), x.dtype) for x in leaves if hasattr(x, "shape"))
    targets = tuple(getattr(x, "shape", None) for x in leaves_in(batch.target))
    return inputs, targets


@dataclass(frozen=True)
class Traced:
    """A graph as MXNet writes it down. Two are equal where they compute the same."""

    operations: str
    text: str = field(compare=False)
    structure: object = field(compare=False)

    def read(self) -> Trace:
        return Trace(read_graph(self.text), self.structure)


class Tracer:
    """Traces a block as often as Gluon would run its code: once if hybridized, else each step."""

    def __init__(self, block: gluon.Block, setup: Setup, free: Set[str], frozen: Set[str]) -> None:
        self._block = block
        self._setup = setup
        self._free = free
        self._frozen = frozen
        eager = list(eager_blocks(block))
        self.has_code = not all(map(is_stock, eager))
        # Stock layers need no new trace until one of their attributes has changed.
        self._tables = [table for part in eager for table in _settings_of(part)]
        self._seen = [dict(table) for table in self._tables]
        self._graphs: dict[Hashable, Traced | str] = {}
        self._earlier: dict[Hashable, Traced | str] = {}  # the last trace of each, from any step
        self._changes = 0
        self._norms = norms_in(block)
        self._reads_shapes = any(map(reads_shapes, blocks_in(block)))
        self._adapted = [b for b in blocks_in(block) if isinstance(vars(b).get("_wiring"), LowRank)]

    def graph(self, batch: Batch, purpose: Purpose) -> Traced | str:
        """The block's graph, or in words why it has none."""
        if not self.has_code and not _equal(self._tables, self._seen):
            self._graphs = {}
            self._seen = [dict(table) for table in self._tables]
        given = map(self._visible, leaves_in((batch.inputs, batch.named)))
        scales = tuple(group._wiring.scale for group in self._adapted)  # 0 in `adapters_off`
        key = (purpose, scales, *batch.named, *given)
        if key not in self._graphs:
            earlier = self._earlier.get(key)
            if isinstance(earlier, str):
                return earlier
            if self._changes >= _MOST_CHANGES:
                return "its code gives another graph at every step"
            traced = self._trace(batch, purpose)
            self._graphs[key] = self._earlier[key] = traced
            self._changes = 0 if earlier in (None, traced) else self._changes + 1
        return self._graphs[key]

    def end_step(self) -> None:
        """Forgets the graphs if code of the user's must run again at the next step."""
        if self.has_code:
            self._graphs = {}

    def _visible(self, leaf: object) -> Hashable:
        """What the block's code can tell of one input, and so what its graph may depend on."""
        if not hasattr(leaf, "shape"):
            return (leaf,)
        return tuple(leaf.shape) if self._reads_shapes else None

    def _trace(self, batch: Batch, purpose: Purpose) -> Traced | str:
        block, setup = self._block, self._setup
        for part in blocks_in(block):
            if not isinstance(part, gluon.HybridBlock) and type(part) is not gluon.nn.Sequential:
                return f"{type(part).__name__} is not a HybridBlock"
        for part in eager_blocks(block):
            if _passes_out(part):
                return f"{type(part).__name__} passes out=, which a symbol ignores"
        names = [parameter.name for parameter in parameters_in(block)]
        if len(set(names)) < len(names):
            return "two of its parameters have one name"
        arrays: dict[str, nd.NDArray] = {}

        def variable(leaf: object) -> object:
            if not hasattr(leaf, "shape"):
                return leaf
            name = f"{_INPUT}{len(arrays)}"
            arrays[name] = leaf
            return mx.sym.var(name)

        outputs: list[mx.sym.Symbol] = []

        def number(symbol: mx.sym.Symbol) -> int:
            outputs.append(symbol)
            return len(outputs) - 1

        symbols = map_leaves(variable, (batch.inputs, dict(batch.named)))
        try:
            with (
                autograd.pause() if purpose == "evaluate" else autograd.record(),
                self._modes(purpose),
                knowing(arrays),
                numbering_calls(self._norms),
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
        return Traced(describe(read_graph(text)) + repr(structure), text, structure)

    def _modes(self, purpose: Purpose) -> AbstractContextManager[None]:
        if purpose != "inference":
            return nullcontext()
        return frozen_at_inference(self._block, self._free, self._frozen, _INPUT)


def _passes_out(block: gluon.Block) -> bool:
    """Whether a block's code passes the keyword `out` in some call."""
    code = getattr(getattr(type(block), "hybrid_forward", None), "__code__", None)
    keywords = (each for each in getattr(code, "co_consts", ()) if isinstance(each, tuple))
    return any("out" in names for names in keywords)


def _settings_of(block: gluon.Block) -> list[dict[str, object]]:
    return [vars(block), block._kwargs] if hasattr(block, "_kwargs") else [vars(block)]


def _equal(tables: list[dict[str, object]], seen: list[dict[str, object]]) -> bool:
    try:
        return tables == seen
    except ValueError:  # a new array, which has no truth value
        return False


class Compiled:
    """A symbol, bound to the arrays that stay the same from call to call.

    A static one keeps its buffers between calls, which is faster where they are small.
    """

    def __init__(
        self, symbol: mx.sym.Symbol, bound: Mapping[str, nd.NDArray], static: bool = True
    ) -> None:
        self.symbol = symbol
        names = symbol.list_inputs()
        self._arrays = [bound.get(name) for name in names]
        self._open = [(at, name) for at, name in enumerate(names) if name not in bound]
        flags = [
            ("data_indices", [at for at, _ in self._open]),
            ("param_indices", [at for at, name in enumerate(names) if name in bound]),
            ("static_alloc", static),
            ("static_shape", static),
        ]
        self._operator = nd.CachedOp(symbol, flags)

    def __call__(self, given: Mapping[str, nd.NDArray]) -> Sequence[nd.NDArray]:
        arrays = list(self._arrays)
        for at, name in self._open:
            arrays[at] = given[name]
        outputs = self._operator(*arrays)
        return [outputs] if isinstance(outputs, nd.NDArray) else outputs


def named_loss(F: ModuleType, name: str, logits: Operand, target: Operand) -> Operand:
    logits = F.cast(logits, "float32")
    target = F.stop_gradient(F.cast(target, "float32"))
    if name == "cross_entropy":
        counted = target != -100
        picked = F.pick(F.log_softmax(logits), target * counted)
        total = F.sum(F.where(counted, picked, F.zeros_like(picked)))
        return -total / F.maximum(F.sum(counted), 1)
    # Not reshape_like, whose shape inference fails while the target's shape is unknown.
    logits, target = F.reshape(logits, -1), F.reshape(target, -1)
    if name == "mse":
        return F.mean(F.square(logits - target))
    return F.mean(F.Activation(logits, "softrelu") - logits * target)
