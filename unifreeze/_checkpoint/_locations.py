"""How a file of ours names a local base.

In memory a local source is an absolute path, so that it outlasts a change of directory. A file
holds the way from its own folder, which starts with a dot, as no Hugging Face id does.
"""

import os
from pathlib import Path, PureWindowsPath


def is_absolute(source: str) -> bool:
    """Whether a source is an absolute path, on this system or on another."""
    return bool(PureWindowsPath(source).anchor)


def stored_source(source: str, file: Path) -> str:
    """A source as `file` is to hold it."""
    if not is_absolute(source):
        return source
    if Path(source).anchor == file.resolve().anchor:
        way = Path(os.path.relpath(source, file.parent.resolve())).as_posix()
    else:  # no way leads to another drive, so the file can only find a copy beside itself
        way = "/".join(PureWindowsPath(source).parts[1:][-2:])
    return way if way.startswith("../") else f"./{way}"


def opened_source(stored: str, file: Path) -> str:
    """The source that `file` means. Releases up to 0.2 stored absolute paths."""
    if not stored.startswith("."):
        return stored
    # The file may be a link to where it was saved, or lie among links, as in a cache.
    folders = file.resolve().parent, file.parent.resolve()
    places = [os.path.normpath(folder / stored) for folder in folders]
    return next(filter(os.path.exists, places), places[0])
