"""The folder that a run writes to, which it has to itself."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from unifreeze._engines import backend_named, runner_of
from unifreeze._errors import CheckpointError

_LOCK = ".lock"


@contextmanager
def claimed(folder: Path, engine: str) -> Iterator[None]:
    """Fails now, not after the first epoch. The system lifts the lock of a run that was killed."""
    peers = runner_of(backend_named(engine)).peers(start=True)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            if not peers or peers.rank == 0:  # which alone writes
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise CheckpointError(
                f'Another run is writing to "{folder}". Wait for it, or choose another --out.'
            ) from None
        except OSError as error:
            raise CheckpointError(
                f'Cannot write to "{folder}": {error.strerror}. Choose another --out.'
            ) from None
        yield
