"""`search`: which layers should train, found by trying."""

import gc
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

from unifreeze._block import Block
from unifreeze._engines import is_main_process
from unifreeze._errors import UnifreezeError
from unifreeze._policy._policy import Policy
from unifreeze._search._policies import default_policies, read_policies, trained_under
from unifreeze._search._result import SearchResult, Trial, label_of, score_of
from unifreeze._search._trials import FreshBlocks, Trials, made_by
from unifreeze._tree._scan import cheap_collections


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
    trials = Trials(data, validation, epochs, batch_size, monitor, mode, trainer_options)
    first = made_by(make_block)
    trials.check(first)
    named, notes = (given, []) if given else default_policies(first._place.scope())
    schedule = trainer_options.get("schedule")
    if not is_main_process(first._place.backend):
        progress = False
    trained = {name: trained_under(name, each, first, schedule) for name, each in named.items()}
    blocks = FreshBlocks(make_block, first, set().union(*trained.values()))
    notes += blocks.notes
    del first
    done: dict[tuple[str, float], Trial] = {}

    def result() -> SearchResult:
        found = tuple(done[name, lr] for name in named for lr in rates if (name, lr) in done)
        return SearchResult(found, monitor, trials.watch.sign, (*notes, *trials.notes()))

    # The shortest frozen prefix goes first, so that the longer ones can go on from its entries.
    order = sorted(named, key=lambda name: -len(trained[name]))
    shown = _Progress(progress, len(named) * len(rates), epochs)
    with shown.running():
        for name, lr in itertools.product(order, rates):
            try:
                gc.collect()  # a model is full of circles, and two may not fit in memory
                shown.begin(name, lr)
                done[name, lr] = trials.run(blocks.next(), name, named[name], lr, shown.advance)
                shown.end(done[name, lr], monitor)
            except BaseException as error:
                finished = f" These had finished:\n{result()}" if done else ""
                error.add_note(f'The search stopped at "{name}", lr {lr:g}.{finished}')
                raise
    gc.collect()
    return result()


def _read_rates(lrs: object) -> list[float]:
    rates = [lrs]
    if isinstance(lrs, Iterable) and getattr(lrs, "shape", None) != ():
        rates = list(lrs)
    numbers = [float(lr) for lr in rates if isinstance(lr, Real) and not isinstance(lr, bool)]
    if not rates or len(numbers) < len(rates) or not all(0 < lr < math.inf for lr in numbers):
        raise UnifreezeError(f"lrs takes numbers above 0, such as (1e-3, 1e-4), not {lrs!r:.60}.")
    return list(dict.fromkeys(numbers))


class _Progress:
    """On standard error: a line for each trial, and on a terminal a bar."""

    def __init__(self, wanted: bool | None, trials: int, epochs: int) -> None:
        self._shown = sys.stderr.isatty() if wanted is None else wanted
        self._trials, self._epochs = trials, epochs
        self._done = 0
        self._bar = None
        if self._shown and sys.stderr.isatty():
            from rich import progress  # slow to import
            from rich.console import Console

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                "epochs",
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=trials * epochs)

    def running(self) -> AbstractContextManager[object]:
        return self._bar or nullcontext()

    def begin(self, name: str, lr: float) -> None:
        if self._bar:
            done = self._done * self._epochs  # also those that a diverged trial left out
            self._bar.update(self._task, description=label_of(name, lr), completed=done)

    def advance(self) -> None:
        if self._bar:
            self._bar.advance(self._task)

    def end(self, trial: Trial, monitor: str) -> None:
        self._done += 1
        if self._shown:
            title = f"trial {self._done}/{self._trials}  {label_of(trial.name, trial.lr)}"
            print(f"{title}  {monitor} {score_of(trial)}  {trial.seconds:.1f} s", file=sys.stderr)
