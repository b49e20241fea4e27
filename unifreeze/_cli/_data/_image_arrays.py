"""A data set from arrays: an `.npz` file, or scikit-learn's digits."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unifreeze._checkpoint._formats._npz import read_header, read_npz
from unifreeze._checkpoint._formats._stored import Archive, Disk, UnsupportedFile
from unifreeze._checkpoint._weights import faults_of
from unifreeze._cli._data._examples import HELD_OUT_NAMES, DataSet, Example, make_data_set
from unifreeze._cli._data._images import full_scale, opaque, to_bytes
from unifreeze._cli._data._table_files import SUFFIXES
from unifreeze._errors import DataError, listing

_IMAGES = ("images", "x", "image", "imgs", "inputs", "data", "arr_0")
_LABELS = ("labels", "y", "label", "targets", "target", "arr_1")
_CLASSES = ("classes", "class_names", "target_names", "label_names")
_IN_MEMORY = 2**28  # bytes; a larger array is unpacked to a temporary file and read from there


def read_digits() -> DataSet:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    return _data_set("digits", [(digits.images / 16, digits.target)], None)


def read_arrays(path: Path) -> DataSet:
    with faults_of(path, DataError):
        disk = Disk(path)
        if path.suffix.lower() != ".npz" and not _holds_arrays(path):
            raise UnsupportedFile(
                "is of no kind that --data takes",
                f"Give a folder, an .npz, or a table whose name ends in {', '.join(SUFFIXES)}. "
                'Save a spreadsheet as "CSV UTF-8", and unpack an archive.',
            )
        if not zipfile.is_zipfile(disk.file):
            raise UnsupportedFile("is no whole .npz file", "Save or copy it again.")
        archive = Archive(disk)
        names = {name.removesuffix(".npy").lower(): name for name in archive.sizes}
        training = _pair(names, "train") or _pair(names, "")
        if training is None:
            found = listing(list(names)) or "nothing"
            raise UnsupportedFile(
                f"holds {found}", "Save it with np.savez(path, x=images, y=labels)."
            )
        held_out = next(filter(None, (_pair(names, part) for part in HELD_OUT_NAMES)), None)
        pairs = [
            (_load(archive, x), _load(archive, y)) for x, y in filter(None, (training, held_out))
        ]
        classes = next((_load(archive, names[name]) for name in _CLASSES if name in names), None)
    return _data_set(str(path), pairs, None if classes is None else _texts(classes))


def _holds_arrays(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def _pair(names: Mapping[str, str], part: str) -> tuple[str, str] | None:
    """The members with the images and the labels of one part, as in x_val or val_images."""

    def find(words: Sequence[str]) -> str | None:
        spellings = (s for w in words for s in ((f"{w}_{part}", f"{part}_{w}") if part else (w,)))
        return next((names[spelling] for spelling in spellings if spelling in names), None)

    x, y = find(_IMAGES), find(_LABELS)
    return (x, y) if x and y else None


def _load(archive: Archive, member: str) -> NDArray[np.generic]:
    if archive.sizes[member] <= _IN_MEMORY:
        return read_npz(archive, [member])[member.removesuffix(".npy")].read()
    with archive.open(member) as file, tempfile.TemporaryFile() as unpacked:
        shape, fortran, dtype = read_header(file, member)
        shutil.copyfileobj(file, unpacked)
        unpacked.flush()
        return np.memmap(unpacked, dtype, "r", shape=shape, order="F" if fortran else "C")


def _data_set(
    source: str,
    pairs: list[tuple[NDArray[np.generic], NDArray[np.generic]]],
    classes: list[str] | None,
) -> DataSet:
    pairs = [(_channels_last(source, x), _labels(source, y, len(x))) for x, y in pairs]
    notes = []
    if len(pairs) > 1 and set(pairs[1][1].tolist()) == {-1} and -1 not in pairs[0][1].tolist():
        notes.append("Passed over, as their labels are all -1: the images to hold out.")
        pairs.pop()
    low = min(float(x.min()) for x, _ in pairs)
    high = max(float(x.max()) for x, _ in pairs)
    if not np.isfinite([low, high]).all():
        raise DataError(f'The images in "{source}" hold NaN or infinity. Remove those images.')
    if low < 0:
        black, white = low, max(high, low + 1)
        notes.append(f"Pixels run from {low:.3g} to {high:.3g}: taken as black and white.")
    else:
        black, white = 0.0, full_scale(high)
    values = np.unique(np.concatenate([y for _, y in pairs]))
    names = dict(zip(values.tolist(), _texts(values), strict=True))
    if classes is not None and values.dtype.kind in "iu":
        if values[0] < 0 or values[-1] >= len(classes):
            raise DataError(
                f'"{source}" names {len(classes)} classes, and its labels run from {values[0]} to '
                f"{values[-1]}. Count the labels from 0."
            )
        names = {value: classes[value] for value in names}
    training, *held_out = (
        [
            Example(names[label], _key(row), partial(_open, row, black, white), f"image {at}")
            for at, (row, label) in enumerate(zip(x, y.tolist(), strict=True))
        ]
        for x, y in pairs
    )
    held = next(iter(held_out), None)
    return make_data_set(source, "image", training, held, [*names.values()], notes)


def _key(pixels: NDArray[np.generic]) -> str:
    return str(zlib.crc32(pixels.tobytes()))


def _channels_last(source: str, x: NDArray[np.generic]) -> NDArray[np.generic]:
    if x.ndim == 4 and x.shape[1] in (1, 3, 4) and (x.shape[3] > 4 or x.shape[1] < x.shape[3]):
        x = x.transpose(0, 2, 3, 1)
    shaped = x.ndim == 3 or (x.ndim == 4 and x.shape[3] in (1, 3, 4))
    if not (shaped and x.size and x.dtype.kind in "biuf"):
        raise DataError(
            f'The images in "{source}" are {x.dtype} of shape {x.shape}. Give numbers of shape '
            "(N, H, W), (N, H, W, C) or (N, C, H, W), with 1, 3 or 4 channels."
        )
    return x[..., 0] if x.shape[3:] == (1,) else x


def _labels(source: str, y: NDArray[np.generic], count: int) -> NDArray[np.generic]:
    numeric = y.dtype.kind in "biuf"
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and numeric and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    whole = y.dtype.kind != "f" or (np.isfinite(y).all() and (y == y.round()).all())
    if y.shape != (count,) or not whole:
        raise DataError(
            f'The labels in "{source}" are {y.dtype} of shape {y.shape}. '
            f"Give one whole number or name for each of the {count} images."
        )
    return y.astype(np.int64) if numeric else y


def _texts(array: NDArray[np.generic]) -> list[str]:
    items = array.reshape(-1).tolist()
    return [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in items]


def _open(pixels: NDArray[np.generic], black: float, white: float) -> Image.Image:
    return opaque(Image.fromarray(to_bytes(pixels, black, white)))
