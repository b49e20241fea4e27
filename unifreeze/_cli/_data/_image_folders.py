"""A data set from a folder of class folders, with or without `train/` and `val/` above them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._examples import (
    HELD_OUT_NAMES,
    TRAINING_NAMES,
    DataSet,
    Example,
    Kind,
    make_data_set,
)
from unifreeze._cli._data._images import is_image
from unifreeze._cli._data._table_examples import read_labelled
from unifreeze._cli._data._table_files import part_files
from unifreeze._errors import DataError, listing

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}
_FILLER = re.compile(r"(set|data|dataset|images?|imgs?|split|labels)s?$")  # as in "training_set"
_PARTS = (*TRAINING_NAMES, *HELD_OUT_NAMES)
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_LABELS = ("labels", "metadata", "annotations")  # what a table of them is called


def read_folder(root: Path, columns: Columns, wanted: Kind | None) -> DataSet:
    with _readable():
        return _read(root, columns, wanted)


def images_below(folder: Path) -> tuple[list[Path], list[str]]:
    """The image files at any depth of a folder, and a note on the other files."""
    with _readable():
        files = list(_files(folder, frozenset()))
    images = [file for file in files if is_image(file.name)]
    if not images:
        raise DataError(f'"{folder}" holds no image. Check the path.')
    return images, _passed_over("no images", [f for f in files if not is_image(f.name)], folder)


def _read(root: Path, columns: Columns, wanted: Kind | None) -> DataSet:
    folders = _folders(root)
    training, held_out = _parts(folders)
    classes = _classes_in(training) if training else [f for f in folders if f not in held_out]
    if (len(classes) < 2 or columns.given) and (parts := part_files(root)):
        data = read_labelled(root, columns, wanted)
        names = listing([str(file.relative_to(root)) for file in parts])
        rest = [path for path in _tables(root) if path not in parts]
        notes = [f"The table is {names}, with the rows counted through in that order."]
        return replace(data, notes=[*notes, *_passed_over("not in it", rest, root), *data.notes])
    if (len(classes) < 2 or columns.given) and (table := _table_in(root)):
        data = read_labelled(table, columns, wanted or ("image" if training else None))
        rest = [*held_out, *(path for path in _tables(root) if path != table)]
        notes = [f"The labels are those of {table.name}, and a fifth of each class is held out."]
        return replace(data, notes=[*notes, *_passed_over("not in it", rest, root), *data.notes])
    if training is None and len(folders) == 1 and (_folders(folders[0]) or _tables(folders[0])):
        return _read(folders[0], columns, wanted)  # unpacking an archive often adds a level
    columns.require_none(root)
    if training and not classes:
        raise DataError(
            f'"{root}" is divided into {listing([folder.name for folder in folders])}, but '
            f'"{training.name}" has no folder for each class. Sort its images into such folders, '
            "or pass a table of files and labels as --data."
        )
    if len(classes) > 1 and set(classes) == set(_named(classes, _PARTS, loose=False)):
        raise DataError(
            f'"{classes[0].parent}" is divided into {listing([part.name for part in classes])}, '
            'which are parts of a set and no classes. Name the part to train on "train", or pass '
            "it as --data."
        )
    flat = [folder for folder in held_out if not _is_sorted(folder, classes)]
    labelled = next((folder for folder in held_out if folder not in flat), None)
    home = classes[0].parent if classes else root
    others = [entry for entry in _entries(home) if not entry.is_dir()]
    examples = _examples(root, classes, others)
    held = _examples(root, _classes_in(labelled), others) if labelled else None
    unused = [f for f in folders if f not in (training, labelled, *classes, *flat)]
    notes = [
        *_passed_over("no images of a class", others, root),
        *_passed_over("it has no folder for each class", flat, root),
        *_passed_over("neither the training part nor the held-out one", unused, root),
        *_alike_inside(classes),
    ]
    if labelled and held:
        notes.append(f"The images in {labelled.name} are held out.")
    order = sorted({example.label for example in examples})
    return make_data_set(str(root), "image", examples, held, order, notes)


def _is_sorted(part: Path, classes: Sequence[Path]) -> bool:
    """Whether a part has class folders. A lone one such as `val/images` is no class."""
    names = [_name(folder) for folder in _classes_in(part)]
    return len(names) > 1 or any(_name(folder) in names for folder in classes)


def _alike_inside(classes: Sequence[Path]) -> list[str]:
    """A note if all classes have the same subfolders, which may be the true classes or parts."""
    inside = [*{tuple(map(_name, _folders(folder))) for folder in classes}]
    if len(inside) != 1 or len(inside[0]) < 2:
        return []
    return [
        f"Every class has the folders {listing(inside[0])}, and their images are pooled. If those "
        "are the classes, or parts to keep apart, lay the set out as train/CLASS and val/CLASS."
    ]


def _parts(folders: Sequence[Path]) -> tuple[Path | None, list[Path]]:
    """The folder to train on, and those that could be held out. "train" may also be a class."""
    nested = [folder for folder in folders if len(_classes_in(folder)) > 1]
    loosely = _named(nested, TRAINING_NAMES, loose=True)
    held_out = _named(folders, HELD_OUT_NAMES, loose=bool(loosely))
    for folder in _named(folders, TRAINING_NAMES, loose=False):
        if folder in nested or held_out or len(folders) == 1:
            return folder, held_out
    if loosely and (held_out or len(folders) == 1):  # as in "seg_train"
        return loosely[0], [folder for folder in held_out if folder != loosely[0]]
    names = {_name(folder) for folder in folders}
    return None, [f for f in held_out if names & {_name(inner) for inner in _classes_in(f)}]


def _named(paths: Sequence[Path], names: Sequence[str], loose: bool) -> list[Path]:
    """The paths that have one of the names, in that order. `loose` allows other words too."""

    def words(path: Path) -> list[str]:
        name = path.name if path.is_dir() else path.stem
        found = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
        return [*filter(None, (word if word in names else _FILLER.sub("", word) for word in found))]

    ordered = sorted(paths, key=lambda path: len(path.name))
    found = (p for n in names for p in ordered if (n in words(p) if loose else words(p) == [n]))
    return list(dict.fromkeys(found))


def _classes_in(part: Path) -> list[Path]:
    inner = _folders(part)
    if len(inner) == 1 and (inner[0].name == part.name or len(_folders(inner[0])) > 1):
        return _classes_in(inner[0]) if not inner[0].is_symlink() else inner
    return inner


def _table_in(root: Path) -> Path | None:
    tables = _tables(root)
    named = _named(tables, (*TRAINING_NAMES, *_LABELS), loose=False)
    if len(tables) > 1 and not named:
        raise DataError(
            f'"{root}" holds {listing([table.name for table in tables])}. '
            "Pass the one with the labels as --data."
        )
    return next(iter(named or tables), None)


def _tables(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.suffix.lower() in _TABLES]


def _examples(root: Path, classes: Sequence[Path], others: list[Path]) -> list[Example]:
    """The images of the class folders. Other files and empty folders are added to `others`."""
    examples = []
    for folder in classes:
        files = list(_files(folder, frozenset()))
        others += [file for file in files if not is_image(file.name)] if files else [folder]
        for path in (file for file in files if is_image(file.name)):
            key = f"{_name(path)} {path.stat().st_size}"
            examples.append(Example(_name(folder), key, path, str(path.relative_to(root))))
    return examples


def _passed_over(why: str, paths: Sequence[Path], root: Path) -> list[str]:
    names = listing([str(path.relative_to(root)) for path in paths], 3)
    return [f"Passed over, as {why}: {names}."] if paths else []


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
    """A file's name in one spelling. macOS splits accents, and a name may be no UTF-8 at all."""
    return unicodedata.normalize("NFC", path.name.encode(errors="backslashreplace").decode())


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f'Cannot read "{error.filename}": {error.strerror}. Check it.') from None
