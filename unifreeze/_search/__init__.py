"""`search`: which layers should train, found by trying."""

import gc
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from unifreeze._block import Block
from unifreeze._engines import is_main_process
from unifreeze._errors import UnifreezeError
from unifreeze._policy._policy import Policy
from unifreeze._search._blocks import FreshBlocks, cheap_collections, made_by
from unifreeze._search._policies import default_policies, read_policies, trained_under
from unifreeze._search._progress import Progress
from unifreeze._search._result import SearchResult, Trial
from unifreeze._search._trials import Trials


@cheap_collections()
def search(
    make_block: Callable[[], Block],
    data: Any,
    *,
    validation: Any,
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
    rates, given = _read_rates(lrs), read_policies(policies)
    trials = Trials(data, validation, epochs, batch_size, monitor, mode, trainer_options)
    first = made_by(make_block)
    trials.check(first)
    named, notes = (given, []) if given else default_policies(first._place.scope())
    schedule, leading = trainer_options.get("schedule"), is_main_process(first._place.backend)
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
    with Progress(progress if leading else False, len(named) * len(rates), epochs) as shown:
        for name, lr in ((name, lr) for name in order for lr in rates):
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


def _read_rates(lrs: Any) -> list[float]:
    several = isinstance(lrs, Iterable) and getattr(lrs, "shape", None) != ()
    rates: list[Any] = list(lrs) if several else [lrs]
    numbers = all(isinstance(lr, Real) and not isinstance(lr, bool) for lr in rates)
    if not (rates and numbers and all(0 < lr < math.inf for lr in rates)):
        raise UnifreezeError(f"lrs takes numbers above 0, such as (1e-3, 1e-4), not {lrs!r:.60}.")
    return list(dict.fromkeys(map(float, rates)))
