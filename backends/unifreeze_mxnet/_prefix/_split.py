"""A model cut after its frozen prefix."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from mxnet import nd

from unifreeze.backend import Batch, Request, Split, Work
from unifreeze.backend.bundled import NO_FASTER_KERNEL, NO_PREFIX, compiling, joined_digest
from unifreeze_mxnet._arrays import content_digest
from unifreeze_mxnet._step._program import Program, Programs
from unifreeze_mxnet._step._stepper import MxnetStepper
from unifreeze_mxnet._step._tracing import input_arrays


def split_model(stepper: MxnetStepper, work: Work, batch: Batch, request: Request) -> Split | str:
    if isinstance(traced := stepper.graph(batch, request.purpose), str):
        return traced
    split = MxnetSplit(stepper, request)
    if not split.serves(batch):
        return NO_PREFIX
    if not (request.needed or (split.ready.prefix and split.ready.fused)):
        return NO_FASTER_KERNEL
    return split


class MxnetSplit(Split):
    """A fused convolution keeps the shapes of its first call, so each shape has its program."""

    ready: Program

    def __init__(self, stepper: MxnetStepper, request: Request) -> None:
        self._stepper, self._purpose = stepper, request.purpose
        self._programs = Programs(
            compiling("Cutting the model")(partial(stepper.compile, request=request))
        )
        self._digests: dict[str, tuple[Any, bytes]] = {}  # of the values that any prefix reads

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        fused = any(program.fused for program in self._programs.known.values())
        return fused * [
            "Frozen norms, sums and activations are fused into their convolutions. "
            "That was timed as fastest here."
        ]

    def serves(self, batch: Batch) -> bool:
        if isinstance(traced := self._stepper.graph(batch, self._purpose), str):
            return False
        if self._stepper.tracer.has_code and not self.current():  # that code may just have written
            return False
        self.ready = self._programs.get(traced, replace(batch, target=None))
        for name in self.ready.frozen.keys() - self._digests.keys():
            self._digests[name] = (array := self.ready.frozen[name]), content_digest(array)
        return bool(self.ready.frozen)

    def current(self) -> bool:
        return all(content_digest(array) == digest for array, digest in self._digests.values())

    def recipe(self, batch: Batch) -> bytes:
        values = b"".join(self._digests[name][1] for name in self.ready.frozen)
        return joined_digest([self.ready.text, values])

    def features(self, batch: Batch) -> list[Any]:
        return self.ready.features(input_arrays(self._stepper.feeder(replace(batch, target=None))))

    def step(self, features: Sequence[Any], target: Any, rates: Sequence[float], seed: int) -> Any:
        return self._stepper.train(*self._arguments(features, target), rates, seed)

    def evaluate(self, features: Sequence[Any], target: Any) -> Any:
        return self._stepper.score(*self._arguments(features, target))

    def _arguments(self, features: Sequence[Any], target: Any) -> tuple[Program, Any, Any, Any]:
        feeder = self._stepper.feeder
        arrays = [
            nd.array(array, feeder.context, array.dtype) if isinstance(array, np.ndarray) else array
            for array in features
        ]
        return self.ready, arrays, feeder.target(target), target
