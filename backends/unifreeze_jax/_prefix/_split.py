"""A model cut after its frozen prefix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np
from flax import nnx

from unifreeze.backend import Batch, Request, Split, Work
from unifreeze.backend.bundled import NO_PREFIX, array_digest, compiling, joined_digest
from unifreeze_jax._arrays import Packed, is_array
from unifreeze_jax._peers import local, spans_processes
from unifreeze_jax._prefix._cutting import Graph
from unifreeze_jax._step._checked import Checked
from unifreeze_jax._step._parallel import alone
from unifreeze_jax._step._stepper import JaxStepper
from unifreeze_jax._view._tracing import run, streams_in
from unifreeze_jax._view._view import module_of, modules_in


def split_model(stepper: JaxStepper, work: Work, batch: Batch, request: Request) -> Split | str:
    if not request.needed:
        return "XLA already fuses the frozen prefix and keeps no graph for it"
    if any(unit.rows for unit in work.units):
        return "a cut would lose the faster lookup of trainable rows"
    values: list[Any] = [item.value for item in work.items]
    apart = any(spans_processes(a := v.get()) and not a.is_fully_replicated for v in values)
    if apart and request.purpose == "evaluate":
        return "its values are sharded across processes"
    split = JaxSplit(stepper, work, request)
    if not split.serves(batch):
        return NO_PREFIX
    return split


@dataclass(frozen=True)
class _Halves:
    prefix: Callable[[], Any]  # compiles it, which a run on a full cache never needs
    rest: Checked
    used: list[int]  # the places of the values that the prefix reads
    text: bytes  # a digest of its operations and constants


class JaxSplit(Split):
    """A jaxpr holds its shapes, so each shape of batch is traced and cut anew."""

    def __init__(self, stepper: JaxStepper, work: Work, request: Request) -> None:
        self._stepper, self._layer = stepper, work.layer
        self._values: list[Any] = [item.value for item in work.items]
        self._training = request.purpose != "evaluate"
        self._inference = request.purpose == "inference"
        self._free = stepper.layout.trainable + stepper.layout.moving
        self._quiet: list[bool] = []  # for each random stream, whether its dropout is off
        self._recipes: dict[bytes, bytes] = {}
        self._digested: dict[int, Any] = {}  # the arrays that those were made from
        # The halves take the values as arguments, so a later fit can use them again.
        forms = ((a.shape, a.dtype, getattr(a, "sharding", None)) for a in self._arrays())
        key = stepper.signature(), request.purpose, *forms
        self._halves: dict[Any, _Halves | None] = stepper.cuts(key)

    def serves(self, batch: Batch) -> bool:
        leaves, treedef = jax.tree.flatten((batch.inputs, dict(batch.named)))
        form = treedef, *((x.shape, x.dtype) if hasattr(x, "dtype") else x for x in leaves)
        if form not in self._halves:
            with compiling("Cutting the model"):
                self._halves[form] = self._cut(_inputs(batch))
        self._ready: Any = self._halves[form]
        return self._ready is not None

    def current(self) -> bool:
        return all(self._values[place].get() is held for place, held in self._digested.items())

    def recipe(self, batch: Batch) -> bytes:
        halves = self._ready
        if halves.text not in self._recipes:
            self._digested |= {place: self._values[place].get() for place in halves.used}
            values = (self._stepper.digest(self._values[place]) for place in halves.used)
            self._recipes[halves.text] = joined_digest([halves.text, *values])
        return self._recipes[halves.text]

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

    def _trace(self, packed: Packed, seed: Any) -> Graph:
        def forward(arrays: Any, seed: Any, packed: Packed) -> Any:
            call = self._stepper.run if self._training else run
            return call(self._layer, arrays, packed.unpack(), seed, self._silence)

        return Graph(forward, jax.eval_shape(self._cast, self._arrays()), seed, packed)

    def _silence(self, model: Any) -> None:
        quiet = {id(s) for s, off in zip(streams_in(model), self._quiet, strict=False) if off}
        for module in modules_in(model) if quiet else ():
            own = [m for m in vars(module).values() if isinstance(m, nnx.Rngs | nnx.RngStream)]
            streams = {id(stream) for stream in streams_in(own)}
            if "deterministic" in vars(module) and streams and streams <= quiet:
                module.deterministic = True

    def _cut(self, packed: Packed) -> _Halves | None:
        if self._inference and not self._quiet:
            seeds = [np.uint32(0)] * len(streams_in(module_of(self._layer)))
            self._quiet = self._trace(packed, seeds).seeds_in_prefix(self._free)
        graph = self._trace(packed, np.uint32(0) if self._training else None)
        cut = graph.cut(self._free, len(packed.arrays[0]))
        inside = set(cut.prefix)
        if not (used := [place for place, var in enumerate(graph.arrays) if var in inside]):
            return None
        first = graph.part(cut.prefix, [*(graph.arrays[p] for p in used), *graph.data], cut.edge)
        second = graph.part(cut.rest, [*graph.arrays, *graph.seeds, *cut.edge], graph.outputs)

        def rest(arrays: list[Any], batch: Batch, seed: Any, adapt: Any) -> Any:
            seeds = [] if seed is None else [seed]
            return graph.treedef.unflatten(second(*arrays, *seeds, *batch.inputs))

        def prefix(arrays: list[Any], inputs: list[Any]) -> Any:
            types = (graph.arrays[place].aval.dtype for place in used)
            return first(*(a.astype(t) for a, t in zip(arrays, types, strict=True)), *inputs)

        arrays = self._arrays()
        operands = [arrays[place] for place in used], self._spread(packed).arrays
        lowered = jax.jit(prefix, keep_unused=True).lower(*operands)
        held = (
            array for var, array in graph.constants.items() if var in inside and is_array(array)
        )
        return _Halves(
            cache(compiling("Compiling")(lowered.compile)),
            self._stepper.program(rest) if self._training else self._stepper.scorer(rest),
            used,
            joined_digest([lowered.as_text(), *(array_digest(np.asarray(a)) for a in held)]),
        )


def _inputs(batch: Batch) -> Packed:
    return Packed.of(replace(batch, target=None))
