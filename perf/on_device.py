"""The cases of `--device`: torch loops on models with random weights, so nothing is downloaded.

An accelerator gets models of the real sizes. The CPU gets tiny ones, to try the cases out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from perf.contenders import Contender, Group
from perf.towers import Batch, Loop, Task, distilling, preferring, shuffled

Config = dict[str, object]


@dataclass(frozen=True)
class Sizes:
    """Of the data, and of each model where it differs from transformers' default."""

    steps: int  # in an epoch
    batch: int
    pixels: int
    tokens: int
    student: Config
    language: Config
    teacher: Config = field(default_factory=dict)
    resnet: Config = field(default_factory=dict)


def _layers(count: int, width: int, inner: int, heads: int) -> Config:
    return {
        "num_hidden_layers": count,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
    }


# ResNet-50, BERT-Base, MiniLM and SmolLM2. Ten epochs have enough steps for "auto" to judge by.
REAL = Sizes(
    steps=12,
    batch=32,
    pixels=224,
    tokens=256,
    student=_layers(6, 384, 1536, 12),
    language=_layers(30, 576, 1536, 9) | {"num_key_value_heads": 3, "vocab_size": 49152},
)
_SMALL = _layers(1, 8, 16, 2) | {"vocab_size": 200}
_SMALL_RESNET: Config = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
TINY = Sizes(2, 8, 16, 12, _SMALL, _SMALL, _SMALL, _SMALL_RESNET)


def group(device: str) -> Group:
    sizes = TINY if torch.device(device).type == "cpu" else REAL

    def make(who: str, what: str) -> Contender:
        torch.manual_seed(0)
        return Loop(task_named(what, sizes, device), fast=who == "fast")

    scale = "tiny" if sizes is TINY else "full-size"
    return Group(f"{scale} models on {name_of(device)}, {sizes.steps} batches", make, 0, 1)


def name_of(device: str) -> str:
    return torch.cuda.get_device_name(device) if device.startswith("cuda") else device


def task_named(what: str, sizes: Sizes, device: str) -> Task:
    def classifier(config: Config) -> nn.Module:
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**config))
        return model.to(device)

    if what == "distil":
        models = classifier(sizes.teacher), classifier(sizes.student)
        return distilling(*models, sizes.steps, sizes.batch, sizes.tokens)
    if what == "dpo":
        reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes.language))
        return preferring(reference.to(device), sizes.steps, sizes.batch // 4, sizes.tokens)
    return _probing(sizes, device, augmented=what == "augmented")


def _probing(sizes: Sizes, device: str, augmented: bool) -> Task:
    """A ResNet's head. Augmented images never come again."""
    images = torch.randn(sizes.steps * sizes.batch, 3, sizes.pixels, sizes.pixels)
    labels = torch.arange(len(images)) % 2
    config = transformers.ResNetConfig(**sizes.resnet)
    model = transformers.ResNetForImageClassification(config).to(device)
    # Without statistics of their own, the activations of random layers grow with each block.
    torch.optim.swa_utils.update_bn([images[: sizes.batch].to(device)], model)
    model.eval().resnet.requires_grad_(False)

    def batches(epoch: int) -> Iterator[Batch]:
        for rows in shuffled(len(images), sizes.batch, epoch):
            pixels = images[rows]
            if augmented:
                pixels[:, 0, 0, 0] = epoch
            yield {"pixels": pixels, "labels": labels[rows]}

    def loss(batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch["pixels"]).logits, batch["labels"])

    return Task(model, model, batches, loss, 0 if augmented else len(images))
