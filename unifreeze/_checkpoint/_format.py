"""The metadata that `Block.save` adds to a safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from unifreeze._errors import CheckpointError
from unifreeze._state import Record
from unifreeze.nn import Spec

VERSION = 1
_KEY = "unifreeze"


@dataclass(frozen=True)
class Manifest:
    """All that a checkpoint holds beside its values."""

    spec: Spec | None
    records: Mapping[str, Record]
    ties: Mapping[str, str]  # an alias, and the path under which its value is stored
    new_layers: tuple[str, ...]  # layers that did not come from a load
    extra: Mapping[str, Any] = field(default_factory=dict)


def write_manifest(manifest: Manifest) -> dict[str, str]:
    data = {
        "version": VERSION,
        "spec": manifest.spec and manifest.spec.to_dict(),
        "state": {path: _write_record(record) for path, record in manifest.records.items()},
        "ties": manifest.ties,
        "new_layers": manifest.new_layers,
        "extra": manifest.extra,
    }
    return {_KEY: json.dumps(data), "format": "pt"}  # transformers insists on a format


def read_manifest(metadata: Mapping[str, str], source: str) -> Manifest | None:
    if _KEY not in metadata:
        return None
    try:
        data = json.loads(metadata[_KEY])
        if data["version"] > VERSION:
            raise CheckpointError(
                f'"{source}" has format version {data["version"]}, and this unifreeze reads up '
                f"to {VERSION}. Upgrade unifreeze."
            )
        return Manifest(
            spec=data["spec"] and Spec.from_dict(data["spec"]),
            records={path: _read_record(record) for path, record in data["state"].items()},
            ties=dict(data["ties"]),
            new_layers=tuple(data["new_layers"]),
            extra=dict(data["extra"]),
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f'The metadata of "{source}" is damaged ({error!r}). Save the model again.'
        ) from None


def _write_record(record: Record) -> dict[str, Any]:
    fields = asdict(record) | {
        "rows_on": sorted(record.rows_on),
        "rows_off": sorted(record.rows_off),
    }
    del fields["paused"]
    return fields


def _read_record(fields: Mapping[str, Any]) -> Record:
    rows: dict[str, Any] = {name: frozenset(fields[name]) for name in ("rows_on", "rows_off")}
    return Record(**{**fields, **rows})
