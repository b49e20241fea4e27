"""A model cut after its frozen prefix, for one `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from unifreeze.backend import Batch, Request, Split, Work
from unifreeze.backend.bundled import NO_PREFIX
from unifreeze_jax._arrays import Packed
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
    prefix: Any
    rest: Checked
    edge: list[Any]  # the shape and type of one example's features


class JaxSplit(Split):
    """A jaxpr holds its shapes, so each shape of batch is traced and cut anew."""

    def __init__(self, stepper: JaxStepper, work: Work, request: Request) -> None:
        self._stepper, self._layer = stepper, work.layer
        self._values: list[Any] = [item.value for item in work.items]
        self._training = request.purpose != "evaluate"
        self._inference = request.purpose == "inference"
        self._free = stepper.layout.trainable + stepper.layout.moving
        self._quiet: list[bool] = []  # for each random stream, whether its dropout is off
        self._by_size: dict[int, _Halves] = {}
        self._first: _Halves | None = None
        # The halves take the values as arguments, so a later fit can use them again.
        forms = ((a.shape, a.dtype, getattr(a, "sharding", None)) for a in self._arrays())
        key = stepper.signature(), request.purpose, *forms
        self._halves: dict[Any, _Halves | None] = stepper.cuts(key)

    def serves(self, batch: Batch) -> bool:
        packed = _inputs(batch)
        form = packed.sizes(), *(array.dtype for array in packed.arrays)
        if form not in self._halves:
            self._halves[form] = self._cut(packed)
        halves = self._halves[form]
        first = self._first = self._first or halves
        if halves is None or first is None or halves.edge != first.edge:
            return False
        self._by_size[len(packed.arrays[0])] = halves
        return True

    def features(self, batch: Batch) -> list[Any]:
        packed = self._spread(_inputs(batch))
        features = self._by_size[len(packed.arrays[0])].prefix(self._arrays(), packed.arrays)
        return list(map(local, features))

    def step(self, features: Sequence[Any], target: Any, rates: Sequence[float], seed: int) -> Any:
        rest = self._by_size[len(features[0])].rest
        return self._stepper.train(rest, Batch(tuple(features), {}, target), rates, seed)

    def evaluate(self, features: Sequence[Any], target: Any) -> Any:
        rest = self._by_size[len(features[0])].rest
        return self._stepper.score(rest, Batch(tuple(features), {}, target), self._values)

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
            return run(self._layer, arrays, packed.unpack(), seed, self._silence)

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
        if set(graph.arrays).isdisjoint(cut.prefix):
            return None
        first = graph.part(cut.prefix, [*graph.arrays, *graph.data], cut.edge)
        second = graph.part(cut.rest, [*graph.arrays, *graph.seeds, *cut.edge], graph.outputs)

        def rest(arrays: list[Any], batch: Batch, seed: Any, adapt: Any) -> Any:
            seeds = [] if seed is None else [seed]
            return graph.treedef.unflatten(second(*arrays, *seeds, *batch.inputs))

        prefix = jax.jit(lambda arrays, inputs: first(*self._cast(arrays), *inputs))
        return _Halves(
            prefix.lower(self._arrays(), self._spread(packed).arrays).compile(),
            self._stepper.program(rest) if self._training else self._stepper.scorer(rest),
            [(var.aval.shape[1:], var.aval.dtype) for var in cut.edge],
        )


def _inputs(batch: Batch) -> Packed:
    return Packed.of(replace(batch, target=None))
