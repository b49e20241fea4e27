"""A model cut after its frozen prefix."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

import numpy as np
from mxnet import nd
from numpy.typing import NDArray

from unifreeze._digests import joined_digest
from unifreeze.backend import (
    Batch,
    Boundary,
    Cause,
    GraphRunner,
    NoCut,
    PrefixOptions,
    PrefixRunner,
    Purpose,
    Split,
    Work,
)
from unifreeze.backend._cut import NO_PREFIX
from unifreeze.backend._meter import compiling
from unifreeze_mxnet._prefix._contents import Contents
from unifreeze_mxnet._prefix._cutting import CutModel, cut_model
from unifreeze_mxnet._step._program import Programs
from unifreeze_mxnet._step._stepper import MxnetStepper
from unifreeze_mxnet._step._tracing import Traced, input_arrays

_BY_RULES = (Cause.MIXING, Cause.UNKNOWN)


class PrefixStepper(MxnetStepper):
    """A stepper that has prefix runners. It keeps their cuts for later fits under one policy."""

    def configure(self, work: Work) -> None:
        super().configure(work)
        self._cuts: dict[Purpose, Programs[CutModel]] = {}

    def prefix(self, options: PrefixOptions) -> PrefixRunner:
        return GraphRunner(self, self._setup, options, self._split)

    def _split(self, work: Work, batch: Batch, purpose: Purpose) -> Split | NoCut:
        if isinstance(traced := self.graph(batch, purpose), str):
            return NoCut(traced)
        cuts = self._cuts.setdefault(purpose, Programs(partial(self._cut, work, purpose)))
        split = MxnetSplit(self, purpose, cuts)
        if split.serves(batch):
            return split
        stop = split.boundary().stop
        if stop is None or stop.cause not in _BY_RULES:
            return NO_PREFIX
        unknown = "is not known to keep examples apart"
        return NoCut(f"{stop.name} comes before any frozen layer, and {unknown}")

    def _cut(self, work: Work, purpose: Purpose, traced: Traced, batch: Batch) -> CutModel:
        with compiling("Cutting the model"):
            return cut_model(self.bind(traced, batch, purpose), work, purpose, batch.size)


class MxnetSplit(Split):
    """A static graph keeps the shapes of its first call, so each shape of batch has its own cut."""

    _ready: CutModel

    def __init__(self, stepper: MxnetStepper, purpose: Purpose, cuts: Programs[CutModel]) -> None:
        self._stepper, self._purpose, self._cuts = stepper, purpose, cuts
        self._shared: list[nd.NDArray] = []
        self._contents: dict[str, Contents] = {}  # of what any prefix reads

    def serves(self, batch: Batch) -> bool:
        if isinstance(traced := self._stepper.graph(batch, self._purpose), str):
            return False
        if self._stepper.tracer.has_code and not self.current():  # that code may just have written
            return False
        self._ready = ready = self._cuts.get(traced, replace(batch, target=None))
        inputs = self._inputs(batch) if ready.shared else {}
        self._shared = [inputs[name] for name in ready.shared]
        for name in ready.frozen.keys() - self._contents.keys():
            self._contents[name] = Contents(ready.frozen[name])
        return bool(ready.frozen) or self._changes_modes()

    def boundary(self) -> Boundary:
        return self._ready.boundary

    def current(self) -> bool:
        return all(contents.unchanged() for contents in self._contents.values())

    def recipe(self, batch: Batch) -> bytes:
        recipe = self._ready.recipe
        digests = [self._contents[name].digest for name in recipe.values]
        return joined_digest([recipe.text, *digests])

    def features(self, batch: Batch) -> list[nd.NDArray]:
        arrays = self._ready.program.features(self._inputs(batch))
        pairs = zip(self._ready.features, arrays, strict=True)
        return [feature.to_rows(array) for feature, array in pairs]

    def to_numpy(self, array: object) -> NDArray[np.generic]:
        return array.asnumpy() if isinstance(array, nd.NDArray) else np.asarray(array)

    def step(
        self, features: Sequence[Any], target: Any, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        arrays, fed = self._for_rest(features), self._stepper.feeder.target(target)
        return self._stepper.train(self._ready.program, arrays, fed, target, rates, seed)

    def evaluate(self, features: Sequence[Any], target: Any) -> tuple[float, NDArray[Any] | None]:
        arrays, fed = self._for_rest(features), self._stepper.feeder.target(target)
        return self._stepper.score(self._ready.program, arrays, fed, target)

    def _changes_modes(self) -> bool:
        """Whether frozen layers run as at inference, which they must even if none can be cached."""
        stop = self._ready.boundary.stop
        ended_by_rules = stop is not None and stop.cause in _BY_RULES
        return self._purpose == "inference" and (self._ready.quieted > 0 or ended_by_rules)

    def _inputs(self, batch: Batch) -> dict[str, nd.NDArray]:
        return input_arrays(self._stepper.feeder(replace(batch, target=None)))

    def _for_rest(self, features: Sequence[Any]) -> list[nd.NDArray]:
        """The arrays at the edge as the graph holds them, and then the shared inputs."""
        arrays = []
        for feature, rows in zip(self._ready.features, features, strict=True):
            if isinstance(rows, np.ndarray):
                rows = nd.array(rows, self._stepper.feeder.context, rows.dtype)
            arrays.append(feature.from_rows(rows))
        return arrays + self._shared
