"""The model that a run starts from: what it takes, seen in its files, and a head for it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import unifreeze as uf
from unifreeze._checkpoint._architectures import model_in
from unifreeze._checkpoint._native import Request, SavedNative, outline_of
from unifreeze._checkpoint._origins import origin_of, read_origins
from unifreeze._checkpoint._sources import Files, locate
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._cli._classifier import Classifier, Steps, classifier_in
from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._images import Images
from unifreeze._cli._data._preprocessing import preprocessing_of
from unifreeze._cli._data._stock_steps import stock_preprocessing, stock_tokenizing
from unifreeze._cli._data._tokenizing import Tokenizing, Tokens, tokenizing_of
from unifreeze._edit._replace import leaves, low_rank_of
from unifreeze._engines import backend_named
from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Architecture, Config
from unifreeze._models._bert import UnclearHead
from unifreeze._models._published import TASKS
from unifreeze._models._registry import require_loadable
from unifreeze._tree._commit import annotate
from unifreeze._tree._place import Place
from unifreeze.backend import Backend, NoSuchHead
from unifreeze.data import Sequences

_TASKS: dict[Kind, str] = {"image": "image", "text": "sequence"}
_CAUSAL = "gpt2", "llama", "mistral", "qwen2", "qwen3"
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
    native: bool  # it is transformers' own class
    biased: bool  # whether its head has a bias, which that of a causal model has not

    @staticmethod
    def open(source: str, engine: str | None = None) -> "Pretrained":
        """Looks at a model's files, without its weights. Refuses one that cannot be trained."""
        request = Request(source)

        def judge(config: Config) -> None:
            if backend := request.judge(config):
                _classifier_of_native(source, backend, config)
                if engine not in (None, backend.name):
                    Request(source, backend_named(str(engine))).judge(config)

        files = locate(source, judge=judge)
        weights = Weights(files.weights)
        with faults_of(files.weights):
            notes = read_origins(weights.manifest) if weights.manifest else {}
        origins = {path: json.loads(text) for path, text in notes.items()}
        origin = origins.get("", {})
        config = origin.get("config", {}) if weights.manifest else files.config()
        if saved := SavedNative.of(weights):
            config = saved.config
        try:
            model = model_in(request, files, weights)
        except UnclearHead:  # it is kept only if its labels are the data's
            model = model_in(Request(source, task="sequence"), files, weights)
        name = (config.get("architectures") or [""])[0]
        if isinstance(model, Architecture):
            kind, channels = _inputs_of_ours(source, model, config)
            biased = config.get("model_type") not in _CAUSAL
            name = name if weights.manifest else model.name
        else:
            kind, outline = _classifier_of_native(source, model, config)
            channels = (config.get("vision_config") or config).get("num_channels", 3)
            biased = [u for u in outline.scope().uses if u.entry.learnable][-1].name == "bias"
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
            channels=channels,
            config=config,
            home=origin.get("source", ""),
            saved=weights.manifest is not None,
            tuned=tuned,
            classes=tuned.classes if tuned else tuple(labels),
            native=not isinstance(model, Architecture),
            biased=biased,
        )

    def steps(self) -> Steps | None:
        """Its own tokenizer or preprocessing. None if its files do not say."""
        return self._steps

    @cached_property
    def _steps(self) -> Steps | None:
        if self.tuned:
            return self.tuned.steps
        files = locate(self.home) if self.home and not self.files.config() else self.files
        if self.kind == "image":
            return preprocessing_of(files) or stock_preprocessing(self.source, files)
        plain = tokenizing_of(self.source, files, self.config)
        return plain or stock_tokenizing(self.source, files, self.config)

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
        origin = origin_of(net._place.scope().node)
        if origin.get("native"):
            self._prepare_native(net, inputs)
        path = origin.get("head") or _last_layer(net)
        if path is None:  # it was saved without a head
            head = uf.nn.Linear(net.predict(inputs[np.arange(1)]).size, len(classes))
            if "fc" in net.children():
                return net.replace("fc", head, seed=seed), "fc"
            parts = uf.nn.Sequential(base=net, flatten=uf.nn.Flatten(), head=head)
            return uf.build(parts, seed=seed), "head"
        before = {p.path: p.numpy() for p in net[path].parameters()}
        width = before[f"{path}.weight"].shape[1]
        net.replace(path, uf.nn.Linear(width, len(classes), self.biased), seed=seed)
        for value in net[path].parameters() if kept else ():
            rows = value.numpy()
            earlier = before.get(value.path, np.zeros(len(self.classes)))
            rows[[classes.index(c) for c in kept]] = earlier[[self.classes.index(c) for c in kept]]
            value.assign(rows)
        annotate(net[path]._place.layer(), origin=json.dumps({"labels": list(classes)}))
        return net, path

    def _prepare_native(self, net: uf.Block, inputs: Inputs) -> None:
        """Tells a text model its padding, or sees that an image model takes these images."""
        steps = self.steps()
        if isinstance(steps, Tokenizing):
            # Without it, a causal model cannot find the last token of a text in a batch.
            for config in (net.native.config, net.native.config.get_text_config()):
                if getattr(config, "pad_token_id", None) is None:
                    config.pad_token_id = steps.padding
            return
        assert isinstance(inputs, Images)
        try:
            net.predict(inputs[np.arange(1)])
        except (ValueError, RuntimeError, TypeError) as error:
            raise CheckpointError(
                f'"{self.source}" does not take images of the shape {inputs.shape[1:]} '
                f"({error!s:.200}). Leave --image-size out, or set it to the model's own."
            ) from None


def _inputs_of_ours(source: str, model: Architecture, config: Config) -> tuple[Kind, int]:
    """What a model takes, and how many channels its images have."""
    layers = [layer for _, layer in leaves(model.spec) if layer._slots()]
    first = next((x for x in layers if isinstance(x, uf.nn.Conv2d | uf.nn.Embedding)), None)
    if isinstance(first, uf.nn.Conv2d):
        return "image", first.in_channels
    if not (first and config):
        raise CheckpointError(
            f'"{source}" does not take images, and is no text model of transformers. '
            f"Name another model, {_FROM_PYTHON}."
        )
    return "text", 0


def _classifier_of_native(source: str, backend: Backend, config: Config) -> tuple[Kind, Place]:
    """What transformers' classifier for a native model takes, and its outline."""
    require_loadable(source, config)
    if config.get("summary_type") == "last":  # as in XLNet
        raise CheckpointError(
            f'"{source}" classifies by the last position of a row, where the command has padding. '
            f"Name another model, {_FROM_PYTHON}."
        )
    for kind, task in _TASKS.items():
        with suppress(NoSuchHead):
            return kind, outline_of(backend, config, task)
    raise CheckpointError(
        f'transformers has no classifier of images or texts for "{source}", whose type is '
        f'"{config.get("model_type")}". Name another model, {_FROM_PYTHON}.'
    )


def _last_layer(net: uf.Block) -> str | None:
    """The path of a model's last layer with a weight, if that is linear."""
    last = [p for p in net.parameters() if p.role == "weight"][-1]
    return (last.path.rpartition(".")[0] or None) if len(last.shape or ()) == 2 else None
