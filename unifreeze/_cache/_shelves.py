"""Where a cache's entries lie: in memory, or in a folder."""

import logging
import shutil
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_digest

from unifreeze._errors import UnifreezeError

OVERHEAD = 128  # bytes that an entry takes besides its features, in a dict or in a table

_FILE = "features-v1.sqlite"  # another version gets another file, so that both can share a folder
_SCHEMA = """
    PRAGMA trusted_schema = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS entries (
        recipe BLOB, example BLOB, checksum BLOB, features BLOB, UNIQUE (recipe, example)
    );
"""
_DAMAGED = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
_BUSY_SECONDS = 10


class MemoryShelf:
    def __init__(self) -> None:
        self._recipes: dict[bytes, dict[bytes, bytes]] = {}
        self._bytes = self._count = 0

    def get(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        return list(map(self._recipes.get(recipe, {}).get, examples))

    def put(self, recipe: bytes, entries: Mapping[bytes, bytes]) -> None:
        held = self._recipes.setdefault(recipe, {})
        for example in entries.keys() - held.keys():
            held[example] = entries[example]
            self._bytes += len(entries[example])
            self._count += 1

    def drop(self, recipe: bytes) -> None:
        held = self._recipes.pop(recipe)
        self._bytes -= sum(map(len, held.values()))
        self._count -= len(held)

    def recipes(self) -> list[bytes]:
        return list(self._recipes)

    def nbytes(self) -> int:
        return self._bytes

    def taken(self) -> int:
        return self._bytes + OVERHEAD * self._count

    def clear(self) -> None:
        self._recipes, self._bytes, self._count = {}, 0, 0


class FolderShelf:
    """One SQLite file, whose transactions make it safe under a kill and under several writers.

    It is not synced to the disk, since each entry has a checksum. Whatever goes wrong is a miss.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / _FILE
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not self._file.is_file():
                self._file.open("ab").close()
        except OSError as error:
            raise UnifreezeError(
                f'Cannot keep a cache in "{folder}": {error.strerror}. Choose another folder.'
            ) from None

    def room(self) -> int:
        return shutil.disk_usage(self._file.parent).free + self.taken()

    def get(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        query = "SELECT example, checksum, features FROM entries WHERE recipe = ? AND example = ?"
        found = {
            example: features
            for example, checksum, features in self._run(query, [(recipe, e) for e in examples])
            if type(example) is type(features) is bytes
            and checksum == _checksum(recipe, example, features)
        }
        return list(map(found.get, examples))

    def put(self, recipe: bytes, entries: Mapping[bytes, bytes]) -> None:
        rows = [(recipe, key, _checksum(recipe, key, data), data) for key, data in entries.items()]
        self._run("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)

    def drop(self, recipe: bytes) -> None:
        self._run("DELETE FROM entries WHERE recipe = ?", [(recipe,)])

    def recipes(self) -> list[bytes]:
        return [row[0] for row in self._run("SELECT DISTINCT recipe FROM entries")]

    def nbytes(self) -> int:
        return int(sum(row[0] for row in self._run("SELECT total(length(features)) FROM entries")))

    def taken(self) -> int:
        """The file's size, less the pages that are free to be used again."""
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        rows = self._run(f"SELECT (page_count - freelist_count) * page_size FROM {pages}")
        return int(sum(row[0] for row in rows))

    def clear(self) -> None:
        self._run("DELETE FROM entries")
        self._run("VACUUM")

    def _run(self, statement: str, rows: Sequence[tuple[bytes, ...]] = ((),)) -> list[Any]:
        """Runs a statement for each row, in one transaction.

        The file is opened each time, so a fork, a thread and a deleted folder need no care.
        """
        try:
            with closing(sqlite3.connect(self._file, _BUSY_SECONDS)) as table, table:
                table.executescript(_SCHEMA)
                return [found for row in rows for found in table.execute(statement, row)]
        except (sqlite3.Error, UnicodeDecodeError) as error:
            logging.getLogger("unifreeze").warning('The cache "%s": %s.', self._file, error)
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 255 in _DAMAGED:
                with suppress(OSError):
                    self._file.unlink()
            return []


def _checksum(recipe: bytes, example: bytes, features: bytes) -> bytes:
    return xxh3_64_digest(recipe + example + xxh3_64_digest(features))
