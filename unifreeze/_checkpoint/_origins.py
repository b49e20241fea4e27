"""What a loaded model remembers for an export: its config and files, and its head's labels."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from unifreeze._checkpoint._manifest import (
    Manifest,
    is_absolute,
    opened_source,
    require_version,
    stored_source,
    typed,
)
from unifreeze._checkpoint._sources import Files, without_commit
from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Architecture
from unifreeze._models._published import TASKS
from unifreeze._tree._commit import annotate
from unifreeze._tree._scan import Node, Scope

_VERSION = 2
_LABELS = "id2label", "label2id", "num_labels", "_num_labels", "label_names", "problem_type"
# For each wrapped model of transformers: its `name_or_path`, and the folder that this meant.
_BASE_FOLDERS: WeakKeyDictionary[object, tuple[str, str]] = WeakKeyDictionary()


def note_base_folders(scope: Scope) -> None:
    """Resolves the local bases of transformers' models now, since the directory may change."""
    for node in scope.nodes:
        if hasattr(node.layer.layer_class, "save_pretrained"):
            name = str(getattr(node.layer.inner, "name_or_path", ""))
            if folder := base_folder(node, name):
                _BASE_FOLDERS[node.layer.inner] = name, folder


def base_folder(node: Node, name: str) -> str | None:
    """The folder that a model's `name_or_path` meant when it was wrapped. None for an id."""
    noted, folder = _BASE_FOLDERS.get(node.layer.inner, (None, None))
    if noted == name:
        return folder
    is_local = Path(name).is_dir() or Path(name).is_absolute() or name.startswith(".")
    return str(Path(name).resolve()) if name and is_local else None


def note_origin(
    scope: Scope, model: Architecture, files: Files, labels: Sequence[str] | None
) -> None:
    """Notes a loaded model's config and source on its root, and its labels on its head.

    There the labels go with the head when it is replaced.
    """
    if not model.name:
        return
    config = model.config
    own = {name: x for name, x in config.items() if name not in (*_LABELS, "_name_or_path")}
    origin = {**source_of(files), "config": own | {"architectures": [model.name]}}
    annotate(scope.node.layer, origin=json.dumps(origin))
    if model.name.endswith(tuple(TASKS.values())):
        names = config.get("label_names")  # as timm lists them
        listed = {str(at): name for at, name in enumerate(names)} if type(names) is list else {}
        known = {} if model.new else config.get("id2label") or listed
        head = scope.uses[-1]
        outputs = (head.value.shape or (0,))[0]
        if known and len(known) != outputs:
            raise CheckpointError(
                f'The config beside "{files.weights}" names {len(known)} labels, and its head has '
                f"{outputs} outputs. Mend the config, or pass task= and classes= for a new head."
            )
        labels = labels or [known.get(str(at), f"LABEL_{at}") for at in range(len(known))]
        kind = {} if model.new else {"problem_type": config.get("problem_type")}
        annotate(head.node.layer, origin=json.dumps({"labels": list(labels)} | kind))


def source_of(files: Files) -> dict[str, str]:
    """The part of an origin that finds a model's files again."""
    if files.hub_id:
        return {"source": files.source}
    return {"source": str(files.weights.parent.resolve()), "typed": files.typed_folder}


def origin_of(node: Node) -> dict[str, Any]:
    return json.loads(node.layer.notes.origin or "{}")


def base_name(origin: Mapping[str, Any]) -> str:
    """The id or the folder that a model was loaded from, as the user typed it."""
    if "typed" in origin:
        return origin["typed"]
    source = origin["source"]
    if Path(source).anchor == Path.cwd().anchor:  # a checkpoint's, once typed as absolute
        return os.path.relpath(source)
    return without_commit(source)[0]


def write_origins(scope: Scope) -> dict[str, Any]:
    """The "origin" section of a checkpoint. Empty if no layer has an origin."""
    layers = {scope.relative(n.path): origin_of(n) for n in scope.nodes if n.layer.notes.origin}
    return {"origin": {"version": _VERSION, "layers": layers}} if layers else {}


def placed_origins(extra: Mapping[str, Any], file: Path) -> Mapping[str, Any]:
    """The sections of a checkpoint, with each local base named relative to `file`."""
    if "origin" not in extra:
        return extra
    layers = {path: _stored(origin, file) for path, origin in extra["origin"]["layers"].items()}
    return {**extra, "origin": {**extra["origin"], "layers": layers}}


def read_origins(manifest: Manifest) -> dict[str, str]:
    """The origin of each layer that has one, in JSON, by its path."""
    if (section := manifest.extra.get("origin")) is None:
        return {}
    require_version(section, _VERSION, "origin")
    return {
        path: json.dumps(_opened(typed(origin, dict), manifest.file))
        for path, origin in section["layers"].items()
    }


def _stored(origin: dict[str, Any], file: Path) -> dict[str, Any]:
    if "source" not in origin:
        return origin
    stored = origin | {"source": stored_source(origin["source"], file)}
    if is_absolute(origin.get("typed", "")):
        stored["typed"] = None
    return stored


def _opened(origin: dict[str, Any], file: Path) -> dict[str, Any]:
    if "source" not in origin:
        return origin
    opened = origin | {"source": opened_source(typed(origin["source"], str), file)}
    if origin.get("typed", "") is None:  # an absolute path was typed, perhaps on another machine
        del opened["typed"]
    typed(opened.get("typed", ""), str)
    return opened
