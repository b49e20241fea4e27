"""Choosing among kernels that differ only in speed and rounding, by timing them on real batches.

Nothing is computed twice for a timing. Once the plain kernel has run for a while, the others take
turns with it, as long as all that they have lost stays within a twentieth of its time.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from statistics import median
from typing import NamedTuple

from unifreeze._atomic import replacing
from unifreeze._errors import UnifreezeError
from unifreeze._machine import fingerprint, home

SWITCH = "UNIFREEZE_KERNELS"
FAST_SWITCH = "UNIFREEZE_FAST"
_FORMAT = {"format": "unifreeze-kernels", "version": 1}
_MARGIN = 1.1  # by which a kernel must beat the plain one
_SHARE = 0.05  # of the plain kernel's time, which trying the others may cost
_TURNS = 3  # of each kernel, after the one in which it gets ready
_HOPELESS = 1.25  # times the plain kernel's time, after which a kernel gets no further turn

_why_plain = ContextVar("why_plain", default="")
_contests: dict[Path, "Contest"] = {}  # shared by all trainers of a process


def fast_paths_off() -> bool:
    """Whether the environment asks that models be called as they are written."""
    switch = os.environ.get(FAST_SWITCH) or "on"
    if switch not in ("on", "off"):
        raise UnifreezeError(f'{FAST_SWITCH} takes "on" or "off", not {switch!r}.')
    return switch == "off"


class Seconds(NamedTuple):
    run: float  # for one example
    setup: float  # what getting ready adds to the first run


class Contest:
    """The timing of some kernels for one task on this machine. The first is the plain one.

    Attributes:
        seconds: What each kernel takes, as remembered or once all are timed. Empty until then.
    """

    def __init__(self, task: str, names: Sequence[str], file: Path, setup: float) -> None:
        self._task, self._file = task, file
        self._plain = names[0]
        self.seconds = _recall(file, names)
        # The time of each turn over that of the last plain run, which met about the same load.
        self._ratios: dict[str, list[float]] = {name: [] for name in names[1:]}
        self._first_turn: dict[str, float] = {}  # in seconds of the plain kernel
        self._plain_rate = self._budget = 0.0
        self._setup = setup
        self._turns_left = 0  # until the plain kernel runs again

    def next(self, size: int) -> str:
        """The kernel for the next batch, which holds so many examples."""
        if self._turns_left:
            plain = self._plain_rate * size
            for name in sorted(self._untimed(), key=lambda name: len(self._ratios[name])):
                ratios = self._ratios[name]
                at_risk = min(ratios[-1] - 1, 1) * plain if ratios else max(plain, self._setup)
                if at_risk <= self._budget:
                    return name
        return self._plain

    def record(self, name: str, size: int, seconds: float) -> None:
        """Notes what a batch took."""
        if name == self._plain:
            self._turns_left = len(self._ratios)
            self._plain_rate = seconds / size
            self._budget += _SHARE * seconds
            return
        self._turns_left = max(self._turns_left - 1, 0)
        plain = self._plain_rate * size
        self._budget -= seconds - plain
        self._ratios[name].append(seconds / plain)
        self._first_turn.setdefault(name, plain)
        if not self._untimed():
            # Another process may have finished first, and both should then choose alike.
            recalled = _recall(self._file, [self._plain, *self._ratios])
            self.seconds = recalled or _remember(self._file, self._task, self._results())

    def _untimed(self) -> list[str]:
        return [
            name
            for name, ratios in self._ratios.items()
            if len(ratios) <= _TURNS and min(ratios[1:], default=0) < _HOPELESS
        ]

    def _results(self) -> dict[str, Seconds]:
        results = {self._plain: Seconds(self._plain_rate, 0)}
        for name, (first, *later) in self._ratios.items():
            setup = max(first - median(later), 0) * self._first_turn[name]
            results[name] = Seconds(median(later) * self._plain_rate, setup)
        return results


class Choice:
    """One trainer's kernel for one task. Once that is settled, the trainer keeps to it."""

    def __init__(
        self, chosen: dict[str, str], key: str, contest: Contest, plain: str, examples: int | None
    ) -> None:
        self._chosen, self._key, self._contest = chosen, key, contest
        self._plain, self._examples = plain, examples

    @property
    def settled(self) -> str | None:
        """The fastest kernel, or None while they are being timed."""
        if self._key not in self._chosen and self._contest.seconds:
            self._chosen[self._key] = self._fastest(self._contest.seconds)
        return self._chosen.get(self._key)

    def next(self, size: int) -> str:
        """The kernel for a batch of so many examples."""
        return self.settled or self._contest.next(size)

    def record(self, name: str, size: int, seconds: float) -> None:
        """Notes what that batch took to its end. It is needed only until the choice is settled."""
        if self.settled is None and seconds > 0:
            self._contest.record(name, size, seconds)

    def settle(self, name: str) -> None:
        """Takes a kernel whatever the timings say, as the plain one after another has failed."""
        self._chosen[self._key] = name

    def _fastest(self, timed: dict[str, Seconds]) -> str:
        costs = {
            name: each.run + each.setup / (self._examples or math.inf)
            for name, each in timed.items()
            if name == self._plain or each.run * _MARGIN < timed[self._plain].run
        }
        return min(costs, key=costs.__getitem__)


class Kernels:
    """One trainer's choices of kernels. Each is timed once on a machine, and remembered."""

    def __init__(self) -> None:
        self.chosen: dict[str, str] = {}  # a saved run holds these, so that it resumes exactly

    @property
    def off(self) -> str:
        """Why only the plain kernels may run now, or ""."""
        switch = os.environ.get(SWITCH) or "timed"
        if switch not in ("timed", "plain"):
            raise UnifreezeError(f'{SWITCH} takes "timed" or "plain", not {switch!r}.')
        if fast_paths_off():
            return f"{FAST_SWITCH}=off"
        return f"{SWITCH}=plain" if switch == "plain" else _why_plain.get()

    @staticmethod
    def roughly(size: int) -> int:
        """A size rounded up by at most a quarter, so that varying inputs need few timings."""
        step = 1 << max(size.bit_length() - 3, 0)
        return -(-size // step) * step

    def choice(
        self,
        task: str,
        size: int,
        names: Sequence[str],
        *,
        examples: int | None = None,
        setup: float = 0.0,
    ) -> Choice:
        """The choice among kernels for a task. The first, the plain one, wins unless beaten.

        Args:
            task: The work, with the engine's version and all else that decides its speed.
            size: The examples in a batch. A trainer keeps to its first choice for a task, so
                that an example's result does not depend on the size of its batch.
            names: The kernels.
            examples: How many examples must repay getting ready, if there is an end to them.
            setup: The seconds that getting a kernel ready may take, however small the batch.
        """
        key = machine_digest(f"{task} for {examples}")
        if self.chosen.get(key, names[0]) not in names:  # a saved run of another release
            del self.chosen[key]
        timed = f"{task}, about {self.roughly(size)} at a time"
        digest = machine_digest(f"{timed}: {list(names)}")
        file = home() / "kernels" / f"{digest}.json"
        if file not in _contests:
            _contests[file] = Contest(timed, names, file, setup)
        return Choice(self.chosen, key, _contests[file], names[0], examples)


@contextmanager
def plain_kernels(reason: str) -> Iterator[None]:
    """A context in which nothing is timed, and the plain kernels run."""
    token = _why_plain.set(reason)
    try:
        yield
    finally:
        _why_plain.reset(token)


def machine_digest(task: str) -> str:
    """A file name for what holds only for this task on this machine."""
    return hashlib.sha256(f"{fingerprint()}\n{task}".encode()).hexdigest()[:32]


def _recall(file: Path, names: Sequence[str]) -> dict[str, Seconds]:
    """The timings in a file. Empty if it is missing, damaged or of another version."""
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        record = json.loads(file.read_bytes())
        timed = {name: Seconds(**each) for name, each in record["seconds"].items()}
        sound = all(0 < run < math.inf and 0 <= setup < math.inf for run, setup in timed.values())
        if sound and timed.keys() == set(names) and _FORMAT.items() <= record.items():
            return timed
    return {}


def _remember(file: Path, task: str, timed: dict[str, Seconds]) -> dict[str, Seconds]:
    record = _FORMAT | {"task": task, "seconds": {n: each._asdict() for n, each in timed.items()}}
    # Where nothing can be written, the timing lasts as long as the process.
    with suppress(UnifreezeError, RuntimeError), replacing(file) as draft:
        draft.write_text(json.dumps(record, indent=2), encoding="utf-8")
    return timed
