"""The SQLite file of a cache folder. Its faults are logged, and never stop or stall a run."""

import logging
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[Row]]  # SQL, and the parameters of each time that it runs

_SETTINGS = "PRAGMA trusted_schema = OFF; PRAGMA synchronous = OFF;"
_DAMAGED = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
_FAULTS = sqlite3.Error, OSError, UnicodeDecodeError
_BUSY_SECONDS = 2.0  # far longer than another run takes to write a batch
_LONGEST_PAUSE = 63  # calls


class Backoff:
    """Leaves out ever more calls while they keep failing."""

    def __init__(self) -> None:
        self.failing = False
        self._pause = 0
        self._left = 0

    def allows(self) -> bool:
        """Whether to try this call. Each refusal brings the next try nearer."""
        if self._left:
            self._left -= 1
            return False
        return True

    def fail(self) -> None:
        self.failing = True
        self._left = self._pause
        self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)

    def reset(self) -> None:
        self.failing = False
        self._pause = 0
        self._left = 0


class Database:
    """Runs transactions on one file, which it opens each time, so forks and threads need no care.

    Reading and writing back off apart: a read-only folder, a full disk and another writer's lock
    still let it read. It waits for a lock once, and not again until it has got through.
    """

    def __init__(self, file: Path, schema: Sequence[str]) -> None:
        self.file = file
        self._schema = schema
        self._reading = Backoff()
        self._writing = Backoff()
        self._logged: set[str] = set()

    def read(self, table: str, query: str, parameters: Sequence[Row] = ((),)) -> list[Row]:
        """The rows that a query of a table gives. There are none if it is missing or unreadable."""
        if not self._reading.allows():
            return []
        try:
            rows = self._query(table, query, parameters)
        except _FAULTS as error:
            self._reading.fail()
            self._handle(error)
            return []
        self._reading.reset()
        return rows

    def write(self, *statements: Statement) -> bool:
        """Runs statements in one transaction, and says whether they took effect."""
        # What cannot be read has an unknown size, so a write might pass the limit.
        if self._reading.failing or not self._writing.allows():
            return False
        try:
            self._change(statements)
        except _FAULTS as error:
            self._writing.fail()
            self._handle(error)
            return False
        self._writing.reset()
        return True

    def empty(self, tables: Sequence[str]) -> None:
        """Deletes all rows and gives their space back. It tries even after earlier faults."""
        self._reading.reset()
        self._writing.reset()
        if self.write(*[(f"DELETE FROM {table}", [()]) for table in tables]):
            with suppress(*_FAULTS), self._connect(_BUSY_SECONDS) as connection:
                connection.execute("VACUUM")

    def write_in_passing(self, statement: str, parameters: Row) -> None:
        """Runs a statement that may be lost. It hardly waits, makes no file and logs nothing."""
        with suppress(*_FAULTS):
            if self.file.exists():
                with self._connect(_BUSY_SECONDS / 20) as connection:
                    connection.executescript(_SETTINGS)
                    connection.execute(statement, parameters)

    def _query(self, table: str, query: str, parameters: Sequence[Row]) -> list[Row]:
        if not self.file.exists():
            return []
        with self._connect(0 if self._reading.failing else _BUSY_SECONDS) as connection:
            connection.executescript(f"{_SETTINGS} BEGIN;")
            named = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,))
            if not named.fetchall():
                return []
            return [row for each in parameters for row in connection.execute(query, each)]

    def _change(self, statements: Sequence[Statement]) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)  # it may have been deleted
        with self._connect(0 if self._writing.failing else _BUSY_SECONDS) as connection:
            # All locks are taken at once, or SQLite would wait for each of them in turn.
            connection.executescript(f"{_SETTINGS} BEGIN EXCLUSIVE;")
            for table in self._schema:
                connection.execute(table)
            for statement, parameters in statements:
                connection.executemany(statement, parameters)
            connection.execute("COMMIT")

    def _connect(self, seconds: float) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self.file, timeout=seconds, isolation_level=None))

    def _handle(self, error: Exception) -> None:
        """Logs each sort of fault once, and deletes a damaged file so that it is begun anew."""
        if str(error) not in self._logged:
            self._logged.add(str(error))
            logging.getLogger("unifreeze").warning(
                'The cache "%s": %s. What it cannot give is computed.', self.file, error
            )
        if isinstance(error, OSError):
            return
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 255 in _DAMAGED:
            with suppress(OSError):
                self.file.unlink()
