"""How a model wants its images: read from its config, and stored in what `finetune` saves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unifreeze._checkpoint._manifest import require_version, typed
from unifreeze._checkpoint._sources import Files
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._errors import CheckpointError

MAX_SIZE = 4096
SECTION = "classifier"
_VERSION = 1
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `size / crop`, cut out the middle square, and normalise."""

    size: int
    crop: float
    interpolation: str
    mean: tuple[float, ...]  # one for each channel, of pixels from 0 to 1
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        sized = 0 < self.size <= MAX_SIZE and 0.1 <= self.crop <= 1
        channels = len(self.mean) == len(self.std) and len(self.std) in (1, 3) and min(self.std) > 0
        if not (sized and channels and self.interpolation.upper() in Image.Resampling.__members__):
            raise ValueError(f"{self} is not valid")

    def square(self, image: Image.Image) -> NDArray[np.uint8]:
        """The pixels that the model sees, as (channels, size, size)."""
        image = image.convert("RGB" if len(self.mean) == 3 else "L")
        short, shortest = int(self.size / self.crop), min(image.size)
        width, height = (int(short * side / shortest) for side in image.size)
        left, top = (round((side - self.size) / 2) for side in (width, height))
        # Resizing only the part that stays keeps a long, thin image from becoming huge.
        x, y = image.width / width, image.height / height
        right, bottom = (left + self.size) * x, (top + self.size) * y
        box = (left * x, top * y, min(right, image.width), min(bottom, image.height))
        kernel = Image.Resampling[self.interpolation.upper()]
        pixels = np.asarray(image.resize((self.size, self.size), kernel, box))
        return np.atleast_3d(pixels).transpose(2, 0, 1)

    def normalise(self, squares: NDArray[np.uint8]) -> NDArray[np.float32]:
        mean, std = (np.array(part, np.float32)[:, None, None] for part in (self.mean, self.std))
        batch = squares.astype(np.float32, order="C")
        batch -= 255 * mean
        batch /= 255 * std
        return batch


@dataclass(frozen=True)
class Classifier:
    """What it takes to use a saved model on image files."""

    classes: tuple[str, ...]
    preprocessing: Preprocessing
    engine: str  # the one that trained it

    def to_dict(self) -> dict[str, Any]:
        steps = self.preprocessing
        return {
            "version": _VERSION,
            "classes": list(self.classes),
            "engine": self.engine,
            "size": steps.size,
            "crop": steps.crop,
            "interpolation": steps.interpolation,
            "mean": list(steps.mean),
            "std": list(steps.std),
        }


def classifier_in(weights: Weights) -> Classifier | None:
    if weights.manifest is None or SECTION not in weights.manifest.extra:
        return None
    with faults_of(weights.path):
        data = weights.manifest.extra[SECTION]
        require_version(data, _VERSION, SECTION)
        mean, std = (tuple(map(float, data[name])) for name in ("mean", "std"))
        return Classifier(
            tuple(typed(name, str) for name in data["classes"]),
            Preprocessing(typed(data["size"], int), data["crop"], data["interpolation"], mean, std),
            typed(data["engine"], str),
        )


def preprocessing_of(files: Files) -> Preprocessing | None:
    """The model's own, from what `finetune`, timm or transformers wrote. None if none did."""
    if classifier := classifier_in(Weights(files.weights)):
        return classifier.preprocessing
    try:
        if timm := files.config().get("pretrained_cfg"):
            return _from_timm(timm)
        processor = files.config("preprocessor_config.json")
        return _from_transformers(processor) if processor else None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise CheckpointError(
            f'Cannot read the preprocessing in "{files.weights.parent}": {error}. Fix its config.'
        ) from None


def imagenet_preprocessing() -> Preprocessing:
    return Preprocessing(224, 0.875, "bilinear", *_IMAGENET)


def _from_timm(config: Mapping[str, Any]) -> Preprocessing:
    return Preprocessing(
        int(config.get("input_size", [224])[-1]),
        min(float(config.get("crop_pct", 0.875)), 1.0),
        config.get("interpolation", "bicubic"),
        tuple(map(float, config.get("mean", _IMAGENET[0]))),
        tuple(map(float, config.get("std", _IMAGENET[1]))),
    )


def _from_transformers(config: Mapping[str, Any]) -> Preprocessing:
    size = _side(config.get("size", 224))
    crop = float(config.get("crop_pct") or 1) if size < 384 else 1.0
    if config.get("do_center_crop") and config.get("crop_size"):
        size, crop = _side(config["crop_size"]), min(_side(config["crop_size"]) / size, 1.0)
    mean, std = config.get("image_mean", _IMAGENET[0]), config.get("image_std", _IMAGENET[1])
    if not config.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    kernel = Image.Resampling(config.get("resample", 2)).name.lower()
    return Preprocessing(size, crop, kernel, tuple(map(float, mean)), tuple(map(float, std)))


def _side(size: Any) -> int:
    return int((size.get("shortest_edge") or size["height"]) if isinstance(size, Mapping) else size)
