"""`compare`: each of a user's policies against training everything."""

import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import partial

from unifreeze._block import Block, require_block
from unifreeze._errors import PolicyError, UnifreezeError
from unifreeze._policy._policy import Policy
from unifreeze._training._trainer import Trainer
from unifreeze.backend._step import Loss
from unifreeze.bench._counts import Counts, count, counting, meter_for, waiter
from unifreeze.bench._result import (
    Result,
    Row,
    counterparts,
    describe_machine,
    held_to,
    read_result,
)
from unifreeze.bench._statistics import require_share
from unifreeze.bench._timing import Question, sampler, time_interleaved, warm_up
from unifreeze.data._batches import arrays_in, make_batch, split_batch
from unifreeze.nn import Spec

_SECONDS_PER_POLICY = 10.0
# Variants need names that no policy can have.
_REFERENCE, _TWIN = "", " "


def compare(
    make_block: Callable[[], Block],
    batch: object,
    policies: Mapping[str, Policy],
    *,
    loss: Loss = "cross_entropy",
    optimizer: object = None,
    baseline: str | os.PathLike[str] | None = None,
    tolerance: float = 0.05,
    timing: bool = True,
) -> Result:
    """Measure what each policy does to the time and memory of a training step.

    The result has `verdict` ("pass", "regression" or "inconclusive"), `to_dict()` and
    `save(path)`, and prints as tables. A policy is a regression if its frozen values cost
    gradients or optimizer state, if its steps keep compiling, if it is slower than training
    everything, or if it does worse than in the baseline.

    Args:
        make_block: Gives a new model on each call. These models are trained.
        batch: An `(x, y)` pair as `Trainer.step` takes it, or a dict that holds the targets too.
        policies: The policies by name. Each applies to a model as `make_block` gives it.
        loss: As for `Trainer`.
        optimizer: As for `Trainer`.
        baseline: A file that an earlier result saved. Its ratios and counts are compared.
        tolerance: By what share a time ratio may exceed 1 or the baseline's, and work and
            memory the baseline's.
        timing: With False, only count. Counts have no noise, so they suit CI.
    """
    _check(make_block, policies)
    require_share(tolerance)
    x, y = split_batch(batch)
    saved = None if baseline is None else read_result(baseline)
    model = _fresh(make_block, [])
    for policy in policies.values():  # a mistyped selector fails before anything is measured
        with model.temporarily(policy):
            pass
    shapes = ", ".join(str(tuple(array.shape)) for array in arrays_in(make_batch(x, y, loss)))
    setting = f"{model.engine} on arrays of {shapes}"
    before = {} if saved is None else counterparts(saved, dict.fromkeys(policies, setting))
    machine = describe_machine({model.engine: model._place.backend.version})
    made = [model]

    def make(policy: Policy) -> _Training:
        block = _fresh(make_block, made).apply_policy(policy)
        return _Training(block, Trainer(block, loss=loss, optimizer=optimizer), x, y)

    # The twin goes first, so that no row is charged with the memory of the engine's start.
    references = [_TWIN, _REFERENCE] if timing else [_REFERENCE]
    everything = dict.fromkeys(references, Policy().unfreeze())
    with nullcontext() if timing else counting():
        warmed = {
            n: warm_up(n, partial(make, p), memory=timing)
            for n, p in (everything | dict(policies)).items()
        }
    counts = {name: warmed[name].runs.count(detour=True) for name in policies}
    full = warmed[_REFERENCE].runs.work()
    times = None
    if timing:
        questions = [_question(name, before.get(name), tolerance) for name in policies]
        variants = {name: warm.variant() for name, warm in warmed.items()}
        times = time_interleaved(
            variants, questions, (_TWIN, _REFERENCE), _SECONDS_PER_POLICY * len(policies)
        )
    rows = tuple(
        Row(
            name,
            setting,
            warmed[name].side(name, times, counts[name].work),
            warmed[_REFERENCE].side("training everything", times, full),
            limit=1 + tolerance,
            ratio=times.ratio(name, _REFERENCE) if times else None,
            control=times.ratio(_TWIN, _REFERENCE) if times else None,
            counts=counts[name],
            faults=tuple(counts[name].faults()),
        )
        for name in policies
    )
    result = Result(rows, machine)
    return result if saved is None else held_to(result, saved, tolerance)


class _Training:
    """A model under one policy, whose steps can be timed and counted."""

    def __init__(self, block: Block, trainer: Trainer, x: object, y: object) -> None:
        self._block, self._trainer = block, trainer
        self._step = partial(trainer.step, x, y)
        self._sample = sampler(self._step, waiter(trainer))

    def sample(self, repeats: int) -> float:
        return self._sample(repeats)

    def count(self, *, detour: bool) -> Counts:
        return count(self._block, self._trainer._train_state, self._step, detour=detour)

    @counting()
    def work(self) -> int:
        return meter_for(self._block.engine).observe(self._block.native, self._step).work


def _question(name: str, before: Row | None, tolerance: float) -> Question:
    # Any result may serve as a baseline later, so its bounds must be tighter than the tolerance.
    expected = min(before.ratio.median, 1) if before and before.ratio else 1
    return Question(name, _REFERENCE, expected * (1 + tolerance), precision=tolerance / 3)


def _fresh(make_block: Callable[[], Block], made: list[Block]) -> Block:
    """A new block that shares no layer with the last one. It is added to `made`."""
    block = require_block(make_block(), "From make_block, compare")
    if made and _owners(block) & _owners(made[-1]):
        raise UnifreezeError(
            "make_block gave the same model twice, whole or in part, but each policy trains its "
            "own. Build or load all of the model inside the function."
        )
    made.append(block)
    return block


def _owners(block: Block) -> set[Hashable]:
    return {use.node.layer.identity for use in block._place.scope().uses}


def _check(make_block: object, policies: object) -> None:
    if isinstance(make_block, Spec) or not callable(make_block):
        raise UnifreezeError(
            f"make_block must be a function, not a {type(make_block).__name__}, "
            'as in lambda: uf.load(source, engine="torch").'
        )
    if not (
        isinstance(policies, Mapping)
        and policies
        and all(isinstance(name, str) and name.strip() for name in policies)
        and all(isinstance(policy, Policy) for policy in policies.values())
    ):
        raise PolicyError(
            "policies must name at least one uf.Policy, "
            'as in {"head": uf.Policy().freeze().unfreeze("fc")}.'
        )
