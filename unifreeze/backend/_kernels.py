"""Choosing among kernels that differ only in speed and rounding, by timing them here."""

import hashlib
import json
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from unifreeze._atomic import replacing
from unifreeze._errors import UnifreezeError
from unifreeze._machine import fingerprint

logger = logging.getLogger("unifreeze")

# Each gets its kernel ready, and gives a function that runs it and waits for the result.
Trials = Mapping[str, Callable[[], Callable[[], Any]]]

SWITCH, HOME = "UNIFREEZE_KERNELS", "UNIFREEZE_HOME"
_FORMAT = {"format": "unifreeze-kernels", "version": 1}
_MARGIN = 1.05  # by which one kernel must beat another for the difference to count
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_SECONDS = 0.03, 2.0  # of timing: at least, and at most while no kernel wins every round

_why_plain = ContextVar("why_plain", default="")
_timings: dict[Path, dict[str, "Seconds"]] = {}


class Seconds(NamedTuple):
    run: float
    setup: float  # what getting ready adds to the first run


class Kernels:
    """One trainer's choices of kernels. Each is timed once on a machine, and remembered."""

    def __init__(self) -> None:
        self._chosen: dict[str, str] = {}  # a saved run holds these, so that it resumes exactly
        self._notes: list[str] = []

    @property
    def off(self) -> str:
        """Why only the plain kernels may run now, or ""."""
        switch = os.environ.get(SWITCH) or "timed"
        if switch not in ("timed", "plain"):
            raise UnifreezeError(f'{SWITCH} takes "timed" or "plain", not {switch!r}.')
        return f"{SWITCH}=plain" if switch == "plain" else _why_plain.get()

    @staticmethod
    def roughly(size: int) -> int:
        """A size rounded up by at most a quarter, so that varying inputs need few timings."""
        step = 1 << max(size.bit_length() - 3, 0)
        return -(-size // step) * step

    def choose(
        self,
        task: str,
        size: int,
        trials: Trials,
        *,
        examples: int | None = None,
        overhead: float = 0,
        margin: float = _MARGIN,
    ) -> str:
        """The name of the fastest trial. The first, the plain one, wins unless clearly beaten.

        Args:
            task: The work, with the engine's version and all else that decides its speed.
            size: How many examples a trial runs on. A trainer keeps to its first choice for a
                task, so that an example's result does not depend on the size of its batch.
            trials: By name, functions that get a kernel ready and give a function that runs it
                to its end. One that raises is passed over.
            examples: How many examples must repay getting ready, if there is an end to them.
            overhead: Seconds that getting ready takes besides, for every kernel but the plain one.
            margin: How many times as fast as the plain kernel another must run.
        """
        plain = next(iter(trials))
        if self.off:
            return plain
        key = _digest(f"{task} for {examples}")
        if self._chosen.get(key) not in trials:
            timed = _seconds(f"{task}, {size} at a time", trials, overhead)
            share = size / examples if examples else 0
            costs = {
                name: each.run + each.setup * share
                for name, each in timed.items()
                if name == plain or each.run * margin < timed[plain].run
            }
            self._chosen[key] = min(costs, key=costs.__getitem__, default=plain)
        return self._chosen[key]

    def check_precision(self, task: str, trials: Trials) -> None:
        """Warns once if the trial "bfloat16" is slower than the trial "float32"."""
        if self.off or self._notes:
            return
        timed = _seconds(task, trials)
        ratio = timed["bfloat16"].run / timed["float32"].run if len(timed) == 2 else 1
        if ratio > _MARGIN:
            self._notes.append(
                f'precision="bfloat16" is slower than float32 on this machine: a trial took '
                f"{ratio:.1f} times as long. Leave it out, unless you need the memory it saves."
            )
            warnings.warn(self._notes[0], stacklevel=2)


@contextmanager
def plain_kernels(reason: str) -> Iterator[None]:
    """Within it nothing is timed, and the plain kernels run."""
    token = _why_plain.set(reason)
    try:
        yield
    finally:
        _why_plain.reset(token)


def _digest(task: str) -> str:
    return hashlib.sha256(f"{fingerprint()}\n{task}".encode()).hexdigest()[:32]


def _seconds(task: str, trials: Trials, overhead: float = 0) -> dict[str, Seconds]:
    """What each trial that works takes: as remembered, or else as timed now."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = os.path.expanduser(os.environ.get(HOME) or caches / "unifreeze")  # noqa: PTH111
    file = Path(home, "kernels", f"{_digest(f'{task}: {list(trials)}')}.json")
    if file not in _timings:
        if not (seconds := _recall(file, trials)):
            start, timed = time.perf_counter(), _time(trials)
            spent = time.perf_counter() - start
            logger.debug("Timing %s took %.2f s.", task, spent, extra={"choice_seconds": spent})
            for name in list(timed)[1:]:
                timed[name] = Seconds(timed[name].run, timed[name].setup + overhead)
            # Another process may have finished first, and both should then choose alike.
            seconds = _recall(file, trials) or _remember(file, task, timed)
        _timings[file] = seconds
    return _timings[file]


def _recall(file: Path, trials: Trials) -> dict[str, Seconds]:
    """Empty for a file that is missing, damaged or of another version."""
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        record = json.loads(file.read_bytes())
        timed = {name: Seconds(**each) for name, each in record["seconds"].items()}
        sound = all(0 < run < math.inf and 0 <= setup < math.inf for run, setup in timed.values())
        known = {next(iter(trials))} <= timed.keys() <= trials.keys()
        if sound and known and _FORMAT.items() <= record.items():
            return timed
    return {}


def _remember(file: Path, task: str, timed: dict[str, Seconds]) -> dict[str, Seconds]:
    record = _FORMAT | {"task": task, "seconds": {n: each._asdict() for n, each in timed.items()}}
    # Where nothing can be written, the timing lasts as long as the process.
    with suppress(UnifreezeError, RuntimeError), replacing(file) as draft:
        draft.write_text(json.dumps(record, indent=2), encoding="utf-8")
    return timed


def _time(trials: Trials) -> dict[str, Seconds]:
    """Runs are paired round by round, since a busy spell of the machine slows all of them."""
    runs, firsts = {}, dict[str, float]()
    for name, prepare in trials.items():
        try:
            for _ in range(2):  # the engine loads and compiles what it needs once in a process
                start, run = time.perf_counter(), prepare()
                run()
                firsts[name] = min(firsts.get(name, math.inf), time.perf_counter() - start)
            runs[name] = run
        except Exception as error:  # a private operator may be missing, or fail in any way
            logger.debug("The kernel %s does not work here: %s", name, error)
    if (plain := next(iter(trials))) not in runs:
        return {}
    times: dict[str, list[float]] = {name: [] for name in runs}

    def over(name: str, other: str) -> list[float]:
        return [a / b for a, b in zip(times[name], times[other], strict=False)]

    begun = time.perf_counter()
    for rounds in range(1, _MOST_ROUNDS + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
        spent = time.perf_counter() - begun
        if rounds >= _FEWEST_ROUNDS and spent > _SECONDS[0]:
            leader = min(runs, key=lambda name: median(over(name, plain)))
            close = [name for name in runs if min(over(name, leader)) < _MARGIN]
            if close == [leader] or spent > _SECONDS[1]:
                break
            runs = {name: run for name, run in runs.items() if name in (plain, *close)}
    seconds = {name: min(times[plain]) * median(over(name, plain)) for name in times}
    return {name: Seconds(run, max(firsts[name] - run, 0)) for name, run in seconds.items()}
