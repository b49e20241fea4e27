"""What a step costs, according to MXNet's profiler."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

from unifreeze.backend import Cost, Held, Item, Meter, Profile, Value, leaves_in
from unifreeze_mxnet._arrays import InputCaster
from unifreeze_mxnet._bench._by_value import ValueTracker
from unifreeze_mxnet._bench._operations import around_backward, patched, profile, profiling
from unifreeze_mxnet._family import parameters_in

_BULK = "MXNET_EXEC_BULK_EXEC_TRAIN"


class MxnetMeter(Meter):
    """Measures work in the backward operators that ran, since MXNet counts no FLOPs."""

    def __init__(self, items: Sequence[Item] = ()) -> None:
        self._items = items

    def knowing(self, items: Sequence[Item]) -> Meter:
        return MxnetMeter(items)

    def observe(self, native: gluon.Block, step: Callable[[], object]) -> Cost:
        trainers: set[gluon.Trainer] = set()
        held: dict[gluon.Parameter, list[Held]] = {}
        compilations = 0
        plain_update = gluon.Trainer._update
        plain_compile = nd.CachedOp.__init__

        def note_gradients() -> None:
            for parameter in parameters_in(native):
                if parameter._grad:
                    held[parameter] = [_held(parameter, grad) for grad in parameter._grad]

        def update(trainer: gluon.Trainer, *args: object, **options: object) -> None:
            trainers.add(trainer)
            note_gradients()  # a step may go on to freeze what it has just updated
            plain_update(trainer, *args, **options)

        def compile_graph(*args: object, **options: object) -> None:
            nonlocal compilations
            compilations += 1
            plain_compile(*args, **options)

        with TemporaryDirectory() as folder:
            try:
                with (
                    profiling(Path(folder, "p"), profile_symbolic=True, profile_imperative=True),
                    patched(nd.CachedOp, "__init__", compile_graph),
                    patched(gluon.Trainer, "_update", update),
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
        size = sum(grad.nbytes for grad in grads)
        unit = "backward operators"
        return Cost(operators, unit, size, compilations, grads, state if trainers else None)

    def profile(self, native: gluon.Block, step: Callable[[], object]) -> Profile:
        return profile(step, InputCaster(native).context, ValueTracker(self._items))

    def observe_loop(
        self, native: gluon.Block, step: Callable[..., object], args: Sequence[object]
    ) -> tuple[Cost, Profile]:
        call = partial(step, *args)
        cost = self.observe(native, call)
        tracker = ValueTracker(self._items)
        for array in leaves_in(args):
            if isinstance(array, nd.NDArray) and array.grad is not None:
                tracker.note_marked(array)
        return cost, profile(call, InputCaster(native).context, tracker)

    def wait(self, values: Sequence[Value]) -> None:
        nd.waitall()


def _held(parameter: gluon.Parameter, array: nd.NDArray) -> Held:
    return Held(id(parameter), array.shape, math.prod(array.shape) * np.dtype(array.dtype).itemsize)


@contextmanager
def _operators_apart() -> Iterator[None]:
    """Keeps a static graph from running its operators in bulks, whose names the profiler cuts.

    It settles its bulks once for each executor. An extra forward pass keeps the usual executor
    busy, so the step gets a spare one, and later steps run as they did.
    """
    call = nd.CachedOp.__call__
    busy = []

    def call_on_spare(*args: object, **options: object) -> object:
        if autograd.is_recording():
            busy.append(call(*args, **options))
        return call(*args, **options)

    with patched(nd.CachedOp, "__call__", call_on_spare), around_backward(_without_bulks):
        yield
    nd.waitall()


@contextmanager
def _without_bulks(arguments: object) -> Iterator[None]:
    nd.waitall()  # the engine's threads read the environment, and crash if it changes under them
    before = os.environ.get(_BULK)
    os.environ[_BULK] = "0"
    try:
        yield
    finally:
        try:
            nd.waitall()  # which raises what an operator has raised
        finally:
            if before is None:
                del os.environ[_BULK]
            else:
                os.environ[_BULK] = before
