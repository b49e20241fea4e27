"""A model cut after its frozen prefix."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from unifreeze._digests import array_digest, joined_digest
from unifreeze.backend import (
    Batch,
    Boundary,
    GraphRunner,
    NoCut,
    PrefixOptions,
    PrefixRunner,
    Purpose,
    Setup,
    Split,
    Work,
)
from unifreeze.backend._cut import NO_PREFIX
from unifreeze.backend._meter import compiling
from unifreeze_jax._arrays import Packed
from unifreeze_jax._peers import local, spans_processes
from unifreeze_jax._prefix._cutting import Graph, is_moving
from unifreeze_jax._prefix._dropout import frozen_dropouts
from unifreeze_jax._prefix._dropout_calls import DropoutCalls
from unifreeze_jax._step._checked import Checked
from unifreeze_jax._step._parallel import alone
from unifreeze_jax._step._stepper import JaxStepper
from unifreeze_jax._view._tracing import run


class PrefixStepper(JaxStepper):
    """A stepper that has prefix runners. It keeps their cuts and digests for later fits."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # For the last few models and purposes that were cut, the halves for each form of batch.
        self._cuts: Callable[[Hashable], _Cuts] = lru_cache(8)(lambda key: {})
        self._digests = _Digests()

    def prefix(self, options: PrefixOptions) -> PrefixRunner:
        return GraphRunner(self, self._setup, options, self._split)

    def _split(self, work: Work, batch: Batch, purpose: Purpose) -> Split | NoCut:
        if any(unit.rows for unit in work.units):
            return NoCut("a cut would lose the faster lookup of trainable rows")
        values: list[Any] = [item.value for item in work.items]
        arrays = (value.get() for value in values)
        sharded = any(spans_processes(a) and not a.is_fully_replicated for a in arrays)
        if sharded and purpose == "evaluate":
            return NoCut("its values are sharded across processes")
        split = JaxSplit(self, work, purpose, self._cuts, self._digests)
        return split if split.serves(batch) else NO_PREFIX


class _Digests:
    """The digests of values. JAX's arrays never change, so each is read once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Callable[[], object], bytes]] = {}

    def of(self, value: Any) -> bytes:
        array, known = value.get(), self._known.get(value.identity)
        if known is None or known[0]() is not array or not isinstance(array, jax.Array):
            known = weakref.ref(array), array_digest(np.asarray(local(array)))
            self._known[value.identity] = known
        return known[1]


@dataclass(frozen=True)
class _Halves:
    prefix: Callable[[], Any]  # compiles it, which a run on a full cache may never need
    rest: Checked
    used: list[int]  # the places of the values that the prefix reads
    digest: bytes  # of its operations, constants and settings
    boundary: Boundary


_Cuts = dict[Hashable, _Halves | None]  # None for batches that have no frozen prefix


class JaxSplit(Split):
    """A jaxpr holds its shapes, so each shape of batch is traced and cut anew."""

    def __init__(
        self,
        stepper: JaxStepper,
        work: Work,
        purpose: Purpose,
        cuts: Callable[[Hashable], _Cuts],
        digests: _Digests,
    ) -> None:
        self._stepper, self._layer = stepper, work.layer
        self._items = work.items
        self._values: list[Any] = [item.value for item in work.items]
        self._training = purpose != "evaluate"
        self._inference = purpose == "inference"
        self._recipes: dict[bytes, bytes] = {}
        self._digested: dict[int, Any] = {}  # the arrays that those were made from
        # The halves take the values as arguments, so a later fit can use them again.
        forms = ((a.shape, a.dtype, getattr(a, "sharding", None)) for a in self._arrays())
        key = stepper.signature(), purpose, *forms
        self._halves = cuts(key)
        self._digests = digests

    def serves(self, batch: Batch) -> bool:
        leaves, treedef = jax.tree.flatten((batch.inputs, dict(batch.named)))
        forms = ((x.shape, x.dtype) if hasattr(x, "dtype") else x for x in leaves)
        size = batch.size
        key = _numeric_settings(), size, treedef, *forms
        if key not in self._halves:
            with compiling("Cutting the model"):
                self._halves[key] = self._cut(_inputs(batch), size)
        self._ready: Any = self._halves[key]
        return self._ready is not None

    def boundary(self) -> Boundary:
        return self._ready.boundary

    def current(self) -> bool:
        return all(self._values[place].get() is held for place, held in self._digested.items())

    def recipe(self, batch: Batch) -> bytes:
        halves = self._ready
        if halves.digest not in self._recipes:
            self._digested |= {place: self._values[place].get() for place in halves.used}
            values = (self._digests.of(self._values[place]) for place in halves.used)
            self._recipes[halves.digest] = joined_digest([halves.digest, *values])
        return self._recipes[halves.digest]

    def features(self, batch: Batch) -> list[Any]:
        arrays, inputs = self._arrays(), self._spread(_inputs(batch)).arrays
        return list(map(local, self._ready.prefix()([arrays[p] for p in self._ready.used], inputs)))

    def step(self, features: Sequence[Any], target: Any, rates: Sequence[float], seed: int) -> Any:
        return self._stepper.train(
            self._ready.rest, Batch(tuple(features), {}, target), rates, seed
        )

    def evaluate(self, features: Sequence[Any], target: Any) -> Any:
        batch = Batch(tuple(features), {}, target)
        return self._stepper.score(self._ready.rest, batch, self._values)

    def _arrays(self) -> list[Any]:
        if not self._training:
            return alone(self._values)
        return self._stepper.inward([value.get() for value in self._values])

    def _spread(self, packed: Packed) -> Packed:
        parallel = self._stepper.parallel
        return parallel.batch(packed, None) if parallel and self._training else packed

    def _cast(self, arrays: list[Any]) -> list[Any]:
        return self._stepper.cast(arrays) if self._training else arrays

    def _trace(
        self, packed: Packed, size: int, calls: DropoutCalls | None
    ) -> tuple[Graph, PyTreeDef]:
        """The model's graph, and the structure of its results."""
        call = self._stepper.run if self._training else run
        mark = calls.mark if calls else None
        moving = [place for place, item in enumerate(self._items) if is_moving(item)]

        def forward(arrays: list[jax.Array], seed: jax.Array | None, packed: Packed) -> Any:
            output, after = call(self._layer, arrays, packed.unpack(), seed, mark)
            return output, {place: after[place] for place in moving}

        arrays = jax.eval_shape(self._cast, self._arrays())
        seed = np.uint32(0) if self._training else None
        closed, shapes = jax.make_jaxpr(forward, return_shape=True)(arrays, seed, packed)
        return Graph(closed, self._items, self._training, size), jax.tree.structure(shapes)

    def _trace_and_find_dropout(
        self, packed: Packed, size: int
    ) -> tuple[Graph, PyTreeDef, frozenset[int]]:
        """`_trace` with all dropout on, and the calls in which it should be off."""
        if not self._inference:
            return *self._trace(packed, size, None), frozenset()
        calls = DropoutCalls()
        try:
            graph, structure = self._trace(packed, size, calls)
        except (TypeError, ValueError):
            # Marked layers differ in structure, so a tree map over several of them fails.
            graph, structure = self._trace(packed, size, None)
            warnings.warn(
                "The frozen prefix keeps its dropout: the model's call needs layers with dropout "
                "to have one structure, as when it stacks them. Stack them when it is made.",
                stacklevel=2,
            )
        return graph, structure, frozen_dropouts(graph, calls.paths)

    def _cut(self, packed: Packed, size: int) -> _Halves | None:
        graph, structure, off = self._trace_and_find_dropout(packed, size)
        if off:
            graph, structure = self._trace(packed, size, DropoutCalls(off))
        cut = graph.cut()
        values = graph.values_in(cut.prefix)
        if not values and not off:
            return None
        first = graph.part(cut.prefix, [*values, *graph.data], cut.edge)
        second = graph.part(cut.rest, [*graph.items, *graph.seeds, *cut.edge], graph.outputs)
        types = [var.aval.dtype for var in values]
        # An input that the batch shares reaches the rest as a copy in each example's row.
        shared = [not graph.has_rows(var) for var in cut.edge]

        def prefix(arrays: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
            edge = first(*(a.astype(t) for a, t in zip(arrays, types, strict=True)), *inputs)
            return [
                jnp.broadcast_to(array, (size, *array.shape)) if is_shared else array
                for array, is_shared in zip(edge, shared, strict=True)
            ]

        def rest(arrays: list[jax.Array], batch: Batch, seed: Any, adapt: object) -> Any:
            edge = [
                array[0] if is_shared else array
                for array, is_shared in zip(batch.inputs, shared, strict=True)
            ]
            seeds = [] if seed is None else [seed]
            output, moved = structure.unflatten(second(*arrays, *seeds, *edge))
            return output, [moved.get(place, array) for place, array in enumerate(arrays)]

        places = {var: place for place, var in enumerate(graph.items)}
        used, arrays = [places[var] for var in values], self._arrays()
        operands = [arrays[place] for place in used], self._spread(packed).arrays
        lowered = jax.jit(prefix, keep_unused=True).lower(*operands)
        return _Halves(
            cache(compiling("Compiling")(lowered.compile)),
            self._stepper.program(rest) if self._training else self._stepper.scorer(rest),
            used,
            joined_digest([graph.digest(cut), _numeric_settings()]),
            graph.boundary(cut),
        )


def _inputs(batch: Batch) -> Packed:
    return Packed.of(replace(batch, target=None))


def _numeric_settings() -> str:
    """What changes a graph's numbers by more than rounding. Each platform has its own precision."""
    config = jax.config
    return f"{jax.default_backend()} {config.jax_default_matmul_precision} {config.jax_enable_x64}"
