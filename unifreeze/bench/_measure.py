"""`measure`: one step of the user's own loop."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from unifreeze._block import Block, require_block
from unifreeze._errors import UnifreezeError
from unifreeze._training._train_state import TrainState, step_listeners
from unifreeze.backend import snapshot
from unifreeze.bench._counts import Counts, count, count_loop, counting, meter_for
from unifreeze.bench._result import (
    Result,
    Row,
    Side,
    counterparts,
    describe_machine,
    held_to,
    read_result,
)
from unifreeze.bench._statistics import require_share
from unifreeze.bench._timing import Question, time_interleaved, warm_up

_SECONDS = 10.0
_STEP, _REFERENCE, _TWIN = "step", "reference", "control"


def measure(
    step: Callable[..., object],
    *args: object,
    block: Block,
    reference: Callable[..., object] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    tolerance: float = 0.05,
) -> Result:
    """Count what one step of your own loop costs, and time it against another if you give one.

    The result is like that of `compare`. The step is a regression if its frozen values cost
    gradients, optimizer state or a backward pass that nothing trainable needs, if it keeps
    compiling, if a count is above the baseline's, or if it is slower than the reference.

    Args:
        step: Called several times as `step(*args)`, so it trains the model. On JAX it must be
            traceable, unless it steps a `Trainer`.
        args: Its arguments, such as the batch.
        block: The model that it trains, which says what is frozen.
        reference: Another step that takes the same arguments. Without one, nothing is timed.
        baseline: A file that an earlier result saved. Its counts are compared.
        tolerance: By what share work and memory may exceed the baseline's, and the time the
            reference's.
    """
    _check(step, block, reference)
    require_share(tolerance)
    saved = None if baseline is None else read_result(baseline)
    if saved is not None:
        counterparts(saved, {_STEP: block.engine})
    counts = _count(block, step, args)
    if not (counts.work or counts.forward_work or counts.peak_tensor_bytes):
        raise UnifreezeError(
            f"The step did no work on {block.engine}, the engine of the block. Pass a function "
            "that runs the forward pass, the backward pass and the update of that model."
        )
    subject = Side(_STEP, work=counts.work)
    row = Row(_STEP, block.engine, subject, Side(""), counts=counts, faults=tuple(counts.faults()))
    if saved is not None:  # before it is timed, since time is judged against the reference only
        (row,) = held_to(Result((row,)), saved, tolerance).rows
    if reference is not None:
        steps = {_TWIN: reference, _REFERENCE: reference, _STEP: step}
        sides = {
            name: warm_up(name, partial(_Calls, block, f, args), memory=False)
            for name, f in steps.items()
        }
        question = Question(_STEP, _REFERENCE, 1 + tolerance)
        variants = {name: side.variant() for name, side in sides.items()}
        times = time_interleaved(variants, [question], (_TWIN, _REFERENCE), _SECONDS)
        row = replace(
            row,
            subject=Side(_STEP, times.median(_STEP), work=counts.work),
            reference=Side(_REFERENCE, times.median(_REFERENCE)),
            limit=question.limit,
            ratio=times.ratio(_STEP, _REFERENCE),
            control=times.ratio(_TWIN, _REFERENCE),
        )
    return Result((row,), describe_machine({block.engine: block._place.backend.version}))


class _Calls:
    def __init__(self, block: Block, step: Callable[..., object], args: Sequence[object]) -> None:
        self._meter = meter_for(block.engine)
        self._step, self._args = step, args
        self._values = [item.value for item in snapshot(block)[1]]

    def sample(self, repeats: int) -> float:
        seconds = 0.0
        for _ in range(repeats):
            call = self._meter.bind(self._step, self._args)
            start = time.perf_counter()
            call()
            self._meter.wait(self._values)
            seconds += time.perf_counter() - start
        return seconds / repeats


def _count(block: Block, step: Callable[..., object], args: Sequence[object]) -> Counts:
    """Counts a step, through its `Trainer` if it runs one.

    A Trainer holds its optimizer state itself, and on JAX cannot be traced.
    """

    def call() -> object:
        return meter_for(block.engine).bind(step, args)()

    stepped: list[TrainState] = []
    step_listeners.append(stepped.append)
    try:
        with counting():
            call()  # which makes the optimizer's state
            of_first_call = set(stepped)
            call()  # and this what depends on that
    finally:
        step_listeners.remove(stepped.append)
    train_states = list(dict.fromkeys(stepped))
    if not train_states:
        return count_loop(block, step, args)
    if len(of_first_call) > 1:
        raise UnifreezeError("The step runs several Trainers. Measure each one's step alone.")
    if len(train_states) > 1:
        raise UnifreezeError(
            "The step makes a new Trainer at each call. Make it once, outside the step, as in "
            "trainer = uf.Trainer(block), and measure lambda: trainer.fit(data)."
        )
    return count(Block(train_states[0].place), train_states[0], call, detour=False)


def _check(step: object, block: object, reference: object) -> None:
    require_block(block, "measure")
    for name, given in (("step", step), ("reference", step if reference is None else reference)):
        if not callable(given):
            raise UnifreezeError(
                f"{name} must be a function, not a {type(given).__name__}. Pass it uncalled, "
                "as in measure(train_step, x, y, block=block)."
            )
