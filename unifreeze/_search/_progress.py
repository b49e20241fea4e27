"""A search's progress on standard error: a line for each trial, and on a terminal a bar."""

import sys
from typing import Any, Self

from unifreeze._search._result import Trial, label_of, score_of


class Progress:
    def __init__(self, wanted: bool | None, trials: int, epochs: int) -> None:
        self._shown = sys.stderr.isatty() if wanted is None else wanted
        self._trials, self._epochs, self._done = trials, epochs, 0
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            from rich import progress  # slow to import
            from rich.console import Console

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                *(progress.BarColumn(), progress.MofNCompleteColumn(), "epochs"),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=self._trials * self._epochs)
            self._bar.start()
        return self

    def __exit__(self, *details: Any) -> None:
        if self._bar:
            self._bar.stop()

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
