"""`fit(log=folder)`: metrics.csv, and TensorBoard's events where that is installed."""

import csv
import importlib.util
import io
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from unifreeze._atomic import replacing
from unifreeze._errors import UnifreezeError
from unifreeze._training._position import Position

Row = dict[str, float]

_FIRST_COLUMNS = "step", "epoch", "loss", "lr", "epoch_loss"


class Log:
    """Writes a row for each update and one for each epoch.

    `step` counts the updates made so far. A row stays in `unwritten`, which is part of the
    trainer's state, until the files have it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        names: Sequence[str],
        position: Position,
        unwritten: list[Row],
    ) -> None:
        self._path = path = Path(folder).expanduser() / "metrics.csv"
        self._unwritten = unwritten
        self._failed: UnifreezeError | None = None
        with self._explained(), ExitStack() as files:
            path.parent.mkdir(parents=True, exist_ok=True)
            columns, rows = _earlier(path, position)
            again = set(map(_key, unwritten))
            self._appending = files.enter_context(ExitStack())  # holds the open CSV file
            kept = (row for row in rows if _key(row) not in again)
            self._begin(itertools.chain(_FIRST_COLUMNS, columns, names, *unwritten), kept)
            self._events = None
            if importlib.util.find_spec("tensorboard"):
                events = files.enter_context(_events_path(path.parent).open("wb"))
                self._events = _Events(events, position.step)
            self.flush()
            self._files = files.pop_all()

    def _begin(self, names: Iterable[str], rows: Iterable[Mapping[str, str]]) -> None:
        """Writes the file anew with these columns and rows, and opens it for more."""
        columns = list(dict.fromkeys(names))
        # Excel needs a byte-order mark for names beyond ASCII, and some other readers mind it.
        encoding = "utf-8" if all(map(str.isascii, columns)) else "utf-8-sig"
        with (
            replacing(self._path, UnifreezeError) as draft,
            draft.open("w", newline="", encoding=encoding) as file,
        ):
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)
        opened = self._path.open("a", newline="", encoding="utf-8")
        self._file = self._appending.enter_context(opened)
        self._rows = csv.DictWriter(self._file, columns)

    def _widen(self, row: Row) -> None:
        """Adds the columns that a row needs. Only a step shows which parts a loss has."""
        self._appending.close()
        text = self._path.read_text(encoding="utf-8-sig")
        self._begin([*self._rows.fieldnames, *row], csv.DictReader(io.StringIO(text)))

    def add(self, step: int, epoch: int, figures: Mapping[str, float]) -> None:
        """Notes a row for the next `flush`. It cannot fail."""
        numbers = {name: float(figure) for name, figure in figures.items()}
        self._unwritten.append({"step": step, "epoch": epoch, **numbers})

    def flush(self) -> None:
        if self._failed:  # a write after one that was cut short would garble the file
            raise self._failed
        try:
            while self._unwritten:
                if self._unwritten[0].keys() - self._rows.fieldnames:
                    self._widen(self._unwritten[0])
                self._rows.writerow(self._unwritten[0])
                self._file.flush()
                if self._events:
                    self._events.write(self._unwritten[0])
                del self._unwritten[0]
        except OSError as error:
            self._failed = self._fault(error)
            raise self._failed from None
        except UnifreezeError as error:  # from writing the file anew
            self._failed = error
            raise

    def close(self) -> None:
        with self._explained():
            self._files.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._fault(error) from None

    def _fault(self, error: OSError) -> UnifreezeError:
        return UnifreezeError(
            f'Cannot write the log "{self._path}": {error.strerror or error}. Free some space or '
            "name another folder, and then resume the run."
        )


def _key(row: Mapping[str, float | str]) -> tuple[int, int, bool]:
    """A row's step, its epoch, and whether it is the row of that epoch."""
    return int(row["step"]), int(row["epoch"]), row.get("epoch_loss") not in (None, "")


def _earlier(path: Path, position: Position) -> tuple[list[str], list[dict[str, str]]]:
    """What a run that goes on has logged up to this position. Another run's log is moved aside."""
    if not path.exists():
        return [], []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    whole_lines = text[: text.rfind("\n") + 1]  # a full disk or a kill may have cut the last
    reader = csv.DictReader(io.StringIO(whole_lines))
    rows = list(reader)
    if position.step and all(map(_is_ours, rows)):
        return list(reader.fieldnames or ()), [row for row in rows if _is_before(row, position)]
    if len(text.splitlines()) > 1:
        names = (path.with_name(f"metrics.{number}.csv") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
    return [], []


def _is_ours(row: Mapping[str, str]) -> bool:
    return None not in row and all((row.get(name) or "").isdecimal() for name in ("step", "epoch"))


def _is_before(row: Mapping[str, str], position: Position) -> bool:
    step, epoch, ends_epoch = _key(row)
    return step <= position.step and not (ends_epoch and epoch > position.epoch)


def _events_path(folder: Path) -> Path:
    """TensorBoard reads a folder's files in the order of their names."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return folder / f"events.out.tfevents.{seconds:010}.{nanoseconds:09}"


class _Events:
    """TensorBoard's own writer works in a thread, where a full disk would end in a traceback."""

    def __init__(self, file: IO[bytes], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._writer, self._event = RecordWriter(file), Event
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        # Tells TensorBoard to drop what an earlier run logged from here on.
        start = Event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        for event in (version, start):
            self._writer.write(event.SerializeToString())

    def write(self, row: Row) -> None:
        event = self._event(wall_time=time.time(), step=row["step"])
        for name, figure in row.items():
            if name not in ("step", "epoch"):
                event.summary.value.add(tag=name, simple_value=figure)
        self._writer.write(event.SerializeToString())
        self._writer.flush()
