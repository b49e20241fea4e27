"""What a step costs, according to MXNet's profiler."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from unifreeze.backend import Cost, Meter, Value
from unifreeze_mxnet._family import parameters_in

_BULK = "MXNET_EXEC_BULK_EXEC_TRAIN"


class MxnetMeter(Meter):
    """MXNet counts no FLOPs, so the measure of work is the backward operators that ran."""

    def observe(self, native: Any, step: Callable[[], Any]) -> Cost:
        nd.waitall()
        # The profiler deletes the file that it is given, even a device. It writes none here.
        with TemporaryDirectory() as folder:
            mx.profiler.set_config(
                filename=f"{folder}/profile.json",
                profile_symbolic=True,
                profile_imperative=True,
                aggregate_stats=True,
                continuous_dump=False,
            )
        spy = patch.object(nd.CachedOp, "__init__", autospec=True, side_effect=nd.CachedOp.__init__)
        mx.profiler.set_state("run")
        try:
            with spy as made, _operators_apart():
                step()
        finally:
            mx.profiler.set_state("stop")
            report = json.loads(mx.profiler.dumps(reset=True, format="json"))
        ran = report["Time"].get("operator", {})
        operators = sum(entry["Count"] for name, entry in ran.items() if "_backward" in name)
        grads = (grad for parameter in parameters_in(native) for grad in parameter._grad or ())
        size = sum(grad.size * np.dtype(grad.dtype).itemsize for grad in grads)
        return Cost(operators, "backward operators", int(size), made.call_count)

    def wait(self, values: Sequence[Value]) -> None:
        nd.waitall()


@contextmanager
def _operators_apart() -> Iterator[None]:
    """A static graph runs its operators in bulks, whose names the profiler cuts short.

    It settles its bulks once for each executor. An extra forward pass keeps the usual executor
    busy, so the step gets a spare one, and later steps run as they did.
    """
    call, backward, busy = nd.CachedOp.__call__, nd.NDArray.backward, []

    def call_on_spare(*args: Any, **options: Any) -> Any:
        if autograd.is_recording():
            busy.append(call(*args, **options))
        return call(*args, **options)

    def backward_apart(*args: Any, **options: Any) -> None:
        # The engine's threads read the environment, and crash if it changes under them.
        nd.waitall()
        with patch.dict(os.environ, {_BULK: "0"}):
            try:
                backward(*args, **options)
            finally:
                nd.waitall()

    with (
        patch.object(nd.CachedOp, "__call__", call_on_spare),
        patch.object(nd.NDArray, "backward", backward_apart),
    ):
        yield
    nd.waitall()
