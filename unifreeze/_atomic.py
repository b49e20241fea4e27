"""Writes that leave either the old file or the new one, never a part."""

import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from unifreeze._errors import CheckpointError, UnifreezeError

_SUFFIX = ".unifreeze-draft"
_ABANDONED_AFTER = 3600  # seconds without a write


@contextmanager
def replacing(
    path: str | os.PathLike[str], fault: type[UnifreezeError] = CheckpointError
) -> Iterator[Path]:
    """Gives a file to write, and moves it to `path` once it is whole and on the disk."""
    target = Path(path).expanduser()
    prefix = f".{target.name[:40]}."
    try:
        if target.exists() and not target.is_file():  # a rename would replace a device or a pipe
            raise fault(f'"{target}" exists and is no regular file. Choose another path.')
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent, prefix)
        # A folder, because a writer may make temporary files of its own beside the draft.
        with tempfile.TemporaryDirectory(_SUFFIX, prefix, target.parent) as folder:
            draft = Path(folder) / target.name
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise fault(
            f'Cannot write "{target}": {getattr(error, "strerror", None) or error}. '
            "Nothing there was changed. Free some space or choose another path."
        ) from None
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Makes the renames in a folder outlast a loss of power."""
    with suppress(OSError):  # not every system can sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Removes the drafts that killed processes left behind."""
    for draft in folder.glob(f"{glob.escape(prefix)}*{_SUFFIX}"):
        with suppress(OSError):
            written = max(part.stat().st_mtime for part in (draft, *draft.iterdir()))
            if time.time() - written > _ABANDONED_AFTER:
                shutil.rmtree(draft)
