"""`fit(log=folder)`: metrics.csv, and TensorBoard's events where that is installed."""

import csv
import importlib.util
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unifreeze._atomic import replacing
from unifreeze._errors import UnifreezeError

_FIRST = "step", "epoch", "loss", "lr", "epoch_loss"
_TEXT: dict[str, Any] = {"newline": "", "encoding": "utf-8"}


class Log:
    """A row for each update and one for each epoch. `step` counts the updates made so far."""

    def __init__(self, folder: str | os.PathLike[str], names: Sequence[str], step: int) -> None:
        path = Path(folder).expanduser() / "metrics.csv"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            columns, rows = _earlier(path, step)
            columns = list(dict.fromkeys([*_FIRST, *columns, *names]))
            with replacing(path, UnifreezeError) as draft, draft.open("w", **_TEXT) as file:
                (writer := csv.DictWriter(file, columns)).writeheader()
                writer.writerows(rows)
            self._file = path.open("a", buffering=1, **_TEXT)
        except OSError as error:
            raise UnifreezeError(
                f'Cannot write the log "{path}": {error.strerror}. Name another folder.'
            ) from None
        self._rows = csv.DictWriter(self._file, columns)
        installed = importlib.util.find_spec("tensorboard")
        self._events = _Events(path.parent, step) if installed else None

    def write(self, step: int, epoch: int, figures: Mapping[str, float]) -> None:
        self._rows.writerow({"step": step, "epoch": epoch, **figures})
        if self._events:
            self._events.write(step, figures)

    def close(self) -> None:
        self._file.close()
        if self._events:
            self._events.close()


def _earlier(path: Path, step: int) -> tuple[list[str], list[dict[str, str]]]:
    """What a run that goes on has logged up to this step. Another run's log is moved aside."""
    if not path.exists():
        return [], []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = list(reader := csv.DictReader(file))
    columns = list(reader.fieldnames or ())
    if step and all(None not in row and (row.get("step") or "").isdecimal() for row in rows):
        return columns, [row for row in rows if int(row["step"]) <= step]
    if rows:
        names = (path.with_name(f"metrics.{number}.csv") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
    return [], []


class _Events:
    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer, self._event = EventFileWriter(str(folder)), event_pb2.Event
        # Tells TensorBoard to drop what an earlier run logged from here on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(step=step + 1, session_log=start))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for name, figure in figures.items():
            event.summary.value.add(tag=name, simple_value=figure)
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()
