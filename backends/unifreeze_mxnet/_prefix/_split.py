"""A model cut after its frozen prefix."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

import numpy as np
from mxnet import nd
from numpy.typing import NDArray

from unifreeze.backend import Batch, Boundary, Cause, Purpose, Request, Split, Work, leaves_in
from unifreeze.backend.bundled import NO_PREFIX, compiling, joined_digest
from unifreeze_mxnet._prefix._contents import Contents
from unifreeze_mxnet._prefix._cutting import CutModel, cut_model
from unifreeze_mxnet._step._program import Programs
from unifreeze_mxnet._step._stepper import MxnetStepper
from unifreeze_mxnet._step._tracing import Traced, input_arrays

_BY_RULES = (Cause.MIXING, Cause.UNKNOWN)


def split_model(stepper: MxnetStepper, work: Work, batch: Batch, request: Request) -> Split | str:
    if isinstance(traced := stepper.graph(batch, request.purpose), str):
        return traced
    split = MxnetSplit(stepper, work, request.purpose)
    if split.serves(batch):
        return split
    stop = split.boundary().stop
    if stop is not None and stop.cause in _BY_RULES:
        return f"{stop.name} comes before any frozen layer, and is not known to keep examples apart"
    return NO_PREFIX


class MxnetSplit(Split):
    """A static graph keeps the shapes of its first call, so each shape of batch has its own cut."""

    _ready: CutModel

    def __init__(self, stepper: MxnetStepper, work: Work, purpose: Purpose) -> None:
        self._stepper, self._purpose = stepper, purpose
        cut = partial(_cut, stepper, work, purpose)
        self._cuts: Programs[CutModel] = stepper.cuts.setdefault(purpose, Programs(cut))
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


def _cut(
    stepper: MxnetStepper, work: Work, purpose: Purpose, traced: Traced, batch: Batch
) -> CutModel:
    with compiling("Cutting the model"):
        return cut_model(stepper.bind(traced, batch, purpose), work, purpose, _size_of(batch))


def _size_of(batch: Batch) -> int:
    """The number of examples as the core counts it: by the first array, and nested ones last."""
    given = (*batch.inputs, *batch.named.values())
    shapes = (getattr(leaf, "shape", ()) for leaf in (*given, *leaves_in(given)))
    return next((int(shape[0]) for shape in shapes if shape), 1)
