"""A model cut after its frozen prefix, for one `fit`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import nd

from unifreeze.backend import Batch, Request, Split, Work, map_leaves
from unifreeze.backend.bundled import NO_FASTER_KERNEL, NO_PREFIX
from unifreeze_mxnet._step._program import Program, Programs
from unifreeze_mxnet._step._stepper import MxnetStepper
from unifreeze_mxnet._step._tracing import input_arrays


def split_model(stepper: MxnetStepper, work: Work, batch: Batch, request: Request) -> Split | str:
    programs = Programs(lambda fed: stepper.compile(fed, request))
    first = programs.get(stepper.feeder(batch))
    if isinstance(first, str):
        return first
    if not first.prefix_size:
        return NO_PREFIX
    if not (request.needed or first.fused):
        return NO_FASTER_KERNEL
    return MxnetSplit(stepper, programs, first)


class MxnetSplit(Split):
    """A fused convolution keeps the shapes of its first call, so each shape has its program."""

    def __init__(self, stepper: MxnetStepper, programs: Programs, first: Program) -> None:
        self._stepper, self._programs, self._first = stepper, programs, first
        self._by_size = {first.size: first}
        if first.fused:
            self.notes = [
                "Frozen norms, sums and activations are fused into their convolutions. "
                "That was timed as fastest here."
            ]

    def serves(self, batch: Batch) -> bool:
        program = self._programs.get(self._stepper.feeder(batch))
        if isinstance(program, str) or program.edge != self._first.edge:
            return False
        self._by_size[program.size] = program
        return True

    def features(self, batch: Batch) -> list[Any]:
        inputs = input_arrays(self._stepper.feeder(batch))
        return self._by_size[len(next(iter(inputs.values())))].features(inputs)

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
        return self._by_size[len(arrays[0])], arrays, map_leaves(feeder.convert, target), target
