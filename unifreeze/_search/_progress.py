"""How far a search has come."""

import sys
from contextlib import AbstractContextManager, nullcontext

from unifreeze._search._result import Trial, label_of, score_of


class Progress:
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

    def begin(self, label: str) -> None:
        if self._bar:
            done = self._done * self._epochs  # also those that a stopped trial left out
            self._bar.update(self._task, description=label, completed=done)

    def advance(self) -> None:
        if self._bar:
            self._bar.advance(self._task)

    def end(self, trial: Trial, monitor: str) -> None:
        self._done += 1
        if self._shown:
            title = f"trial {self._done}/{self._trials}  {label_of(trial._title, trial.lr)}"
            score = f"{monitor} {score_of(trial)}"
            if trial._stopped:
                score += f", stopped after epoch {len(trial.history)}"
            print(f"{title}  {score}  {trial.seconds:.1f} s", file=sys.stderr)
