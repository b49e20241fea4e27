"""`search`: which layers should train, found by trying."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from unifreeze._block import Block
from unifreeze._engines import is_main_process
from unifreeze._errors import DataError, UnifreezeError, require_whole
from unifreeze._policy._policy import Policy
from unifreeze._prefix._options import Caching
from unifreeze._search._fresh_blocks import FreshBlocks, made_by
from unifreeze._search._policies import default_policies, read_policies, trained_under
from unifreeze._search._result import SearchResult
from unifreeze._search._trials import Candidate, Course, Trials
from unifreeze._training._evaluation import Measure, metric_names, read_measures
from unifreeze._training._losses import read_loss
from unifreeze._training._stopping import Watch
from unifreeze._training._trainer import Trainer
from unifreeze._tree._scan import cheap_collections
from unifreeze.backend import leaves_in
from unifreeze.data._batches import read_data
from unifreeze.data._padded import sequences_in
from unifreeze.optim import AdamW

_OPTIONS = [n for n in inspect.signature(Trainer).parameters if n not in ("block", "optimizer")]


@cheap_collections()
def search(
    make_block: Callable[[], Block],
    data: object,
    *,
    validation: object,
    policies: Mapping[str, Policy] | None = None,
    lrs: Iterable[float] = (1e-2, 1e-3, 1e-4),
    epochs: int = 5,
    batch_size: int = 32,
    monitor: str = "val_loss",
    mode: str | None = None,
    progress: bool | None = None,
    **trainer_options: Any,
) -> SearchResult:
    """Train a fresh block under each policy and rate, and say which scored best.

    The trials share one cache, and each scores what it would score alone.

    Args:
        make_block: Makes the model anew at each call.
        data: What `Trainer.fit` takes. It is read many times, so it cannot be an iterator.
        validation: More such data, on which the trials are scored.
        policies: Policies by name. By default they train the new values alone, and those with
            `last_blocks(1)` and with `last_blocks(2)`.
        lrs: The rates. Each trial uses `AdamW(lr)`.
        epochs: Of each trial.
        batch_size: For arrays and sets.
        monitor: The metric whose value at a trial's best epoch is its score.
        mode: "min" or "max". It may be left out for the loss and the accuracy.
        progress: Whether to show progress. By default, only on a terminal.
        trainer_options: For each `Trainer`, such as `loss`, `metrics`, `cache` and `seed`.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> data = np.eye(4), np.array([0, 1, 0, 1])
        >>> make = lambda: uf.build(spec, engine="torch")
        >>> policies = {"head": uf.Policy().freeze("body"), "all": uf.Policy()}
        >>> best = uf.search(make, data, validation=data, policies=policies).best
        >>> best.name, best.lr
        ('all', 0.01)
    """
    rates = _read_rates(lrs)
    given = read_policies(policies)
    options = _read_options(trainer_options)
    course = Course(data, validation, epochs, batch_size)
    _check_course(course, options)
    known = metric_names(options["metrics"], validates=validation is not None)
    watch = Watch.of(monitor, mode, patience=None, keep_best=True, known=known)
    assert watch is not None
    first = made_by(make_block)
    # Some options only a trainer can judge.
    Trainer(first, **{name: x for name, x in options.items() if name != "device"})
    named, notes = (given, []) if given else default_policies(first._place.scope())
    schedule = trainer_options.get("schedule")
    if not is_main_process(first._place.backend):
        progress = False
    trained = {name: trained_under(name, each, first, schedule) for name, each in named.items()}
    blocks = FreshBlocks(make_block, first, set().union(*trained.values()))
    del first

    def make_trainer(policy: Policy, lr: float) -> Trainer:
        return Trainer(blocks.next().apply_policy(policy), optimizer=AdamW(lr), **options)

    candidates = [
        Candidate(name, policy, lr, len(trained[name]), course, partial(make_trainer, policy, lr))
        for name, policy in named.items()
        for lr in rates
    ]
    return Trials(candidates, watch, [*notes, *blocks.notes]).run(progress)


def _read_rates(lrs: object) -> list[float]:
    rates = [lrs]
    if isinstance(lrs, Iterable) and getattr(lrs, "shape", None) != ():
        rates = list(lrs)
    numbers = [float(lr) for lr in rates if isinstance(lr, Real) and not isinstance(lr, bool)]
    if not rates or len(numbers) < len(rates) or not all(0 < lr < math.inf for lr in numbers):
        raise UnifreezeError(f"lrs takes numbers above 0, such as (1e-3, 1e-4), not {lrs!r:.60}.")
    return list(dict.fromkeys(numbers))


def _read_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for each trial's trainer, with one cache for all."""
    if "optimizer" in options:
        raise UnifreezeError("Each trial uses AdamW, so search takes no optimizer. Pass lrs=.")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise UnifreezeError(
            f'search has no option "{unknown[0]}". It hands these to each Trainer: '
            f"{', '.join(_OPTIONS)}."
        )
    measures = read_measures(options.get("metrics"))
    caching = Caching.of(options.get("cache", "auto"), options.get("frozen_dropout", True))
    return {
        **options,
        "cache": caching.cache or "off",
        "frozen_dropout": caching.frozen_dropout,
        "metrics": {name: partial(_measured, each) for name, each in measures.items()},
    }


def _check_course(course: Course, options: Mapping[str, Any]) -> None:
    """Shows a fault of the data before any trial."""
    require_whole("epochs", course.epochs, 1)
    require_whole("batch_size", course.batch_size, 1)
    data, validation = course.data, course.validation
    if isinstance(data, Iterator) or isinstance(validation, Iterator):
        raise DataError(
            "An iterator can be read only once, but every trial needs the data and the "
            "validation data. Pass arrays, a list or a DataLoader."
        )
    loss = read_loss(options.get("loss", "cross_entropy"))
    for each in (data,) if validation is None else (data, validation):
        if not sequences_in(each):  # which are read for a model
            read_data(each, loss, course.batch_size)


def _measured(measure: Measure, outputs: object, y: object) -> object:
    """A metric, or NaN if it raises on a diverged model's outputs, as scikit-learn's do."""
    try:
        return measure(outputs, y)
    except Exception:
        if all(np.isfinite(leaf).all() for leaf in leaves_in(outputs) if leaf is not None):
            raise
        return math.nan
