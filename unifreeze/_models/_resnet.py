"""ResNets of any depth, in timm's naming and in transformers'."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from unifreeze import nn
from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Architecture, Config, Shapes, activation
from unifreeze._models._published import TASKS, Published
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._containers import Chain, Container, register_wirings
from unifreeze.nn._module import layers_of, register_modules, released_wiring

# timm's other families (resnet50d, resnetblur50, ...) differ in layers that hold no weights.
_PLAIN_TIMM = re.compile(r"(tv_)?(resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d)")
_SEEN_IN_WEIGHTS = {"layers", "channels", "num_classes", "in_chans", "base_width", "cardinality"}


@dataclass(frozen=True)
class ResNet(Chain):
    label = "ResNet"


class ResNetBlock(nn.Module):
    """`last(main(x) + skip(x))`, where the main path is every other layer, in order."""

    _shapeless = True
    _stored: ClassVar = {
        "skip": ("a layer's name, or null", lambda name: isinstance(name, str | None)),
        "last": ("a layer's name", lambda name: isinstance(name, str)),
    }

    def __init__(self, layers: Mapping[str, nn.Spec], skip: str | None, last: str) -> None:
        self.skip, self.last = skip, last
        vars(self).update(layers)

    def forward(self, input: Tensor) -> Tensor:
        x = input
        layers = layers_of(self)
        for name, layer in layers.items():
            if name not in (self.skip, self.last):
                x = layer(x)
        return layers[self.last](x + (layers[self.skip](input) if self.skip else input))


register_wirings(ResNet)
register_modules(ResNetBlock)
Shortcut = released_wiring("Shortcut", ResNetBlock)


def is_plain_resnet(config: Config) -> bool:
    """Whether a config allows for a plain ResNet of timm's, as one that names no model does."""
    return bool(
        "model_type" not in config
        and _PLAIN_TIMM.fullmatch(str(config.get("architecture", "resnet0")))
        and set(config.get("model_args", ())) <= _SEEN_IN_WEIGHTS
        and config.get("global_pool", "avg") == "avg"
    )


def timm_resnet(file: Published) -> Architecture | None:
    """A plain ResNet of timm's, or None. Its sizes come from the weights, not from the config."""
    config, shapes = file.config, file.shapes
    if not (is_plain_resnet(config) and {"conv1.weight", "layer1.0.conv1.weight"} <= shapes.keys()):
        return None
    if "architecture" not in config:
        raise CheckpointError(
            "Nothing in or beside these weights names their model. They fit a plain ResNet, but so "
            "do those of a blurred or dilated one, or of one with another activation. If it is "
            'plain, as torchvision\'s are, put a config.json with {"architecture": "resnet50"}, or '
            "its other name, beside the file."
        )
    width, channels = shapes["conv1.weight"][:2]
    task, classes = file.head(image="fc.weight")
    parts: dict[str, nn.Spec] = {
        "conv1": _conv(channels, width, 7, 2),
        "bn1": nn.BatchNorm2d(width),
        "act1": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, 2, 1),
    }
    for stage in range(1, 5):
        blocks: list[nn.Spec] = []
        while f"layer{stage}.{len(blocks)}.conv1.weight" in shapes:
            stride = 2 if stage > 1 and not blocks else 1
            block, width = _timm_block(shapes, f"layer{stage}.{len(blocks)}", width, stride)
            blocks.append(block)
        parts[f"layer{stage}"] = nn.Sequential(*blocks)
    parts["global_pool"] = nn.Sequential(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    parts["fc"] = nn.Linear(width, classes) if task else nn.Identity()
    name = "ResNet" + TASKS["image"] if task else "ResNetModel"
    model = Architecture(Container(ResNet(), parts), name=name)
    if not file.classes:
        return model
    return replace(model, unused=frozenset({"fc.weight", "fc.bias"}), new=("fc",))


def _timm_block(shapes: Shapes, prefix: str, width: int, stride: int) -> tuple[nn.Spec, int]:
    count = 3 if f"{prefix}.conv3.weight" in shapes else 2
    parts: dict[str, nn.Spec] = {}
    channels = width
    for i in range(1, count + 1):
        out, per_group, kernel, _ = shapes[f"{prefix}.conv{i}.weight"]
        step = stride if i == count - 1 else 1  # the first 3 x 3 convolution strides
        parts[f"conv{i}"] = _conv(channels, out, kernel, step, channels // per_group)
        parts[f"bn{i}"] = nn.BatchNorm2d(out)
        parts[f"act{i}"] = nn.ReLU()
        channels = out
    skip = "downsample" if f"{prefix}.downsample.0.weight" in shapes else None
    if skip:
        parts[skip] = nn.Sequential(_conv(width, channels, 1, stride), nn.BatchNorm2d(channels))
    return ResNetBlock(parts, skip, f"act{count}"), channels


def transformers_resnet(file: Published) -> Architecture:
    """A classifier gives logits; a bare `ResNetModel` gives its pooled features."""
    config = file.config
    task, classes = file.head(image="classifier.1.weight")
    act = activation(config.get("hidden_act", "relu"))
    width = config.get("embedding_size", 64)
    stem = _conv_layer(config.get("num_channels", 3), width, 7, 2, act)
    embedder = nn.Sequential(embedder=stem, pooler=nn.MaxPool2d(3, 2, 1))
    stages: list[nn.Spec] = []
    for depth, out in zip(config["depths"], config["hidden_sizes"], strict=True):
        stride = 2 if stages or config.get("downsample_in_first_stage") else 1
        blocks = [_transformers_block(config, width, out, stride, act)]
        blocks += [_transformers_block(config, out, out, 1, act) for _ in range(depth - 1)]
        stages.append(nn.Sequential(layers=nn.Sequential(*blocks)))
        width = out
    body: dict[str, nn.Spec] = {
        "embedder": embedder,
        "encoder": nn.Sequential(stages=nn.Sequential(*stages)),
        "pooler": nn.AdaptiveAvgPool2d(1),
    }
    if not (task or file.has("resnet.")):
        return Architecture(Container(ResNet(), body), name="ResNetModel")
    last = nn.Linear(width, classes) if task else nn.Identity()
    inner = nn.Sequential(**body)
    head = {"classifier": nn.Sequential(nn.Flatten(), last)}
    model = file.model("ResNet" + TASKS["image"], "resnet", inner, head)
    return replace(model, spec=Container(ResNet(), {"resnet": inner, **head}))


def _transformers_block(config: Config, width: int, out: int, stride: int, act: nn.Spec) -> nn.Spec:
    parts: dict[str, nn.Spec] = {}
    inner = nn.ReLU()  # transformers uses hidden_act only in the stem and after the sum
    if width != out or stride != 1:
        parts["shortcut"] = _conv_layer(width, out, 1, stride)
    if config.get("layer_type", "bottleneck") == "basic":
        layers = [_conv_layer(width, out, 3, stride, inner), _conv_layer(out, out, 3, 1)]
    else:
        strides = (stride, 1) if config.get("downsample_in_bottleneck") else (1, stride)
        layers = [
            _conv_layer(width, out // 4, 1, strides[0], inner),
            _conv_layer(out // 4, out // 4, 3, strides[1], inner),
            _conv_layer(out // 4, out, 1, 1),
        ]
    main = {"layer": nn.Sequential(*layers), "activation": act}
    return ResNetBlock(parts | main, "shortcut" if parts else None, "activation")


def _conv_layer(
    width: int, out: int, kernel: int, stride: int, act: nn.Spec | None = None
) -> nn.Spec:
    parts = {"convolution": _conv(width, out, kernel, stride), "normalization": nn.BatchNorm2d(out)}
    if act:
        parts["activation"] = act
    return nn.Sequential(**parts)


def _conv(width: int, out: int, kernel: int, stride: int, groups: int = 1) -> nn.Spec:
    return nn.Conv2d(width, out, kernel, stride, kernel // 2, groups=groups, bias=False)
