"""Replacing several files of a folder in one step, so that a kill leaves all old or all new.

The new files are written to a hidden stage. Each name in the folder then becomes a symbolic link
through the stage's `current`, which points at the old files. One rename points it at the new ones.
After that, or after a kill, `_settle` puts the files of `current` in the place of their links.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError

from unifreeze._atomic import sync_folder
from unifreeze._errors import CheckpointError

_STAGE = ".unifreeze-export"
_PLAN = "plan.json"  # without links: the names to remove, written once the new files are whole
_OPENED_BY = (".safetensors", ".safetensors.index.json")


@dataclass
class Draft:
    """The folder to write the new files to, and the names of old files that are to go."""

    folder: Path
    removed: set[str] = field(default_factory=set)


@contextmanager
def publishing(folder: Path) -> Iterator[Draft]:
    """Gives a draft, whose files all enter `folder` at once. Its other files stay."""
    stage = folder / _STAGE
    is_new = not folder.exists()
    try:
        with _faults(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                _settle(folder)
                try:
                    (stage / "new").mkdir(parents=True)
                    draft = Draft(stage / "new")
                    yield draft
                    _switch(folder, draft)
                finally:
                    _settle(folder)
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only if nothing was published
                folder.rmdir()


def finish_interrupted(folder: Path) -> None:
    """Clears up after a killed export."""
    if (folder / _STAGE).exists():
        with _faults(folder), _locked(folder):
            _settle(folder)


def names_in(folder: Path) -> list[str]:
    """The files at any depth of a folder, as sorted paths relative to it."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _switch(folder: Path, draft: Draft) -> None:
    """Makes the folder show the draft's files, by links, or else by a plan for `_settle`."""
    stage = folder / _STAGE
    written = names_in(draft.folder)
    names = sorted({*written, *draft.removed})
    for name in names:
        if (folder / name).exists() and not (folder / name).is_file():
            raise CheckpointError(f'"{folder / name}" is no regular file. Name another folder.')
    for name in written:
        if (folder / name).exists():
            shutil.copymode(folder / name, draft.folder / name)
        with (draft.folder / name).open("rb+") as file:
            os.fsync(file.fileno())
    try:
        (stage / "old").mkdir()
        (stage / "current").symlink_to("old", target_is_directory=True)
        for name in names:
            (stage / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).exists():
                os.link((folder / name).resolve(), stage / "old" / name)
    except OSError:  # this file system has no links
        (stage / "next").write_text(json.dumps(sorted(draft.removed - {*written})))
        (stage / "next").replace(stage / _PLAN)
        return
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        through = stage.resolve() / "current" / name
        _point(folder / name, os.path.relpath(through, (folder / name).parent.resolve()), stage)
    sync_folder(folder)
    _point(stage / "current", "new", stage)
    sync_folder(stage)


def _point(link: Path, target: str, stage: Path) -> None:
    (stage / "next").symlink_to(target)
    (stage / "next").replace(link)


def _settle(folder: Path) -> None:
    """Leaves plain files and no stage. It may be stopped anywhere, and run again."""
    stage = folder / _STAGE
    if not stage.exists():
        return
    if (stage / _PLAN).exists():
        _move_in(folder, stage)
    for name in sorted({*names_in(stage / "old"), *names_in(stage / "new")}):
        link = folder / name
        file = stage / "current" / name
        if link.is_symlink() and _STAGE in link.readlink().parts:
            if file.exists():
                file.replace(link)
            else:
                link.unlink()
        if link.parent != folder:
            with suppress(OSError):  # it holds files
                link.parent.rmdir()
    sync_folder(folder)
    shutil.rmtree(stage)


def _move_in(folder: Path, stage: Path) -> None:
    """Publishes without links. Old weights go first and new ones come last, so no mix opens."""
    waiting = names_in(stage / "new")
    weights = [name for name in waiting if name.endswith(_OPENED_BY) and "/" not in name]
    for name in [*weights, *json.loads((stage / _PLAN).read_text())]:
        (folder / name).unlink(missing_ok=True)
    for name in sorted(waiting, key=weights.__contains__):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / "new" / name).replace(folder / name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes another export into this folder wait. It would take our stage for a dead one."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


@contextmanager
def _faults(folder: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f'Cannot write "{folder}": {getattr(error, "strerror", None) or error}. '
            "Free some space or choose another folder."
        ) from None
