"""How a model wants its images: as the config of timm or of a transformers processor says."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unifreeze._checkpoint._manifest import typed
from unifreeze._checkpoint._sources import Files
from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Config

MAX_SIZE = 4096
_MOST_RESIZED = 2**25  # pixels; a long, thin image would become larger than that
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

# What each of transformers' processors does where its config is silent.
_VIT: dict[str, Any] = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_CLIP: dict[str, Any] = {
    **{"size": 224, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_DEFAULTS = {
    "ViT": _VIT,
    "DeiT": _VIT | {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "ConvNext": _VIT | {"size": 384, "resample": 3, "crop_pct": 0.875},
    "Bit": _CLIP,
    "CLIP": _CLIP,
}
_USUAL = {"resnet": "ConvNext", "dinov2": "Bit", "vit": "ViT", None: "ViT"}  # by the model's type

Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class Preprocessing:
    """Resize, cut `size` out of the middle, and normalise."""

    size: Size
    resized: int | Size | None  # the shorter side, both sides, or as the image is
    interpolation: str
    mean: tuple[float, ...]  # one for each channel, of pixels from 0 to 1
    std: tuple[float, ...]
    white: float | None = None  # in files of more than 8 bits a pixel
    rounds: bool = False  # as version 1 did: it cuts around the rounded middle, while resizing

    def __post_init__(self) -> None:
        resized = (self.resized,) if isinstance(self.resized, int) else self.resized or ()
        sized = len(self.size) == 2 and all(0 < side <= MAX_SIZE for side in self.size)
        sized &= all(0 < side <= 10 * MAX_SIZE for side in resized)
        channels = len(self.mean) == len(self.std) and len(self.std) in (1, 3) and min(self.std) > 0
        known = self.interpolation.upper() in Image.Resampling.__members__
        if not (sized and channels and known and (self.white is None or self.white > 0)):
            raise ValueError(f"{self} is not valid")

    def at(self, side: int | None) -> Preprocessing:
        """The same steps for squares of another size, which show as much of an image."""
        if side is None or self.size == (side, side):
            return self
        resized = self.resized
        height, width = self.size
        if isinstance(resized, tuple):
            resized = round(resized[0] * side / height), round(resized[1] * side / width)
        elif resized is not None:
            resized = round(resized * side / min(self.size))
        return replace(self, size=(side, side), resized=resized)

    def cut(self, image: Image.Image) -> Image.Image:
        """The pixels that the model sees."""
        mode = "RGB" if len(self.mean) == 3 else "L"
        image = image if image.mode == mode else image.convert(mode)  # which would copy it
        height, width = self._resized(image.height, image.width)
        rows, columns = self.size
        top, left = (
            round(spare / 2) if self.rounds else spare // 2
            for spare in (height - rows, width - columns)
        )
        kernel = Image.Resampling[self.interpolation.upper()]
        if min(top, left) < 0 or (height * width <= _MOST_RESIZED and not self.rounds):
            return image.resize((width, height), kernel).crop(
                (left, top, left + columns, top + rows)
            )
        x, y = image.width / width, image.height / height
        right, bottom = min((left + columns) * x, image.width), min((top + rows) * y, image.height)
        return image.resize((columns, rows), kernel, (left * x, top * y, right, bottom))

    def normalise(self, images: list[Image.Image], by_pixel: bool = False) -> NDArray[np.float32]:
        """A batch with the channels first. With `by_pixel`, they stay last in its memory."""
        mean, std = (np.array(part, np.float32)[:, None, None] for part in (self.mean, self.std))
        pixels = np.stack([np.atleast_3d(np.asarray(image)) for image in images])
        batch = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="K" if by_pixel else "C")
        batch -= 255 * mean
        batch /= 255 * std
        return batch

    def to_dict(self) -> dict[str, object]:
        return dict(vars(self))

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Preprocessing:
        resized = data["resized"]
        return Preprocessing(
            _pair(data["size"]),
            _pair(resized) if isinstance(resized, list) else resized and typed(resized, int),
            data["interpolation"],
            *_statistics(data["mean"], data["std"]),
            data["white"] and float(data["white"]),
            typed(data["rounds"], bool),
        )

    @staticmethod
    def from_version_1(data: Mapping[str, Any]) -> Preprocessing:
        side = typed(data["size"], int)
        statistics = _statistics(data["mean"], data["std"])
        resized = int(side / data["crop"])
        return Preprocessing((side, side), resized, data["interpolation"], *statistics, rounds=True)

    def files(self) -> Mapping[str, str | bytes]:
        """The files for transformers, whose BiT processor can take every one of these steps."""
        sides = "height", "width"
        resized = self.resized or self.size
        size = {"shortest_edge": resized} if isinstance(resized, int) else None
        config = {
            "image_processor_type": "BitImageProcessor",
            "do_convert_rgb": len(self.mean) == 3,
            "do_resize": self.resized is not None,
            "size": size or dict(zip(sides, np.ravel(resized).tolist(), strict=True)),
            "resample": Image.Resampling[self.interpolation.upper()].value,
            "do_center_crop": True,
            "crop_size": dict(zip(sides, self.size, strict=True)),
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": self.mean,
            "image_std": self.std,
        }
        return {"preprocessor_config.json": json.dumps(config, indent=2)}

    def _resized(self, height: int, width: int) -> Size:
        if not isinstance(self.resized, int):
            return self.resized or (height, width)
        shortest = min(height, width)
        return int(self.resized * height / shortest), int(self.resized * width / shortest)


def preprocessing_of(files: Files) -> Preprocessing | None:
    """A model's preprocessing, from what timm or transformers wrote.

    None if neither did, or if it is a processor that only transformers can run.
    """
    config = files.config()
    try:
        if timm := config.get("pretrained_cfg"):
            return _from_timm(timm)
        processor = processor_settings(files)
        return _from_transformers(processor, config) if processor else None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise CheckpointError(
            f'Cannot read the preprocessing in "{files.weights.parent}": {error}. Fix its config.'
        ) from None


def processor_settings(files: Files) -> Config:
    """The config of transformers' image processor, which may be part of a larger processor's."""
    nested = files.config("processor_config.json").get("image_processor")
    return nested or files.config("preprocessor_config.json")


def imagenet_preprocessing() -> Preprocessing:
    return Preprocessing((224, 224), 256, "bilinear", _IMAGENET_MEAN, _IMAGENET_STD)


def _from_timm(config: Config) -> Preprocessing:
    side = int(config.get("input_size", [224])[-1])
    resized = int(side / min(float(config.get("crop_pct", 0.875)), 1.0))
    return Preprocessing(
        (side, side),
        (resized, resized) if config.get("crop_mode") == "squash" else resized,
        config.get("interpolation", "bicubic"),
        *_statistics(config.get("mean", _IMAGENET_MEAN), config.get("std", _IMAGENET_STD)),
    )


def _from_transformers(given: Config, model: Config) -> Preprocessing | None:
    name = given.get("image_processor_type") or given.get("feature_extractor_type")
    name = name or _USUAL.get(model.get("model_type"), "")
    family = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if family not in _DEFAULTS:
        return None
    config = _DEFAULTS[family] | {key: x for key, x in given.items() if x is not None}
    resized = _size(config["size"], square=family in ("ViT", "DeiT"))
    size = _size(resized, square=True)
    if family == "ConvNext" and isinstance(resized, int):
        resized = int(resized / config["crop_pct"]) if resized < 384 else size
    if config.get("do_center_crop"):
        size = _size(config["crop_size"], square=True)
    # Without a crop, images of any size can share a batch only if they are resized.
    stays = config.get("do_center_crop") and not config.get("do_resize", True)
    normalised = config.get("do_normalize", True)
    mean, std = (config["image_mean"], config["image_std"]) if normalised else (0, 1)
    top = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    channels = model.get("num_channels", 3)
    return Preprocessing(
        _pair(size),
        None if stays else resized,
        Image.Resampling(config["resample"]).name.lower(),
        *_statistics(*(np.broadcast_to(part, channels) / top for part in (mean, std))),
    )


def _size(size: Any, square: bool) -> int | Size:
    """A processor's size, as the shorter side or as both. `square` makes one number mean both."""
    if not isinstance(size, Mapping):
        if np.ndim(size):
            return _pair(size)
        return (int(size), int(size)) if square else int(size)
    given = {name: side for name, side in size.items() if side is not None}
    if given.keys() not in ({"shortest_edge"}, {"height", "width"}):
        raise ValueError(f"its size, {given}, is neither a shortest edge nor a height and width")
    return int(given["shortest_edge"]) if len(given) == 1 else (given["height"], given["width"])


def _pair(sides: Any) -> Size:
    height, width = sides
    return typed(height, int), typed(width, int)


def _statistics(
    mean: Iterable[float], std: Iterable[float]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return tuple(map(float, mean)), tuple(map(float, std))
