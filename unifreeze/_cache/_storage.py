"""Where a cache's entries lie: in memory, or in a folder."""

import os
import shutil
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_digest

from unifreeze._cache._sqlite import Database, Statement
from unifreeze._errors import UnifreezeError

OVERHEAD = 128  # bytes that an entry takes besides its features, in a dict or in a table

_FILE = "features-v1.sqlite"  # another version gets another file, so that both can share a folder
# The column "recipe" holds the graph key.
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS entries (
        recipe BLOB, example BLOB, checksum BLOB, features BLOB, UNIQUE (recipe, example)
    )""",
    # Release 0.2 neither makes nor reads this table.
    """CREATE TABLE IF NOT EXISTS leases (
        recipe BLOB, holder BLOB, renewed REAL, PRIMARY KEY (recipe, holder)
    ) WITHOUT ROWID""",
)
# It jumps through the index from graph to graph, where DISTINCT would visit every entry.
_GRAPH_KEYS = """
    WITH RECURSIVE found (recipe) AS (
        SELECT min(recipe) FROM entries
        UNION ALL
        SELECT (SELECT min(recipe) FROM entries WHERE recipe > found.recipe)
        FROM found WHERE recipe IS NOT NULL
    )
    SELECT recipe FROM found WHERE recipe IS NOT NULL
"""
_LEASE_SECONDS = 15 * 60
_RENEWAL_SECONDS = 60
# Hosts that share a folder may disagree on the time, so a lease from the far future is void too.
_IS_VALID = f"abs(renewed - ?) < {_LEASE_SECONDS}"


class MemoryStorage:
    """Entries by graph key and then by example key, in this process."""

    def __init__(self) -> None:
        self._graphs: dict[bytes, dict[bytes, bytes]] = {}
        self._bytes = self._count = 0

    def get(self, graph_key: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        return list(map(self._graphs.get(graph_key, {}).get, examples))

    def put(self, graph_key: bytes, entries: Mapping[bytes, bytes]) -> None:
        held = self._graphs.setdefault(graph_key, {})
        for example in entries.keys() - held.keys():
            held[example] = entries[example]
            self._bytes += len(entries[example])
            self._count += 1

    def delete(self, graph_key: bytes, examples: Sequence[bytes]) -> None:
        held = self._graphs.get(graph_key, {})
        for example in held.keys() & examples:
            self._bytes -= len(held.pop(example))
            self._count -= 1

    def drop(self, graph_key: bytes) -> bool:
        held = self._graphs.pop(graph_key)
        self._bytes -= sum(map(len, held.values()))
        self._count -= len(held)
        return True

    def droppable(self) -> list[bytes]:
        return list(self._graphs)

    def nbytes(self) -> int:
        return self._bytes

    def taken(self) -> int:
        return self._bytes + OVERHEAD * self._count

    def clear(self) -> None:
        self._graphs = {}
        self._bytes = self._count = 0


class FolderStorage:
    """One SQLite file, whose transactions make it safe under a kill and under several writers.

    It is not synced to the disk, since each entry has a checksum. Whatever goes wrong is a miss.

    A storage holds a lease on each graph that it uses, and no other storage drops that graph. The
    lease ends with the storage, or runs out if its process is killed or stops using the graph.
    """

    def __init__(self, folder: Path) -> None:
        file = folder / _FILE
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not file.is_file():
                file.open("ab").close()
        except OSError as error:
            raise UnifreezeError(
                f'Cannot keep a cache in "{folder}": {error.strerror}. Choose another folder.'
            ) from None
        self._database = Database(file, _SCHEMA)
        self._holder = os.urandom(16)
        self._renewed: dict[bytes, float] = {}  # when each of its leases was last written
        weakref.finalize(self, _end_leases, self._database, self._holder, os.getpid())

    def room(self) -> int:
        """The bytes that it takes or could take. A deleted folder is judged by those above it."""
        for folder in self._database.file.parents:
            with suppress(OSError):
                return shutil.disk_usage(folder).free + self.taken()
        return 0

    def get(self, graph_key: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        query = "SELECT example, checksum, features FROM entries WHERE recipe = ? AND example = ?"
        rows = self._database.read("entries", query, [(graph_key, each) for each in examples])
        found = {
            example: features
            for example, checksum, features in rows
            if type(example) is type(features) is bytes
            and checksum == _checksum(graph_key, example, features)
        }
        in_use = bool(found) or graph_key in self._renewed
        if in_use and abs(time.time() - self._renewed.get(graph_key, 0)) > _RENEWAL_SECONDS:
            self._write_with_lease(graph_key)
        return list(map(found.get, examples))

    def put(self, graph_key: bytes, entries: Mapping[bytes, bytes]) -> None:
        insert = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)"
        rows = [(graph_key, key, _checksum(graph_key, key, x), x) for key, x in entries.items()]
        self._write_with_lease(graph_key, (insert, rows))

    def delete(self, graph_key: bytes, examples: Sequence[bytes]) -> None:
        delete = "DELETE FROM entries WHERE recipe = ? AND example = ?"
        self._database.write((delete, [(graph_key, each) for each in examples]))

    def drop(self, graph_key: bytes) -> bool:
        """Ends its lease, and deletes the entries unless another holds one. False if it cannot."""
        release = "DELETE FROM leases WHERE recipe = ? AND holder = ?"
        leases = f"SELECT 1 FROM leases WHERE recipe = ? AND {_IS_VALID}"
        delete = f"DELETE FROM entries WHERE recipe = ? AND NOT EXISTS ({leases})"
        written = self._database.write(
            (release, [(graph_key, self._holder)]), (delete, [(graph_key, graph_key, time.time())])
        )
        if written:
            self._renewed.pop(graph_key, None)
        return written

    def droppable(self) -> list[bytes]:
        """The graphs that it uses itself, and those that nobody uses."""
        query = f"SELECT recipe FROM leases WHERE {_IS_VALID}"
        leased = {row[0] for row in self._database.read("leases", query, [(time.time(),)])}
        keys = [row[0] for row in self._database.read("entries", _GRAPH_KEYS)]
        return [key for key in keys if key in self._renewed or key not in leased]

    def nbytes(self) -> int:
        return self._number("SELECT total(length(features)) FROM entries")

    def taken(self) -> int:
        """The file's size, less the pages that are free to be used again."""
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return self._number(f"SELECT (page_count - freelist_count) * page_size FROM {pages}")

    def clear(self) -> None:
        self._database.empty(["entries", "leases"])
        self._renewed.clear()

    def _number(self, query: str) -> int:
        rows = self._database.read("entries", query)
        return int(rows[0][0]) if rows else 0

    def _write_with_lease(self, graph_key: bytes, *statements: Statement) -> None:
        now = time.time()
        tidy = f"DELETE FROM leases WHERE NOT {_IS_VALID}", [(now,)]
        renew = "INSERT OR REPLACE INTO leases VALUES (?, ?, ?)", [(graph_key, self._holder, now)]
        if self._database.write(*statements, tidy, renew):
            self._renewed[graph_key] = now


def _end_leases(database: Database, holder: bytes, process: int) -> None:
    if os.getpid() == process:  # the end of a forked worker is not the end of the run
        database.write_in_passing("DELETE FROM leases WHERE holder = ?", (holder,))


def _checksum(graph_key: bytes, example: bytes, features: bytes) -> bytes:
    return xxh3_64_digest(graph_key + example + xxh3_64_digest(features))
