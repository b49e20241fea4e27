"""What a loaded model remembers for an export: its config and files, and its head's labels."""

import json
from collections.abc import Sequence
from typing import Any

from unifreeze._checkpoint._manifest import Manifest, require_version, typed
from unifreeze._models._architecture import Architecture
from unifreeze._models._published import TASKS
from unifreeze._tree._commit import annotate
from unifreeze._tree._scan import Node, Scope

_VERSION = 1
_LABELS = "id2label", "label2id", "num_labels", "_num_labels", "label_names", "problem_type"


def note_origin(
    scope: Scope, model: Architecture, source: str, labels: Sequence[str] | None
) -> None:
    """The labels lie on the head itself, so that they go when it is replaced."""
    if not model.name:
        return
    config = model.config
    own = {name: x for name, x in config.items() if name not in _LABELS}
    origin = {"source": source, "config": own | {"architectures": [model.name]}}
    annotate(scope.node.layer, origin=json.dumps(origin))
    if model.name.endswith(tuple(TASKS.values())):
        names = config.get("label_names")  # as timm lists them
        listed = {str(at): name for at, name in enumerate(names)} if type(names) is list else {}
        known = {} if model.new else config.get("id2label") or listed
        labels = labels or [known.get(str(at), f"LABEL_{at}") for at in range(len(known))]
        kind = {} if model.new else {"problem_type": config.get("problem_type")}
        annotate(scope.uses[-1].node.layer, origin=json.dumps({"labels": list(labels)} | kind))


def origin_of(node: Node) -> dict[str, Any]:
    return json.loads(node.layer.notes.origin or "{}")


def write_origins(scope: Scope) -> dict[str, Any]:
    """A section of a checkpoint, if there is anything to say."""
    layers = {scope.relative(n.path): origin_of(n) for n in scope.nodes if n.layer.notes.origin}
    return {"origin": {"version": _VERSION, "layers": layers}} if layers else {}


def read_origins(manifest: Manifest) -> dict[str, str]:
    if (section := manifest.extra.get("origin")) is None:
        return {}
    require_version(section, _VERSION, "origin")
    return {path: json.dumps(typed(each, dict)) for path, each in section["layers"].items()}
