"""A model cut after its frozen prefix."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from jax.stages import Compiled, Wrapped
from jax.tree_util import PyTreeDef

from unifreeze._digests import joined_digest
from unifreeze.backend import (
    Array,
    Batch,
    Boundary,
    GraphRunner,
    NoCut,
    PrefixOptions,
    PrefixRunner,
    Purpose,
    Scores,
    Setup,
    Split,
    Work,
)
from unifreeze.backend._cut import Shortcut
from unifreeze.backend._meter import compiling
from unifreeze_jax._arrays import Packed
from unifreeze_jax._peers import local, spans_processes
from unifreeze_jax._prefix._array_digests import ArrayDigests, numeric_settings
from unifreeze_jax._prefix._compiled import call_observed
from unifreeze_jax._prefix._cutting import Graph
from unifreeze_jax._prefix._dropout import frozen_dropouts, with_dropout_off
from unifreeze_jax._prefix._dropout_calls import DropoutCalls
from unifreeze_jax._prefix._row_inputs import Input, RowDigests, inputs_of, joined
from unifreeze_jax._prefix._shortcuts import Continuation, Continuations
from unifreeze_jax._step._parallel import Parallel, inference_arrays
from unifreeze_jax._step._precision import run_in
from unifreeze_jax._step._program import Layout, Program
from unifreeze_jax._step._scans import OnLeading, with_divided_scans
from unifreeze_jax._step._spans import is_looked_up
from unifreeze_jax._step._stepper import JaxStepper
from unifreeze_jax._step._update import Arrays
from unifreeze_jax._view._tracing import Ran
from unifreeze_jax._view._values import jax_value


class PrefixStepper(JaxStepper):
    """A stepper that has prefix runners. It keeps their cuts and digests for later fits."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # For the last few models and purposes that were cut, the halves for each form of batch.
        self._cuts: Callable[[Hashable], _Cuts] = lru_cache(8)(lambda key: {})
        self._digests = ArrayDigests()
        self.row_digests = RowDigests()

    def configure(self, work: Work) -> None:
        super().configure(work)
        self.row_digests.clear()  # other rows may be free now

    def train(self, program: Program, batch: Batch, rates: Sequence[float], seed: int) -> jax.Array:
        self.row_digests.before_step()
        loss = super().train(program, batch, rates, seed)
        self.row_digests.after_step()
        return loss

    def prefix(self, options: PrefixOptions) -> PrefixRunner:
        return GraphRunner(self, self._setup, options, self._split)

    def _split(self, work: Work, batch: Batch, purpose: Purpose) -> Split | NoCut:
        if any(map(is_looked_up, work.items)):
            return NoCut("a cut would lose the faster lookup of an embedding's trainable rows")
        arrays = (jax_value(item.value).get() for item in work.items)
        sharded = any(spans_processes(a) and not a.is_fully_replicated for a in arrays)
        if purpose != "evaluate":
            model = _Model(work, purpose, self._setup.precision, self._parallel, ())
        elif sharded:
            return NoCut("its values are sharded across processes")
        else:  # a buffer that only training writes to would make each evaluation a miss
            pairs = zip(self._layout.moving, self._moved, strict=True)
            moved = (place for place, array in pairs if array is not None)
            written = tuple(place for place in moved if work.items[place].value.nature == "buffer")
            model = _Model(work, purpose, "float32", None, written)
        # The halves take the values as arguments, so a later fit can use them again.
        forms = ((a.shape, a.dtype, getattr(a, "sharding", None)) for a in model.arrays())
        cuts = self._cuts((self._signature(), purpose, model.written, *forms))
        split = JaxSplit(self, model, cuts, self._digests)
        return split if split.serves(batch) else _NO_PREFIX


_NO_PREFIX = NoCut(
    "its first operation trains, is random, may mix examples or gives no row for each example, so "
    "no prefix is frozen. A scan counts as one operation, with all that it computes, used or not",
    has_prefix=False,
)

# Runs a model once, with these marks on its dropout and this hook on its scans' leading rows.
_Run = Callable[[DropoutCalls | None, OnLeading | None], object]


def _plainly(run: _Run) -> object:
    return run(None, None)


class _Model:
    """A model as the stepper calls it for one purpose: in a precision, and on some devices."""

    def __init__(
        self,
        work: Work,
        purpose: Purpose,
        precision: str,
        parallel: Parallel | None,
        written: tuple[int, ...],
    ) -> None:
        self.values = [jax_value(item.value) for item in work.items]
        self._items = inputs_of(work.items)
        self.graph_inputs = list(self._items)
        self.training = purpose != "evaluate"
        self.written = written  # the places of the values that training is known to write to
        self._work = work
        self._purpose = purpose
        self._precision = precision
        self._parallel = parallel

    def arrays(self) -> Arrays:
        if not self.training:
            return inference_arrays(self.values)
        arrays = [value.get() for value in self.values]
        return self._parallel.inward(arrays) if self._parallel else arrays

    def inputs(self, packed: Packed) -> Arrays:
        return self._parallel.batch(packed, None).arrays if self._parallel else packed.arrays

    def trace(self, packed: Packed, size: int) -> tuple[Graph, PyTreeDef, bool]:
        """The graph, the structure of its results, and whether some dropout is off in it."""
        if self._purpose != "inference":
            return *self._trace(packed, size, _plainly), False
        calls = DropoutCalls()
        try:
            graph, structure = self._trace(packed, size, lambda run: run(calls, None))
        except (TypeError, ValueError):
            # Marked layers differ in structure, so a tree map over several of them fails.
            graph, structure = self._trace(packed, size, _plainly)
            warnings.warn(
                "The frozen prefix keeps its dropout: the model's call needs layers with dropout "
                "to have one structure, as when it stacks them. Stack them when it is made.",
                stacklevel=2,
            )
        off = frozen_dropouts(graph, calls)
        if off:
            graph, structure = self._trace(packed, size, partial(with_dropout_off, off))
        return graph, structure, bool(off)

    def _trace(
        self, packed: Packed, size: int, how: Callable[[_Run], object]
    ) -> tuple[Graph, PyTreeDef]:
        """`how` runs the model, with the dropout that it chooses."""
        work, inputs, precision = self._work, self.graph_inputs, self._precision
        layout = Layout(work)

        def forward(given: Arrays, seed: jax.Array | None, packed: Packed) -> object:
            arrays, in_pieces = joined(inputs, given)

            def call(calls: DropoutCalls | None) -> object:
                mark = calls.mark if calls else None
                output, after = run_in(precision, work.layer, arrays, packed.unpack(), seed, mark)
                return output, {place: inputs[place].of(after[place]) for place in layout.moving}

            return how(lambda calls, hook: with_divided_scans(lambda: call(calls), in_pieces, hook))

        def as_inputs(arrays: Arrays) -> Arrays:
            arrays = layout.cast(arrays, precision)
            return [each.of(arrays[each.place]) for each in inputs]

        arrays = jax.eval_shape(as_inputs, self.arrays())
        seed = np.uint32(0) if self.training else None
        closed, shapes = jax.make_jaxpr(forward, return_shape=True)(arrays, seed, packed)
        graph = Graph(closed, list(self._items.values()), self.training, size, self.written)
        return graph, jax.tree.structure(shapes)


@dataclass(frozen=True)
class _Halves:
    jitted: Wrapped  # the prefix
    prefix: Callable[[], Compiled]  # compiles it, which a run on a full cache may never need
    rest: Program
    used: list[Input]  # the values and frozen rows that the prefix reads
    buffers: list[Input]  # those of them that are free, so that other code may write to them
    digest: bytes  # of its operations, constants and settings
    boundary: Boundary
    shapes: list[tuple[int, ...]]  # of one example's features
    continuations: Continuations
    by_var: dict[Var, Input]


_Cuts = dict[Hashable, _Halves | None]  # None for batches that have no frozen prefix


class JaxSplit(Split):
    """A model cut anew for each shape of batch, since a jaxpr holds its shapes."""

    _ready: _Halves  # for the batch that `serves` last accepted

    def __init__(
        self, stepper: PrefixStepper, model: _Model, cuts: _Cuts, digests: ArrayDigests
    ) -> None:
        self._stepper = stepper
        self._model = model
        self._values = model.values
        self._cuts = cuts
        self._digests = digests
        self._graph_keys: dict[Hashable, bytes] = {}
        self._digested: dict[int, jax.Array] = {}  # the arrays that those were made from
        self._digested_rows: dict[Input, bytes] = {}

    def serves(self, batch: Batch) -> bool:
        leaves, treedef = jax.tree.flatten((batch.inputs, dict(batch.named)))
        forms = ((x.shape, x.dtype) if hasattr(x, "dtype") else x for x in leaves)
        size = batch.size
        key = numeric_settings(), size, treedef, *forms
        if key not in self._cuts:
            with compiling("Cutting the model"):
                self._cuts[key] = self._cut(_inputs(batch), size)
        halves = self._cuts[key]
        if halves is not None:
            self._ready = halves
        return halves is not None

    def boundary(self) -> Boundary:
        return self._ready.boundary

    def feature_shapes(self) -> list[tuple[int, ...]]:
        return self._ready.shapes

    def current(self) -> bool:
        if any(self._digest_of(rows) != digest for rows, digest in self._digested_rows.items()):
            return False
        return all(self._values[place].get() is held for place, held in self._digested.items())

    def recipe(self, batch: Batch) -> bytes:
        halves = self._ready
        key = halves.digest, *map(self._digest_of, halves.buffers)
        if key not in self._graph_keys:
            values = list(map(self._digest_of, halves.used))
            for each, digest in zip(halves.used, values, strict=True):
                if each.span:
                    self._digested_rows[each] = digest
                else:
                    self._digested[each.place] = self._values[each.place].get()
            self._graph_keys[key] = joined_digest([halves.digest, *values])
        return self._graph_keys[key]

    def features(self, batch: Batch) -> Arrays:
        halves = self._ready
        edge = call_observed(halves.jitted, halves.prefix(), *self._operands(batch))
        return list(map(local, edge))

    def shortcuts(self, ends: set[Hashable]) -> list[Shortcut]:
        halves = self._ready
        shortcuts = []
        for way in halves.continuations.among(ends):
            values = (self._digest_of(halves.by_var[var]) for var in way.values)
            recipe = joined_digest([way.end.digest, *values])
            shortcuts.append(Shortcut(way.end.changing, recipe, partial(self._features_by, way)))
        return shortcuts

    def step(
        self, features: Sequence[Array], target: object, rates: Sequence[float], seed: int
    ) -> jax.Array:
        batch = Batch(tuple(features), {}, target)
        return self._stepper.train(self._ready.rest, batch, rates, seed)

    def evaluate(self, features: Sequence[Array], target: object) -> Scores:
        batch = Batch(tuple(features), {}, target)
        return self._stepper.score(self._ready.rest, batch, self._model.arrays())

    def _operands(self, batch: Batch) -> tuple[Arrays, Arrays]:
        """The values and the inputs that the prefix takes."""
        arrays = self._model.arrays()
        return [arrays[each.place] for each in self._ready.used], self._model.inputs(_inputs(batch))

    def _features_by(self, way: Continuation, batch: Batch, shorter: Sequence[Array]) -> Arrays:
        return list(map(local, way.program(*self._operands(batch), *way.needed(shorter))))

    def _digest_of(self, used: Input) -> bytes:
        value = self._values[used.place]
        if used.span:
            return self._stepper.row_digests.of(value, used.span)
        return self._digests.of(value.get())

    def _cut(self, packed: Packed, size: int) -> _Halves | None:
        graph, structure, without_dropout = self._model.trace(packed, size)
        cut = graph.cut()
        values = graph.values_in(cut.prefix)
        if all(graph.items[var].state.free for var in values) and not without_dropout:
            return None
        second = graph.part(cut.rest, [*graph.items, *graph.seeds, *cut.edge], graph.outputs)
        graph_inputs = self._model.graph_inputs
        by_var = dict(zip(graph.items, graph_inputs, strict=True))
        used = [by_var[var] for var in values]
        types = [var.aval.dtype for var in values]
        # An input that the batch shares reaches the rest as a copy in each example's row.
        shared = [not graph.has_rows(var) for var in cut.edge]

        def prefix(start: Sequence[Var], arrays: Arrays, inputs: Arrays, *known: Array) -> Arrays:
            """The edge. `known` has the arrays of `start`, the edge of a shorter prefix."""
            nodes = graph.sources_of(cut.edge, start)
            first = graph.part(nodes, [*values, *graph.data, *start], cut.edge)
            given = zip(used, arrays, types, strict=True)
            cast = (each.of(array).astype(dtype) for each, array, dtype in given)
            edge = first(*cast, *inputs, *known)
            return [
                jnp.broadcast_to(array, (size, *array.shape)) if is_shared else array
                for array, is_shared in zip(edge, shared, strict=True)
            ]

        def rest(arrays: Arrays, batch: Batch, seed: jax.Array | None, adapt: object) -> Ran:
            edge = [
                array[0] if is_shared else array
                for array, is_shared in zip(batch.inputs, shared, strict=True)
            ]
            seeds = [] if seed is None else [seed]
            given = (each.of(arrays[each.place]) for each in graph_inputs)
            output, moved = structure.unflatten(second(*given, *seeds, *edge))
            moved = {at: graph_inputs[at].put(arrays[at], part) for at, part in moved.items()}
            return output, [moved.get(place, array) for place, array in enumerate(arrays)]

        arrays = self._model.arrays()
        operands = [arrays[each.place] for each in used], self._model.inputs(packed)
        jitted = jax.jit(partial(prefix, ()), keep_unused=True)
        lowered = jitted.lower(*operands)
        continuations = Continuations(graph, cut, prefix)
        return _Halves(
            jitted,
            cache(compiling("Compiling")(lowered.compile)),
            self._stepper.compile(rest, self._model.training),
            used,
            [by_var[var] for var in values if graph.items[var].state.free],
            continuations.digest,
            graph.boundary(cut),
            [feature.shape[1:] for feature in lowered.out_info],
            continuations,
            by_var,
        )


def _inputs(batch: Batch) -> Packed:
    return Packed.of(replace(batch, target=None))
