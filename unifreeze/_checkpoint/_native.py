"""Native models, which are transformers' own classes: judging one by its config, and storing it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from unifreeze._checkpoint._adapters import is_fused
from unifreeze._checkpoint._manifest import typed
from unifreeze._checkpoint._origins import origin_of
from unifreeze._checkpoint._weights import Weights
from unifreeze._edit._replace import low_rank_of, spec_of
from unifreeze._engines import backend_named, builder_of, first_working
from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Config, NotOurs, refuse
from unifreeze._models._published import TASKS, Published
from unifreeze._models._registry import recognise, require_loadable
from unifreeze._models._resnet import is_plain_resnet
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, Scope, join
from unifreeze.backend import Backend, Transformers
from unifreeze.nn import Spec

SECTION = "transformers"
INSTALL = 'Install unifreeze with its "transformers" extra, or run: pip install torch transformers'
_VERSION = 1
_OTHER_HEADS = "QuestionAnswering", "MultipleChoice", "MaskedImageModeling", "DoubleHeadsModel"


@dataclass(frozen=True)
class Request:
    """What is asked of `load`. A command that only looks at a model names no backend."""

    source: str
    backend: Backend | None = None
    native: bool = False
    task: str | None = None
    classes: int | None = None

    def judge(self, config: Config) -> Backend | None:
        """Refuses what a config alone shows to be unloadable. Gives a native model's backend."""
        require_loadable(self.source, config)
        backend = self.for_transformers() if self.native else self._unless_ours(config)
        if backend:
            outline_of(backend, config, self.task)
        return backend

    def _unless_ours(self, config: Config) -> Backend | None:
        if is_plain_resnet(config):
            return None
        try:
            self.require_our_head(config)
            recognise(self.source, Published(config, {}, self.task, self.classes))
        except NotOurs as cause:
            if "model_type" not in config:
                raise
            return self.for_transformers(cause)
        except CheckpointError:  # it may only want the shapes of the weights
            pass
        return None

    def require_our_head(self, config: Config) -> None:
        """Raises `NotOurs` if the file's head is to be kept, and no family of ours has it."""
        names = config.get("architectures")
        name = str(names[0]) if isinstance(names, list) and names else ""
        if self.backend and not self.task and name.endswith(_OTHER_HEADS):
            refuse(f"is a {name}")

    def for_transformers(self, cause: NotOurs | None = None) -> Backend:
        """The backend, if it can make transformers' models. `cause` says why one is needed."""
        backend = self.backend or backend_named(first_working(["torch"]))
        needs = "needs transformers' own class"
        if cause:
            needs += f", since it {cause.what}"
        if backend.transformers is None:
            raise CheckpointError(
                f'"{self.source}" {needs}. That does not run on {backend.name}. '
                'Load it with engine="torch", which is --engine torch on the command line.'
            )
        if find_spec("transformers") is None:
            raise CheckpointError(f'"{self.source}" {needs}. {INSTALL}')
        return backend


def transformers_of(backend: Backend) -> Transformers:
    assert backend.transformers is not None
    return backend.transformers


def place_of(backend: Backend, native: object) -> Place:
    layer = backend.view(native)
    assert layer is not None
    return Place(backend, layer, "", layer)


def outline_of(backend: Backend, config: Config, task: str | None = None) -> Place:
    """The model that a config describes, or the one with a task's head, without any memory."""
    return place_of(backend, transformers_of(backend).outline(config, TASKS.get(task or "", "")))


def outline_in(backend: Backend, config: Config, weights: Weights) -> Place:
    """The outline of the model that a file holds: a bare one, if all of the named head is absent.

    Many sentence-transformers models keep the config of the masked model that they began as.
    """
    outline = outline_of(backend, config)
    scope = outline.scope()
    body = outline.root.inner.base_model_prefix
    own = (use for entry, use in scope.entries.items() if entry.learnable)
    head = {use.path.partition(".")[0] for use in own} - {body}
    stored = {part for name in weights.arrays for part in name.split(".")}
    if body in scope.node.children and head and stored.isdisjoint({body, *head}):
        return outline_of(backend, {**config, "architectures": None})
    return outline


def with_labels(config: Config, labels: list[str]) -> Config:
    """The config for a new head."""
    others = {k: x for k, x in config.items() if k not in ("num_labels", "problem_type")}
    names = {str(at): label for at, label in enumerate(labels)}
    return others | {"id2label": names, "label2id": {x: at for at, x in enumerate(labels)}}


def head_of(outline: Place, config: Config) -> list[str]:
    """The paths of the layers whose sizes follow the number of classes."""
    name = outline.root.type_name
    if not name.removesuffix("WithTeacher").endswith(tuple(TASKS.values())):
        return []
    count = outline.root.inner.config.num_labels
    wider = with_labels({**config, "architectures": [name]}, [str(at) for at in range(count + 1)])
    shapes = {use.path: use.value.shape for use in outline_of(outline.backend, wider).scope().uses}
    uses = outline.scope().uses
    return list(dict.fromkeys(u.node.path for u in uses if u.value.shape != shapes.get(u.path)))


def labels_for_export(scope: Scope, path: str | None) -> Config:
    """The changes to a native model's config for a last layer that has got other classes."""
    head = scope.paths.get(f"{path}.base_layer") or scope.paths.get(path or "")
    if not (isinstance(head, Node) and head.uses):
        return {}
    origin = origin_of(head)
    count = (head.uses[0].value.shape or ())[0]
    if "labels" not in origin and count == scope.node.layer.inner.config.num_labels:
        return {}
    known = origin.get("labels", [])
    labels = [*known, *(f"LABEL_{at}" for at in range(len(known), count))]
    names = {"id2label": dict(enumerate(labels)), "label2id": {x: n for n, x in enumerate(labels)}}
    return names | {"problem_type": origin.get("problem_type")}


def require_enough(source: str, outline: Place, head: list[str], weights: Weights) -> None:
    """Refuses a config that describes far more than its file holds, before any memory is taken."""
    uses = outline.scope().entries.values()
    body = (use for use in uses if use.entry.learnable and use.node.path not in head)
    described = sum(math.prod(use.value.shape or ()) for use in body)
    stored = sum(map(math.prod, weights.shapes.values()))
    if described > 3 * stored:
        raise CheckpointError(
            f'The config of "{source}" describes a {outline.root.type_name} of {described:,} '
            f"parameters, and its weights hold {stored:,}. Mend the config, or name another model."
        )


@dataclass(frozen=True)
class SavedNative:
    """What a checkpoint holds to make a native model again.

    Attributes:
        config: transformers' config, which names the class.
        generation: Its settings for generating text.
        layers: The specs that took the place of its layers, by path.
        adapters: For each rank, scale and dropout of LoRA, the paths of what it adapts.
        types: By path, the classes that are not transformers', which may have been put there.
    """

    config: Config
    generation: Config
    layers: Mapping[str, Spec]
    adapters: Mapping[tuple[int, float, float], list[str]]
    types: Mapping[str, str]

    @staticmethod
    def of(weights: Weights) -> SavedNative | None:
        """None for a file that `save` did not write from a native model."""
        return weights.section(SECTION, _VERSION, _read_native)


def _read_native(data: dict[str, Any]) -> SavedNative:
    adapters: dict[tuple[int, float, float], list[str]] = {}
    for path, (rank, scale, dropout) in data["adapters"].items():
        adapters.setdefault((rank, float(scale), float(dropout)), []).append(path)
    return SavedNative(
        typed(data["config"], dict),
        typed(data["generation"], dict),
        {path: Spec.from_dict(spec) for path, spec in data["layers"].items()},
        adapters,
        typed(data["types"], dict),
    )


def write_native(scope: Scope, backend: Backend) -> dict[str, Any]:
    """The section that `SavedNative` reads. Empty for any other model, and for a part of one."""
    if not (scope.whole and origin_of(scope.node).get("native")):
        return {}
    config, generation = transformers_of(backend).configs(scope.node.layer)
    layers, adapters = {}, {}
    for parent, node in _added_layers(scope.node):
        path = scope.relative(node.path)
        wiring = low_rank_of(node)
        if (spec := spec_of(node)) and not is_fused(node):
            layers[path] = spec.to_dict()
        elif wiring:
            if form := builder_of(backend).fused(parent.layer).get(node.name):
                path = scope.relative(join(parent.path, form.weight))
            dropout = node.children.get("lora_dropout")
            rank = (node.children["lora_B"].uses[0].value.shape or ())[1]
            adapters[path] = rank, wiring.scale, dropout.layer.notes.spec.p if dropout else 0.0
    fields = {"config": config, "generation": generation, "layers": layers, "adapters": adapters}
    return {SECTION: {"version": _VERSION, **fields, "types": _types_in(scope)}}


def _types_in(scope: Scope) -> dict[str, str]:
    """The names of the classes that are not transformers' own, which it may rename, by path."""
    others = (
        n for n in scope.nodes if not n.layer.layer_class.__module__.startswith("transformers.")
    )
    return {scope.relative(node.path): node.layer.type_name for node in others}


def _added_layers(parent: Node) -> Iterator[tuple[Node, Node]]:
    """The outermost layers that were made from specs, each with its parent."""
    for node in parent.children.values():
        if node.layer.notes.spec is None:
            yield from _added_layers(node)
        else:
            yield parent, node
