"""The model to export, as transformers would hold it: without LoRA, and with a config that fits."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze import nn
from unifreeze._checkpoint._native import labels_for_export
from unifreeze._checkpoint._origins import base_folder, base_name, origin_of
from unifreeze._checkpoint._sources import without_commit
from unifreeze._edit._replace import low_rank_of, spec_of
from unifreeze._errors import CheckpointError
from unifreeze._models._mean_pooling import MeanPool
from unifreeze._models._prompt import has_prompt, unprompted
from unifreeze._models._published import TASKS, Published
from unifreeze._models._registry import recognise
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, Scope, Use, join
from unifreeze._tree._types import computed_type, main_type
from unifreeze.backend import LowRank, TransformersModel
from unifreeze.nn._containers import Container
from unifreeze.nn._module import module_of

Arrays = dict[str, NDArray[np.generic]]
_KEEP = "Export the part that was loaded, or keep the whole with block.save."


@dataclass(frozen=True)
class Subject:
    """A model as an export sees it."""

    scope: Scope
    config: dict[str, Any]
    source: str  # its base: an absolute folder, or an id with its commit
    base_name: str  # its base, as the user typed it
    values: dict[str, Use]  # by the paths that they would have without LoRA
    adapters: dict[str, Node]  # by the paths of the layers that they adapt
    stock: TransformersModel | None = None  # for a wrapped model
    prompt: Use | None = None  # of prompt tuning, which is not among the `values`

    @property
    def name(self) -> str:
        return self.config["architectures"][0]

    @property
    def pools_by_mean(self) -> bool:
        return any(module_of(node.layer) is MeanPool for node in self.scope.nodes)

    def read(self, path: str) -> NDArray[np.generic]:
        """The array at a path, in the type that the model computes in."""
        use = self.values[path]
        return use.value.read().astype(computed_type(use), copy=False)


def subject_of(place: Place) -> Subject:
    scope = place.scope()
    adapters = {scope.relative(node.path): node for node in scope.nodes if low_rank_of(node)}
    factors = {
        use
        for node in adapters.values()
        for name in ("lora_A", "lora_B")
        for use in node.children[name].uses
    }
    prompt = scope.node.uses[0] if has_prompt(scope.node.layer) else None
    values = {
        scope.relative(use.path).replace(".base_layer.", "."): use
        for use in scope.uses
        if use not in factors and use is not prompt and use.value.persistent
    }
    origin = origin_of(scope.node) if scope.whole else {}
    if "config" in origin:
        config = _fitted(origin["config"], values)
        _require_stock(scope, config, values)
        name = base_name(origin)
        return Subject(scope, config, origin["source"], name, values, adapters, prompt=prompt)
    changes = labels_for_export(scope, origin.get("head"))
    if scope.whole and (stock := place.backend.transformers_model(scope.node.layer, changes)):
        if origin.get("native"):
            source, name = origin["source"], base_name(origin)
            return Subject(scope, stock.config, source, name, values, adapters, stock)
        name = without_commit(stock.name_or_path)[0]
        source = base_folder(scope.node, stock.name_or_path) or _hub_source(stock, values)
        return Subject(scope, stock.config, source, name, values, adapters, stock)
    if hasattr(scope.node.layer.layer_class, "active_peft_config"):
        raise CheckpointError(
            f"{scope.title} is PEFT's. For its adapter, call its own save_pretrained. For a whole "
            "model, wrap and export what its merge_and_unload() gives."
        )
    raise CheckpointError(
        f"{scope.title} is neither a model of transformers nor one that uf.load built from such a "
        f"model's files. For a head that can be exported, pass task= to uf.load. {_KEEP}"
    )


def _hub_source(stock: TransformersModel, values: dict[str, Use]) -> str:
    """The id and commit of a wrapped model's base. Empty if it was built from a config."""
    if not stock.name_or_path:
        return ""
    repo, commit = without_commit(stock.name_or_path)
    commit = commit or stock.commit
    if not commit:
        from unifreeze._export._hub import loaded_commit  # slow to import

        arrays = (use.value.read() for use in values.values())
        commit = loaded_commit(repo, arrays, main_type(values.values()) or "float32")
    return f"{repo}@{commit}" if commit else repo


def _fitted(config: dict[str, Any], values: dict[str, Use]) -> dict[str, Any]:
    """The config, updated with the sizes, labels and ties that `grow` and `replace` changed."""
    uses = list(values.values())
    if "vocab_size" in config and uses[0].kind == "embedding":
        config["vocab_size"] = (uses[0].value.shape or ())[0]
    if config["architectures"][0].endswith(tuple(TASKS.values())):
        head = origin_of(uses[-1].node)
        count = (uses[-1].value.shape or ())[0]
        known = head.get("labels", [])
        labels = [*known, *(f"LABEL_{at}" for at in range(len(known), count))][:count]
        config["id2label"] = {str(at): label for at, label in enumerate(labels)}
        config["label2id"] = {label: at for at, label in enumerate(labels)}
        if kind := head.get("problem_type"):
            config["problem_type"] = kind
    if "lm_head.weight" in values:
        config["tie_word_embeddings"] = values["lm_head.weight"].entry is uses[0].entry
        outputs = (values["lm_head.weight"].value.shape or ())[0]
        if outputs != config.get("vocab_size", outputs):
            raise CheckpointError(
                f'The embedding has {config["vocab_size"]} tokens, and "lm_head" has {outputs}. '
                'Grow both alike, as with net["lm_head.weight"].grow(n, axis="out").'
            )
    return config


def _require_stock(scope: Scope, config: dict[str, Any], values: dict[str, Use]) -> None:
    """Refuses a model whose layers are not those that its own export would load as."""
    shapes = {path: use.value.shape or () for path, use in values.items()}
    config = {"architecture": "resnet0"} | config  # release 0.2 loaded files without one
    stock = recognise(scope.title, Published(config, shapes)).spec._described()
    if (path := _first_change(scope.node, stock, "")) is not None:
        raise CheckpointError(
            f'"{path}" is not the layer that a {config["architectures"][0]} has there, so the '
            f"export would compute something else. {_KEEP}"
        )


def _first_change(node: Node, stock: object, path: str) -> str | None:
    """The path of the first layer that differs from the spec `stock`, LoRA aside."""
    own = node.layer.notes.spec
    if isinstance(own, Container) and isinstance(own._wiring, LowRank):
        return _first_change(node.children["base_layer"], stock, path)
    if isinstance(stock, nn.Dropout) and own == nn.Dropout(0.0):  # the same at inference
        return None
    if module_of(node.layer) is MeanPool and stock == nn.Pool("first"):  # the export adds a layer
        return None
    if not (isinstance(own, Container) and isinstance(stock, Container) and node.children):
        return None if spec_of(node) == stock else path
    for name, theirs in zip_longest(node.children, stock._parts):
        if name != theirs:
            return join(path, name or theirs)
        found = _first_change(node.children[name], stock._parts[name], join(path, name))
        if found is not None:
            return found
    return None if unprompted(own._wiring) == stock._wiring else path
