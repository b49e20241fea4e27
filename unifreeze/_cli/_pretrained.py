"""The model that a run starts from: what it takes, seen in its files, and a head for it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import unifreeze as uf
from unifreeze._checkpoint._architectures import architecture_of
from unifreeze._checkpoint._origins import read_origins
from unifreeze._checkpoint._sources import Files, locate
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._cli._classifier import Classifier, Steps, classifier_in
from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._images import Images
from unifreeze._cli._data._preprocessing import preprocessing_of
from unifreeze._cli._data._tokenizing import Tokens, tokenizing_of
from unifreeze._edit._replace import leaves, low_rank_of
from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Config
from unifreeze._models._bert import UnclearHead
from unifreeze._models._published import TASKS
from unifreeze._tree._commit import annotate
from unifreeze.data import Sequences

_TASKS = {"image": "image", "text": "sequence"}
_CAUSAL = ("gpt2", "llama", "qwen2", "qwen3")
_FROM_PYTHON = "or train this one from Python with uf.Trainer"

Inputs = Images | Sequences | tuple[Tokens, Tokens]  # the last are padded ids, and their mask


@dataclass(frozen=True)
class Pretrained:
    source: str
    files: Files
    kind: Kind
    channels: int  # of its images
    config: Config
    home: str  # of a checkpoint, where the files of its base are
    saved: bool  # by unifreeze, with its layers
    tuned: Classifier | None
    classes: tuple[str, ...]  # of its head, where they are known

    @staticmethod
    def open(source: str) -> "Pretrained":
        """Looks at a model's files, without its weights. Refuses one that cannot be trained."""
        files = locate(source)
        weights = Weights(files.weights)
        with faults_of(files.weights):
            notes = read_origins(weights.manifest) if weights.manifest else {}
        origins = {path: json.loads(text) for path, text in notes.items()}
        origin = origins.get("", {})
        config = origin.get("config", {}) if weights.manifest else files.config()
        if config.get("model_type") in _CAUSAL:
            raise CheckpointError(
                f'"{source}" is a causal language model, which the command does not train. '
                f"Name an encoder such as distilbert/distilbert-base-uncased, {_FROM_PYTHON}."
            )
        try:
            model = architecture_of(source, files, weights)
        except UnclearHead:  # it is kept only if its labels are the data's
            model = architecture_of(source, files, weights, task="sequence")
        layers = [layer for _, layer in leaves(model.spec) if layer._slots()]
        first = next((x for x in layers if isinstance(x, uf.nn.Conv2d | uf.nn.Embedding)), None)
        kind: Kind = "image" if isinstance(first, uf.nn.Conv2d) else "text"
        if kind == "text" and not (first and config):
            raise CheckpointError(
                f'"{source}" does not take images, and is no text model of transformers. '
                f"Name another model, {_FROM_PYTHON}."
            )
        name = (config.get("architectures") or [""])[0] if weights.manifest else model.name
        classifies = name.endswith(TASKS[_TASKS[kind]])
        if weights.manifest and name and not (classifies or name.startswith("ResNet")):
            raise CheckpointError(
                f'"{source}" was saved as a {name}, without a head for {kind}s. Export it with '
                "`unifreeze export`, and pass that folder as --model."
            )
        named = config.get("id2label") or {}
        labels = [str(named.get(str(at))) for at in range(len(named))] if classifies else []
        labels = next((each["labels"] for each in origins.values() if "labels" in each), labels)
        tuned = classifier_in(weights)
        return Pretrained(
            source=source,
            files=files,
            kind=kind,
            channels=getattr(first, "in_channels", 0),
            config=config,
            home=origin.get("source", ""),
            saved=weights.manifest is not None,
            tuned=tuned,
            classes=tuned.classes if tuned else tuple(labels),
        )

    def steps(self) -> Steps | None:
        """Its own tokenizer or preprocessing. None if its files do not say."""
        if self.tuned:
            return self.tuned.steps
        files = locate(self.home) if self.home and not self.files.config() else self.files
        if self.kind == "image":
            return preprocessing_of(files)
        return tokenizing_of(self.source, files, self.config)

    def kept(self, classes: Sequence[str]) -> list[str]:
        """The classes whose rows of the head stay. A name shared with ImageNet is mere chance."""
        shared = [name for name in classes if name in self.classes]
        return shared if self.saved or len(shared) == len(self.classes) else []

    def with_head(
        self, engine: str, classes: Sequence[str], seed: int, inputs: Inputs, stock: bool = True
    ) -> tuple[uf.Block, str]:
        """The model with a head for the classes, and the path of its last layer.

        Without `stock`, a bare ResNet gets the head that a saved run of version 1 has.
        """
        kept = self.kept(classes)
        options: dict[str, Any] = {}
        if stock and not self.saved:
            options = {"task": _TASKS[self.kind], "classes": None if kept else classes}
        net = uf.load(self.source, engine=engine, **options)
        if any(map(low_rank_of, net._place.scope().nodes)):
            uf.recipes.merge(net)  # what an earlier run has learned is now part of the base
        path = _last_layer(net)
        if path is None:  # it was saved without a head
            head = uf.nn.Linear(net.predict(inputs[np.arange(1)]).size, len(classes))
            if "fc" in net.children():
                return net.replace("fc", head, seed=seed), "fc"
            parts = uf.nn.Sequential(base=net, flatten=uf.nn.Flatten(), head=head)
            return uf.build(parts, seed=seed), "head"
        before = {p.path: p.numpy() for p in net[path].parameters()}
        width = before[f"{path}.weight"].shape[1]
        net.replace(path, uf.nn.Linear(width, len(classes)), seed=seed)
        for value in net[path].parameters() if kept else ():
            rows = value.numpy()
            earlier = before.get(value.path, np.zeros(len(self.classes)))
            rows[[classes.index(c) for c in kept]] = earlier[[self.classes.index(c) for c in kept]]
            value.assign(rows)
        annotate(net[path]._place.layer(), origin=json.dumps({"labels": list(classes)}))
        return net, path


def _last_layer(net: uf.Block) -> str | None:
    """The path of a model's last layer with a weight, if that is linear."""
    last = [p for p in net.parameters() if p.role == "weight"][-1]
    return (last.path.rpartition(".")[0] or None) if len(last.shape or ()) == 2 else None
