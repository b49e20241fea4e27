"""What a step costs, according to MXNet's profiler."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import mxnet as mx
import numpy as np

from unifreeze.backend import Cost, Meter, Value
from unifreeze_mxnet._family import parameters_in


class MxnetMeter(Meter):
    """MXNet counts no FLOPs, so the measure of work is the backward operators that ran."""

    def observe(self, native: Any, step: Callable[[], Any]) -> Cost:
        mx.nd.waitall()
        mx.profiler.set_config(
            filename=os.devnull,
            profile_symbolic=True,
            profile_imperative=True,
            aggregate_stats=True,
            continuous_dump=False,
        )
        make = mx.nd.CachedOp.__init__
        mx.profiler.set_state("run")
        try:
            with patch.object(mx.nd.CachedOp, "__init__", autospec=True, side_effect=make) as made:
                step()
            mx.nd.waitall()
        finally:
            mx.profiler.set_state("stop")
            report = json.loads(mx.profiler.dumps(reset=True, format="json"))
        # Operators that the engine runs in bulk share one entry, which lists all their names.
        ran = report["Time"].get("operator", {})
        operators = sum(name.count("_backward") * entry["Count"] for name, entry in ran.items())
        grads = (grad for parameter in parameters_in(native) for grad in parameter._grad or ())
        size = sum(grad.size * np.dtype(grad.dtype).itemsize for grad in grads)
        return Cost(operators, "backward operators", int(size), made.call_count)

    def wait(self, values: Sequence[Value]) -> None:
        mx.nd.waitall()
