"""The metadata that unifreeze adds to a safetensors file.

Files outlive releases: every field is spelled out here, and docs/formats.md describes it.
"""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from unifreeze._checkpoint._formats._safetensors import DTYPES
from unifreeze._checkpoint._formats._stored import (
    MAX_AXES,
    CorruptFile,
    UnsupportedFile,
    checked_shape,
)
from unifreeze._dtypes import numpy_type
from unifreeze._errors import CheckpointError
from unifreeze._state import Record
from unifreeze.nn import Spec

VERSION = 2
TRAINING_PREFIX = "__optimizer__/"  # starts the names of the arrays that are not the model's
MANIFEST_KEY = "unifreeze"

T = TypeVar("T")


@dataclass(frozen=True)
class Kept:
    """A value that a delta takes from its base, but for the `rows` that it stores itself."""

    shape: tuple[int, ...]
    dtype: str
    rows: tuple[int, ...]
    digest: str  # of all other rows
    source: str  # the base, if it is known, and the value's name there
    name: str


@dataclass(frozen=True)
class Manifest:
    """All that a checkpoint holds beside its values."""

    spec: Spec | None
    records: Mapping[str, Record]
    ties: Mapping[str, str]  # an alias, and the path under which its value is stored
    new_layers: tuple[str, ...]  # layers that did not come from a load
    extra: Mapping[str, Any] = field(default_factory=dict)  # sections with versions of their own
    kept: Mapping[str, Kept] = field(default_factory=dict)  # empty unless the file is a delta
    # The rank and scale of each adapter, by the path of its last factor.
    adapters: Mapping[str, tuple[int, float]] = field(default_factory=dict)
    version: int = VERSION
    file: Path = Path()  # that it was read from


def write_manifest(manifest: Manifest, file: Path) -> dict[str, str]:
    place = cache(partial(stored_source, file=file))
    data = {
        "version": VERSION,
        "spec": manifest.spec and manifest.spec.to_dict(),
        "state": {path: write_record(record) for path, record in manifest.records.items()},
        "ties": manifest.ties,
        "new_layers": manifest.new_layers,
        "kept": {path: _write_kept(kept, place) for path, kept in manifest.kept.items()},
        "adapters": {p: {"rank": r, "scale": s} for p, (r, s) in manifest.adapters.items()},
        "extra": manifest.extra,
    }
    # transformers insists on a format.
    return {MANIFEST_KEY: json.dumps(data, separators=(",", ":")), "format": "pt"}


def read_manifest(
    metadata: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]], file: Path
) -> Manifest | None:
    if MANIFEST_KEY not in metadata:
        return None
    data = json.loads(metadata[MANIFEST_KEY])
    require_version(data, VERSION, "format")
    try:
        spec = None if data["spec"] is None else Spec.from_dict(data["spec"])
    except CheckpointError as error:
        raise UnsupportedFile("holds a spec that cannot be built", str(error)) from None
    place = cache(partial(opened_source, file=file))
    manifest = Manifest(
        spec=spec,
        records={path: read_record(fields) for path, fields in data["state"].items()},
        ties={alias: typed(path, str) for alias, path in data["ties"].items()},
        new_layers=tuple(typed(path, str) for path in data["new_layers"]),
        kept={path: _read_kept(fields, place) for path, fields in data["kept"].items()},
        extra=typed(data["extra"], dict),
        adapters={
            path: (typed(fields["rank"], int), typed(fields["scale"], float))
            for path, fields in data.get("adapters", {}).items()
        },
        version=data["version"],
        file=file,
    )
    _check_against(manifest, shapes)
    return manifest


def _check_against(manifest: Manifest, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses a manifest that does not describe the arrays of its own file."""
    paths = shapes.keys() | manifest.kept.keys()
    ties = manifest.ties
    if paths != manifest.records.keys() or paths & ties.keys() or not paths >= {*ties.values()}:
        raise CorruptFile("has metadata that describes other values than it holds")
    for path, kept in manifest.kept.items():
        wanted = (len(kept.rows), *kept.shape[1:]) if kept.rows else None
        if shapes.get(path) != wanted or (kept.rows and kept.rows[-1] >= kept.shape[0]):
            raise CorruptFile(f'has metadata that describes other rows of "{path}" than it holds')


def require_version(section: Mapping[str, Any], newest: int, what: str) -> None:
    if typed(section["version"], int) > newest:
        raise UnsupportedFile(
            f"has {what} version {section['version']}, and this unifreeze reads up to {newest}",
            "A newer unifreeze wrote it: upgrade.",
        )


def typed(value: object, kind: type[T]) -> T:
    """A field of a file's metadata, which must be of exactly this type."""
    if type(value) is not kind:
        raise CorruptFile(f"has metadata with {value!r:.40} in place of a {kind.__name__}")
    return value


def read_rows(rows: object) -> tuple[int, ...]:
    listed = tuple(typed(row, int) for row in typed(rows, list))
    if any(a >= b for a, b in zip((-1, *listed), listed, strict=False)):
        raise CorruptFile("has metadata with rows that are negative or out of order")
    return listed


def read_axis(fields: Mapping[str, Any]) -> int:
    """The axis along which rows count. Earlier versions have none, and mean the first."""
    axis = typed(fields.get("axis", 0), int)
    if not 0 <= axis < MAX_AXES:
        raise CorruptFile(f"has metadata with the axis {axis}")
    return axis


def write_record(record: Record) -> dict[str, object]:
    return {
        "initial": record.initial,
        "loaded": record.loaded,
        "lifted": record.lifted,
        "choice": record.choice,
        "rows_on": sorted(record.rows_on),
        "rows_off": sorted(record.rows_off),
        "axis": record.axis,
        "cause": record.cause,
        "trained": record.trained,
    }


def read_record(fields: Mapping[str, Any]) -> Record:
    return Record(
        initial=typed(fields["initial"], bool),
        loaded=typed(fields["loaded"], bool),
        lifted=typed(fields["lifted"], str),
        choice=None if fields["choice"] is None else typed(fields["choice"], bool),
        rows_on=frozenset(read_rows(fields["rows_on"])),
        rows_off=frozenset(read_rows(fields["rows_off"])),
        axis=read_axis(fields),
        cause=typed(fields["cause"], str),
        trained=typed(fields["trained"], bool),
    )


def _write_kept(kept: Kept, place: Callable[[str], str]) -> dict[str, object]:
    return {
        "shape": kept.shape,
        "dtype": kept.dtype,
        "rows": kept.rows,
        "digest": kept.digest,
        "source": place(kept.source),
        "name": kept.name,
    }


def _read_kept(fields: Mapping[str, Any], place: Callable[[str], str]) -> Kept:
    if fields["dtype"] not in DTYPES.values():
        raise CorruptFile(f"has metadata with the unknown type {fields['dtype']!r:.40}")
    return Kept(
        shape=checked_shape(fields["shape"]),
        dtype=numpy_type(fields["dtype"]).name,
        rows=read_rows(fields["rows"]),
        digest=typed(fields["digest"], str),
        source=place(typed(fields["source"], str)),
        name=typed(fields["name"], str),
    )


def is_absolute(source: str) -> bool:
    """Whether a source is an absolute path, on this system or on another."""
    return bool(PureWindowsPath(source).anchor)


def stored_source(source: str, file: Path) -> str:
    """How `file` is to name a base: an id as it is, and a local one by a relative path.

    In memory a local source is an absolute path, so that it outlasts a change of directory. A file
    holds the way from its own folder, which starts with a dot, as no Hugging Face id does.
    """
    if not is_absolute(source):
        return source
    if Path(source).anchor == file.resolve().anchor:
        way = Path(os.path.relpath(source, file.parent.resolve())).as_posix()
    else:  # no way leads to another drive, so the file can only find a copy beside itself
        way = "/".join(PureWindowsPath(source).parts[1:][-2:])
    return way if way.startswith("../") else f"./{way}"


def opened_source(stored: str, file: Path) -> str:
    """The id or absolute path of the base that `file` names. Up to 0.2, it was stored so."""
    if not stored.startswith("."):
        return stored
    # The file may be a link to where it was saved, or lie among links, as in a cache.
    folders = file.resolve().parent, file.parent.resolve()
    places = [os.path.normpath(folder / stored) for folder in folders]
    return next(filter(os.path.exists, places), places[0])
