"""A data set from a folder of class folders, with or without `train/` and `val/` above them."""

import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from unifreeze._cli._data._examples import HELD_OUT_NAMES, DataSet, Example, make_data_set
from unifreeze._cli._data._images import SUFFIXES, check_image, open_image
from unifreeze._errors import DataError, listing

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}
_TRAINING_NAMES = ("train", "training")


def read_folder(root: Path) -> DataSet:
    try:
        return _read(root)
    except OSError as error:
        raise DataError(f'Cannot read "{error.filename}": {error.strerror}. Check it.') from None


def _read(root: Path) -> DataSet:
    splits = {folder.name.lower(): folder for folder in _folders(root)}
    training = next((splits[name] for name in _TRAINING_NAMES if _is_split(splits, name)), None)
    if training is None and len(splits) == 1:
        (only,) = splits.values()
        if len(_folders(only)) > 1:  # unpacking an archive often adds a level
            return _read(only)
    held_out = next((splits[name] for name in HELD_OUT_NAMES if _is_split(splits, name)), None)
    others: list[Path] = []
    faults: list[str] = []
    examples = _examples(training or root, others, faults)
    held = _examples(held_out, others, faults) if training and held_out else None
    if faults:
        more = [f"And {len(faults) - 20} more."] * (len(faults) > 20)
        raise DataError("\n".join(faults[:20] + more))
    notes = []
    if others:
        names = listing([str(path.relative_to(root)) for path in others], 3)
        notes.append(f"Passed over, as no images of a class: {names}.")
    return make_data_set(str(root), examples, held, sorted({e.label for e in examples}), notes)


def _is_split(splits: dict[str, Path], name: str) -> bool:
    # A folder of photos of trains is a class.
    return name in splits and len(_folders(splits[name])) > (name in _TRAINING_NAMES)


def _examples(folder: Path, others: list[Path], faults: list[str]) -> list[Example]:
    examples = []
    for entry in _entries(folder):
        files = list(_files(entry, frozenset())) if entry.is_dir() else []
        if not files:
            others.append(entry)
        for path in files:
            if path.suffix.lower() not in SUFFIXES:
                others.append(path)
                continue
            try:
                check_image(path)
                key = f"{_name(path)} {path.stat().st_size}"
                examples.append(Example(_name(entry), key, partial(open_image, path)))
            except DataError as error:
                faults.append(str(error))
    return examples


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    above |= {folder.resolve()}
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:  # a link may point back up
            yield from _files(entry, above)


def _folders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: Path) -> list[Path]:
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted((path for path in shown if path.name.lower() not in _CLUTTER), key=_name)


def _name(path: Path) -> str:
    """macOS spells accents otherwise than other systems, and a name may be no UTF-8 at all."""
    return unicodedata.normalize("NFC", path.name.encode(errors="backslashreplace").decode())
