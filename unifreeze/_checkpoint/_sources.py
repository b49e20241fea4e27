"""Finding a model's files: a file, a folder, or a Hugging Face id."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unifreeze._checkpoint._formats._stored import MAX_HEADER
from unifreeze._checkpoint._weights import ADAPTER_CONFIG
from unifreeze._errors import CheckpointError, listing, nearest

# What a folder or a repository calls its weights, the most wanted first.
WEIGHT_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".params")
_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([0-9a-f]{40}))?", re.ASCII)


@dataclass(frozen=True)
class Files:
    """A model's weights on this disk, and the JSON files beside them."""

    weights: Path
    hub_id: str = ""
    typed_folder: str = ""  # of local weights, as the user typed it
    singled_out: bool = False  # the user named this file, and not its folder or an id

    @property
    def source(self) -> str:
        """The absolute path, or the id and commit, that finds these files again."""
        if self.hub_id:
            return f"{self.hub_id}@{self.weights.parent.name}"
        if self.weights.name.endswith(".index.json"):  # it may be a link, with its shards beside it
            return str(self.weights.parent.resolve() / self.weights.name)
        return str(self.weights.resolve())

    @property
    def is_adapter(self) -> bool:
        """Whether the weights are PEFT's."""
        return self.weights.name.startswith("adapter_model.")

    def beside(self, name: str) -> Path | None:
        """The file of this name, which is downloaded if need be. None if the model has none."""
        path = self.weights.parent / name
        if self.hub_id and not path.is_file():
            from unifreeze._checkpoint._hub import fetch_beside  # slow to import

            return fetch_beside(self.hub_id, name, self.weights.parent.name)
        return path if path.is_file() else None

    def config(self, name: str = "config.json") -> Mapping[str, Any]:
        path = self.beside(name)
        return _json(path) if path else {}

    def require_whole_model(self, source: str) -> None:
        """Refuses a folder or an id that transformers would open as more than these weights."""
        if self.singled_out or self.is_adapter:
            return
        if self.weights.with_name(ADAPTER_CONFIG).is_file():
            raise CheckpointError(
                f'"{source}" holds a base and a PEFT adapter. Load the base by its file, '
                f'"{self.weights}", then call uf.recipes.load_adapter(block, "{source}").'
            )
        named = self.config().get("transformers_weights") or self.weights.name
        if named != self.weights.name:
            raise CheckpointError(
                f'The config of "{source}" names "{named!s:.80}" as its transformers_weights. '
                "Pass the path of that file."
            )


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    names: Sequence[str] = WEIGHT_NAMES,
    judge: Callable[[Mapping[str, Any]], object] = lambda config: None,
) -> Files:
    """Finds the weights that a path or an id names, and downloads them if need be.

    Before a download, `judge` gets the model's config, and may raise.
    """
    if not isinstance(source, str | os.PathLike) or source == "":
        raise CheckpointError(f"Name a file, a folder or a Hugging Face id, not {source!r:.60}.")
    path = Path(source).expanduser()
    try:
        if revision is not None and path.exists():
            raise CheckpointError(f'"{source}" is a local path, which has no revision=. Drop that.')
        if path.is_dir():
            weights = _weights_in(path, names)
            folder = source if weights.parent == path else Path(source, weights.parent.name)
            return Files(weights, typed_folder=os.fspath(folder))
        if path.is_file():
            return Files(path, typed_folder=os.path.split(source)[0] or ".", singled_out=True)
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    except CheckpointError:
        raise
    except (OSError, ValueError) as error:
        raise CheckpointError(f'Cannot read "{source}": {error}. Check the path.') from None
    found = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if found and path.suffix not in _SUFFIXES:
        from unifreeze._checkpoint._hub import fetch_weights  # slow to import

        repo, commit = found.groups()
        weights = fetch_weights(repo, names, revision or commit, lambda file: judge(_json(file)))
        return Files(weights, repo)
    raise CheckpointError(
        f'There is no file or folder "{source}".{nearest(path.name, siblings)} Check the path.'
    )


def without_commit(source: str) -> tuple[str, str | None]:
    """Splits "id@commit" into its two parts. Any other source has the commit None."""
    found = _HUB_ID.fullmatch(source)
    return (found[1], found[2]) if found else (source, None)


def _json(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            return dict(json.loads(file.read(MAX_HEADER)))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f'Cannot read "{path}" as JSON: {error}. Fix the file.') from None


def _weights_in(folder: Path, wanted: Sequence[str]) -> Path:
    for name in wanted:
        if (folder / name).is_file():
            return folder / name
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    found = [name for name in names if name.endswith(".index.json")]
    found = found or [name for name in names if name.lower().endswith(_SUFFIXES)]
    below = [f"{name}/{WEIGHT_NAMES[0]}" for name in names]  # as `finetune --out` saves them
    found = found or [name for name in below if (folder / name).is_file()]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise CheckpointError(f'"{folder}" holds {listing(found)}. Name the file that you mean.')
    raise CheckpointError(
        f'"{folder}" holds no file of weights ({", ".join(_SUFFIXES)}). Check the path.'
    )
