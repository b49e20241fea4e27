"""Finding a model's files: a file, a folder, or a Hugging Face id."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unifreeze._errors import CheckpointError


@dataclass(frozen=True)
class Files:
    """A model's weights on this disk, and the JSON files beside them."""

    weights: Path

    def config(self, name: str = "config.json") -> Mapping[str, Any]:
        path = self.weights.parent / name
        if not path.is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise CheckpointError(f'Cannot read "{path}" as JSON: {error}. Fix the file.') from None


def locate(source: str | os.PathLike[str]) -> Files:
    path = Path(source).expanduser()
    if not path.exists():
        if not isinstance(source, str) or source.count("/") > 1 or path.suffix == ".safetensors":
            raise CheckpointError(f'There is no file or folder "{source}". Check the path.')
        path = _download(source)
    weights = path / "model.safetensors" if path.is_dir() else path
    if not weights.is_file():
        raise CheckpointError(f'"{source}" holds no model.safetensors. Name the file of weights.')
    return Files(weights)


def _download(repo: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import

    names = ["config.json", "preprocessor_config.json", "model.safetensors"]
    try:
        return Path(snapshot_download(repo, allow_patterns=names))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f'"{repo}" is no local path, and Hugging Face did not give it: {error}'
        ) from None
