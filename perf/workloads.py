"""The models, data and policies that both sides of a comparison get."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

import unifreeze as uf
from perf.baselines import Job, Weights
from unifreeze import nn

RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
POLICIES = ("all", "prefix", "head", "middle", "biases")
CLASSES = 10
TOKENS = 32
PIXELS = 96  # XLA's convolutions are pathologically slow on the feature maps of smaller images
# The share of Banking77's texts that have at most so many tokens, under MiniLM's tokenizer.
_LENGTH_QUANTILES = {0: 4, 0.01: 7, 0.1: 9, 0.25: 11, 0.5: 13, 0.75: 17, 0.85: 22, 0.9: 28}
_LENGTH_QUANTILES |= {0.95: 37, 0.98: 46, 0.995: 59, 0.999: 73, 0.9998: 87, 1: 98}


@dataclass(frozen=True)
class Workload:
    """A model whose head is "fc". `stages` are the layers before it, in order."""

    name: str
    weights: Weights
    build: Callable[[str], uf.Block]  # on an engine, with those weights
    inputs: Callable[[np.random.Generator, int], Any]
    batch_size: int
    lr: float
    stages: Sequence[str]

    def data(self, examples: int, seed: int = 0) -> tuple[Any, Any]:
        rng = np.random.default_rng(seed)
        return self.inputs(rng, examples), rng.integers(0, CLASSES, examples)

    def frozen(self, policy: str) -> Sequence[str]:
        """The stages that a policy freezes."""
        count = len(self.stages)
        spans = {
            "all": (0, 0),
            "prefix": (0, count * 5 // 6),
            "head": (0, count),
            "middle": (count // 2, count * 5 // 6),
        }
        return self.stages[slice(*spans[policy])]

    def policy(self, name: str) -> uf.Policy:
        if name == "biases":
            return uf.Policy().freeze().unfreeze("*.bias")
        frozen = self.frozen(name)
        return uf.Policy().unfreeze().freeze(*frozen) if frozen else uf.Policy().unfreeze()

    def job(self, policy: str) -> Job:
        """The same policy for a baseline, which knows only paths."""

        def trains(path: str) -> bool:
            if policy == "biases":
                return path.endswith(".bias")
            return not path.startswith(tuple(f"{stage}." for stage in self.frozen(policy)))

        return Job(self.name, self.weights, trains, self.lr)


def resnet(folder: Path) -> Workload:
    head = new_head(512)

    def build(engine: str) -> uf.Block:
        block = uf.load(RESNET, engine=engine).replace("fc", nn.Linear(512, CLASSES))
        return assigned(block, head)

    weights = load_file(hf_hub_download(RESNET, "model.safetensors")) | head
    stages = "conv1", "bn1", "layer1", "layer2", "layer3", "layer4"
    return Workload("resnet", weights, build, images, 8, 1e-4, stages)


def transformer(folder: Path) -> Workload:
    """MiniLM with a head. Dropout is off, since no two programs draw the same masks."""
    config = json.loads(Path(hf_hub_download(MINILM, "config.json")).read_bytes())
    config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    (folder / "config.json").write_text(json.dumps(config))
    file = shutil.copy(hf_hub_download(MINILM, "model.safetensors"), folder)
    head = new_head(384)

    def build(engine: str) -> uf.Block:
        base = uf.load(folder, engine=engine)
        spec = nn.Sequential(base=base, pool=nn.Pool("mean"), fc=nn.Linear(384, CLASSES))
        return assigned(uf.build(spec), head)

    used = {
        f"base.{path}": array
        for path, array in load_file(file).items()
        if not path.startswith("pooler.") and not path.endswith("position_ids")
    }
    stages = "base.embeddings", *(f"base.encoder.layer.{n}" for n in range(6))
    return Workload("transformer", used | head, build, texts, 4, 1e-4, stages)


def mlp(folder: Path, depth: int = 24, width: int = 64) -> Workload:
    """Layers so small that a step is mostly overhead."""
    rng, weights = np.random.default_rng(0), new_head(width)
    stages = [f"body.{n}" for n in range(depth)]
    for stage in stages:
        # At this scale neither the signal nor the gradient fades with depth.
        weights[f"{stage}.dense.weight"] = _normal(rng, 1.1 * width**-0.5, width, width)
        weights[f"{stage}.dense.bias"] = _normal(rng, 0.05, width)
    layers = (nn.Sequential(dense=nn.Linear(width, width), act=nn.Tanh()) for _ in stages)
    spec = nn.Sequential(body=nn.Sequential(*layers), fc=nn.Linear(width, CLASSES))

    def build(engine: str) -> uf.Block:
        return assigned(uf.build(spec, engine=engine), weights)

    def vectors(rng: np.random.Generator, count: int) -> Any:
        return _normal(rng, 1, count, width)

    return Workload("mlp", weights, build, vectors, 32, 1e-3, stages)


def table(rows: Sequence[int], shape: tuple[int, int]) -> Workload:
    """An embedding, a mean and a head. Half of the tokens are among the given rows."""
    embedding = _normal(np.random.default_rng(0), 0.05, *shape)
    head = new_head(shape[1])

    def build(engine: str) -> uf.Block:
        embed, fc = nn.Embedding.from_pretrained(embedding), nn.Linear(shape[1], CLASSES)
        spec = nn.Sequential(embed=embed, pool=nn.Pool("mean"), fc=fc)
        return assigned(uf.build(spec, engine=engine), head)

    def tokens(rng: np.random.Generator, count: int) -> Any:
        ids = rng.integers(0, shape[0], (count, TOKENS))
        ids[:, ::2] = rng.choice(rows, ids[:, ::2].shape)
        return ids

    return Workload("table", head | {"embed.weight": embedding}, build, tokens, 8, 1e-2, ["embed"])


def images(rng: np.random.Generator, count: int, pixels: int = PIXELS) -> Any:
    return _normal(rng, 1, count, 3, pixels, pixels)


def texts(rng: np.random.Generator, count: int, tokens: int = TOKENS) -> Any:
    mask = np.arange(tokens) < rng.integers(tokens // 2, tokens + 1, (count, 1))
    ids = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def text_lengths(rng: np.random.Generator, count: int) -> NDArray[np.int64]:
    """Numbers of tokens that are spread like Banking77's: 16 on average, and 98 at most."""
    drawn = np.interp(rng.random(count), list(_LENGTH_QUANTILES), list(_LENGTH_QUANTILES.values()))
    return np.rint(drawn).astype(np.int64)


def new_head(width: int) -> dict[str, Any]:
    rng = np.random.default_rng(1)
    weight = _normal(rng, width**-0.5, CLASSES, width)
    return {"fc.weight": weight, "fc.bias": _normal(rng, 0.05, CLASSES)}


def assigned(block: uf.Block, weights: Weights) -> uf.Block:
    for path, array in weights.items():
        block[path].assign(array)
    return block


def _normal(rng: np.random.Generator, scale: float, *shape: int) -> Any:
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "resnet": resnet,
    "transformer": transformer,
    "mlp": mlp,
}
