"""What a step costs, according to MXNet's profiler."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

from unifreeze.backend import Cost, Held, Meter, Profile, Value, leaves_in
from unifreeze_mxnet._arrays import InputCaster
from unifreeze_mxnet._bench._operations import around_backward, profile, profiling
from unifreeze_mxnet._family import parameters_in

_BULK = "MXNET_EXEC_BULK_EXEC_TRAIN"


class MxnetMeter(Meter):
    """MXNet counts no FLOPs, so the measure of work is the backward operators that ran."""

    def observe(self, native: Any, step: Callable[[], Any]) -> Cost:
        trainers, update, held = set(), gluon.Trainer._update, {}

        def note_gradients() -> None:
            held.update(
                {p: [_held(p, g) for g in p._grad] for p in parameters_in(native) if p._grad}
            )

        def noting(trainer: Any, *args: Any, **options: Any) -> None:
            trainers.add(trainer)
            note_gradients()  # a step may go on to freeze what it has just updated
            update(trainer, *args, **options)

        with TemporaryDirectory() as folder:
            try:
                with (
                    profiling(Path(folder, "p"), profile_symbolic=True, profile_imperative=True),
                    patch.object(
                        nd.CachedOp, "__init__", autospec=True, side_effect=nd.CachedOp.__init__
                    ) as made,
                    patch.object(gluon.Trainer, "_update", noting),
                    _operators_apart(),
                ):
                    step()
            finally:
                report = json.loads(mx.profiler.dumps(reset=True, format="json"))
        ran = report["Time"].get("operator", {})
        operators = sum(entry["Count"] for name, entry in ran.items() if "_backward" in name)
        note_gradients()
        grads = [grad for each in held.values() for grad in each]
        state = [
            _held(trainer._params[index], array)
            for trainer in trainers
            for updater in trainer._updaters
            for index, slots in updater.states.items()
            for array in leaves_in(slots)
            if isinstance(array, nd.NDArray)
        ]
        size, state_or_none = sum(grad.nbytes for grad in grads), state if trainers else None
        return Cost(operators, "backward operators", size, made.call_count, grads, state_or_none)

    def profile(self, native: Any, step: Callable[[], Any]) -> Profile:
        return profile(step, InputCaster(native).context)

    def wait(self, values: Sequence[Value]) -> None:
        nd.waitall()


def _held(parameter: Any, array: Any) -> Held:
    return Held(id(parameter), array.shape, math.prod(array.shape) * np.dtype(array.dtype).itemsize)


@contextmanager
def _operators_apart() -> Iterator[None]:
    """A static graph runs its operators in bulks, whose names the profiler cuts short.

    It settles its bulks once for each executor. An extra forward pass keeps the usual executor
    busy, so the step gets a spare one, and later steps run as they did.
    """
    call, busy = nd.CachedOp.__call__, []

    def call_on_spare(*args: Any, **options: Any) -> Any:
        if autograd.is_recording():
            busy.append(call(*args, **options))
        return call(*args, **options)

    @contextmanager
    def apart() -> Iterator[None]:
        # The engine's threads read the environment, and crash if it changes under them.
        nd.waitall()
        with patch.dict(os.environ, {_BULK: "0"}):
            try:
                yield
            finally:
                nd.waitall()

    with patch.object(nd.CachedOp, "__call__", call_on_spare), around_backward(apart):
        yield
    nd.waitall()
