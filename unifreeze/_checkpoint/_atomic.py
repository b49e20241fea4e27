"""Writes that leave either the old file or the new one, never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from unifreeze._errors import CheckpointError, UnifreezeError


@contextmanager
def replacing(
    path: str | os.PathLike[str], fault: type[UnifreezeError] = CheckpointError
) -> Iterator[Path]:
    """Gives a file to write, and moves it to `path` once it is whole and on the disk."""
    target = Path(path).expanduser()
    draft = target.parent / f".{target.name}.{secrets.token_hex(4)}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise fault(
            f'Cannot write "{target}": {getattr(error, "strerror", None) or error}. '
            "Nothing there was changed. Free some space or choose another path."
        ) from None
