"""A ResNet of timm's as transformers' ResNet, which has the same layers under other names."""

import re
from typing import Any

from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Config, Shapes

_BLOCK = re.compile(r"layer(\d)\.(\d+)\.(?:(conv|bn)(\d)|downsample\.([01]))\.(\w+)")
_PARTS = {"conv": "convolution", "0": "convolution", "bn": "normalization", "1": "normalization"}
_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_KEPT = "architectures", "id2label", "label2id", "problem_type"


def is_timm(config: Config) -> bool:
    return "model_type" not in config


def renamed(path: str, headed: bool) -> str:
    """The name in transformers' ResNet, with a head or without, of a path in timm's."""
    if path.startswith("fc."):
        return path.replace("fc", "classifier.1", 1)
    if found := _BLOCK.fullmatch(path):
        stage, block, part, number, skip, name = found.groups()
        layer = "shortcut" if skip else f"layer.{int(number) - 1}"
        path = f"encoder.stages.{int(stage) - 1}.layers.{block}.{layer}.{_PARTS[part or skip]}"
    else:
        part, _, name = path.partition("1.")
        path = f"embedder.embedder.{_PARTS[part]}"
    return f"resnet.{path}.{name}" if headed else f"{path}.{name}"


def config_of(config: Config, shapes: Shapes) -> dict[str, Any]:
    last = 3 if "layer1.0.conv3.weight" in shapes else 2
    firsts = (f"layer{stage}.0.conv{last}.weight" for stage in range(1, 5))
    widths = [shapes[path][0] for path in firsts if path in shapes]
    depths = [0] * len(widths)
    for path, shape in shapes.items():
        found = _BLOCK.fullmatch(path)
        if found and found.group(3, 4) == ("conv", "2"):  # of which each block has one
            stage = int(found[1]) - 1
            depths[stage] += 1
            if shape[:2] != (widths[stage] // (4 if last == 3 else 1),) * 2:
                raise CheckpointError(
                    f'"{path}" is wider than in transformers\' ResNet, or has groups, so the '
                    "export could not be opened. Keep the model with block.save."
                )
    return {name: config[name] for name in _KEPT if name in config} | {
        "model_type": "resnet",
        "layer_type": "bottleneck" if last == 3 else "basic",
        "num_channels": shapes["conv1.weight"][1],
        "embedding_size": shapes["conv1.weight"][0],
        "hidden_sizes": widths,
        "depths": depths,
    }


def preprocessor_of(settings: Config) -> dict[str, object]:
    """The config of transformers' image processor for timm's `pretrained_cfg`."""
    return {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": settings.get("input_size", [224])[-1]},
        "crop_pct": settings.get("crop_pct", 0.875),
        "resample": _RESAMPLING.get(settings.get("interpolation", "bicubic"), 3),
        "image_mean": settings.get("mean", [0.485, 0.456, 0.406]),
        "image_std": settings.get("std", [0.229, 0.224, 0.225]),
    }
