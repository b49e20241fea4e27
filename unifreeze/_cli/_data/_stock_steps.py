"""Tokenizers and image processors that only transformers can run, kept with a run as its files."""

from __future__ import annotations

import base64
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unifreeze._checkpoint._manifest import typed
from unifreeze._checkpoint._native import INSTALL
from unifreeze._checkpoint._sources import Files
from unifreeze._cli._data._preprocessing import Preprocessing, processor_settings
from unifreeze._cli._data._tokenizing import MAX_BYTES, Text, Tokenizing, most_tokens
from unifreeze._errors import CheckpointError, DataError, UnifreezeError
from unifreeze._models._architecture import Config
from unifreeze.data import Sequences

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedTokenizerBase

STOCK = "stock"  # the key that marks the stored form of these steps
_SETTINGS = "tokenizer_config.json"
_PREPROCESSOR = "preprocessor_config.json"
_SCALING = "do_rescale", "do_normalize", "include_top"  # a processor's options that scale pixels
_SAMPLES = ["Caf\u00e9 au lait,  2 CUPS!", " don't\n\u65e5\u672c ", ""]


@dataclass(frozen=True)
class StockTokenizing(Tokenizing):
    """Its definition is JSON that holds each file of the saved tokenizer in Base64."""

    @property
    def _added_around(self) -> int:
        return _tokenizer_from(self.definition).num_special_tokens_to_add(self.paired)

    def encode(self, texts: Sequence[Text]) -> Sequences:
        tokenizer = _tokenizer_from(self.definition)
        tokenizer.truncation_side = self.side
        ids, types = [], []
        for text in texts:  # one by one, as a pipeline reads them
            parts = text if isinstance(text, tuple) else (text,)
            tokens = tokenizer(*parts, truncation=True, max_length=self.length)
            ids.append(np.array(tokens["input_ids"] or [self.padding], np.int32))
            if "token_type_ids" in tokens:
                types.append(np.array(tokens["token_type_ids"] or [0], np.int32))
        return Sequences(input_ids=ids, **({"token_type_ids": types} if types else {}))

    def to_dict(self) -> dict[str, object]:
        return {**super().to_dict(), STOCK: True}

    def files(self) -> Mapping[str, str | bytes]:
        contents = _contents(self.definition)
        changes = {"model_max_length": self.length, "truncation_side": self.side}
        settings = json.loads(contents[_SETTINGS]) | changes
        return {**contents, _SETTINGS: json.dumps(settings, indent=2)}


def stock_tokenizing(source: str, files: Files, model: Config) -> StockTokenizing:
    """The tokenizer that transformers gives a model with this config."""
    with _transformers(f'read the tokenizer of "{source}"') as library:
        settings = files.config(_SETTINGS)
        if settings.get("auto_map") and not hasattr(library, str(settings.get("tokenizer_class"))):
            raise CheckpointError(
                f'The tokenizer of "{source}" comes with code of its own, which the command does '
                "not run. Tokenize the texts yourself, and train from Python with uf.Trainer."
            )
        name, commit = _location(files)
        theirs = library.AutoTokenizer.from_pretrained(
            name, revision=commit, trust_remote_code=False
        )
        wanted = [*theirs.vocab_files_names.values()]
        # Without its files, transformers makes a tokenizer that knows no word.
        if wanted and not any(map(files.beside, ["tokenizer.json", *wanted])):
            raise CheckpointError(
                f'"{source}" has no tokenizer.json or other vocabulary, so it cannot read texts. '
                "Save its tokenizer beside it, with AutoTokenizer's save_pretrained."
            )
        definition = _definition_of(theirs)
        ours = _tokenizer_from(definition)
        if any(ours(text) != theirs(text) for text in _SAMPLES):
            raise ValueError("once it is saved, it gives other tokens")
        pads = model.get("pad_token_id"), theirs.pad_token_id, theirs.eos_token_id, 0
        padding = next(token for token in pads if token is not None)
        length = int(min(most_tokens(model), theirs.model_max_length))
        return StockTokenizing(definition, length, theirs.truncation_side, padding)


def _definition_of(tokenizer: PreTrainedTokenizerBase) -> str:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    definition = json.dumps({n: base64.b64encode(saved[n]).decode() for n in sorted(saved)})
    if len(definition) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    return definition


def _contents(definition: str) -> dict[str, bytes]:
    contents = {name: base64.b64decode(data) for name, data in json.loads(definition).items()}
    if odd := [name for name in contents if Path(name).name != name or name.startswith(".")]:
        raise ValueError(f'"{odd[0]}" is no plain name of a file')
    return contents


@lru_cache(maxsize=2)
def _tokenizer_from(definition: str) -> PreTrainedTokenizerBase:
    with _transformers("open this tokenizer") as library, tempfile.TemporaryDirectory() as folder:
        for name, data in _contents(definition).items():
            Path(folder, name).write_bytes(data)
        return library.AutoTokenizer.from_pretrained(
            folder, config=library.PreTrainedConfig(), trust_remote_code=False
        )


@dataclass(frozen=True)
class StockPreprocessing(Preprocessing):
    """The processor resizes and crops. `mean` and `std` are what its scaling amounts to."""

    settings: str = ""  # the processor's config, in JSON

    def at(self, side: int | None) -> Preprocessing:
        if side is not None and self.size != (side, side):
            raise DataError(
                f"This model's processor makes images of {self.size[0]} by {self.size[1]} px. "
                "Leave --image-size out."
            )
        return self

    def cut(self, image: Image.Image) -> Image.Image:
        pixels = _pixels(self.settings, image, scaled=False)
        return Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))

    def to_dict(self) -> dict[str, object]:
        return {**vars(self), STOCK: True}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Preprocessing:
        return cls(**vars(Preprocessing.from_dict(data)), settings=typed(data["settings"], str))

    def files(self) -> Mapping[str, str | bytes]:
        return {_PREPROCESSOR: self.settings}


def stock_preprocessing(source: str, files: Files) -> StockPreprocessing | None:
    """The image processor that transformers gives a model. None if its files name none."""
    if not processor_settings(files):
        return None
    with _transformers(f'read the image processor of "{source}"'):
        settings = _open_processor(*_location(files)).to_json_string()
        black, white = (
            _pixels(settings, Image.new("RGB", (64, 64), c)) for c in ("black", "white")
        )
        low, high = (pixels.mean(axis=(1, 2), dtype=np.float64) for pixels in (black, white))
        mean, std = tuple((-low / (high - low)).tolist()), tuple((1 / (high - low)).tolist())
        _, height, width = black.shape
        steps = StockPreprocessing((height, width), None, "nearest", mean, std, settings=settings)
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 111, 3), "uint8"))
        (ours,), theirs = steps.normalise([steps.cut(noise)]), _pixels(settings, noise)
        if theirs.shape != black.shape or np.abs(ours - theirs).max() > 1e-4 * (high - low).max():
            raise ValueError("it does more than to cut images to one size and scale their pixels")
        return steps


def _pixels(settings: str, image: Image.Image, scaled: bool = True) -> NDArray[np.float32]:
    """What a processor makes of an image, with the channels first."""
    processor = _processor_from(settings)
    off = {name: False for name in _SCALING if not scaled and getattr(processor, name, False)}
    (pixels,) = processor(image.convert("RGB"), **off)["pixel_values"]
    return np.asarray(pixels, np.float32)


@lru_cache(maxsize=2)
def _processor_from(settings: str) -> BaseImageProcessor:
    with _transformers("open this image processor"), tempfile.TemporaryDirectory() as folder:
        Path(folder, _PREPROCESSOR).write_text(settings, encoding="utf-8")
        return _open_processor(folder, None)


def _open_processor(name: str, commit: str | None) -> BaseImageProcessor:
    # The package's own name for this class asks for torchvision, which many processors do not need.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, revision=commit, trust_remote_code=False)


def _location(files: Files) -> tuple[str, str | None]:
    """The id and commit, or the folder, by which transformers finds a model's files."""
    folder = files.weights.parent
    return (files.hub_id, folder.name) if files.hub_id else (str(folder), None)


@contextmanager
def _transformers(task: str) -> Iterator[ModuleType]:
    """Gives the library, and words what its code raises."""
    try:
        import transformers
    except ImportError:
        raise CheckpointError(f"Only transformers can {task}. {INSTALL}") from None
    try:
        yield transformers
    except UnifreezeError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"Cannot {task}: {error!s:.400}. Mend that, or train from Python with uf.Trainer."
        ) from None
